"""The host's handle on the device's rows: it compiles the programs, starts them, and reads back."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from nnjax import runtime
from nnjax._tree import Params
from nnjax.decoding import programs
from nnjax.decoding.programs import NO_TOKEN, Drawn, Rows, Scores, Sizes, State
from nnjax.decoding.runner import Runner
from nnjax.layers.cache import places_of
from nnjax.runtime import Backend
from nnjax.runtime.kept_programs import KeptProgram
from nnjax.runtime.memory import return_freed_memory
from nnjax.telemetry import Counts

# On a CPU a tiny model's step is mostly the starting of kernels, and these options make fewer. They
# sum in one pass, which a large vocabulary would feel in its rounding.
_TINY = 1_000_000  # parameters
_FEWER_KERNELS = {
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
    "xla_cpu_prefer_vector_width": 512,
}
# Beside the native kernels' threads, XLA's own only compete for the cores.
_ONE_THREAD: dict[str, Any] = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_experimental_ynn_fusion_type": "",
}
GUESSES = 4  # that one step checks
_COMPILERS = 4
_KEPT_CONSTANTS = 64


@dataclass(frozen=True, eq=False)
class Resident:
    """A model whose weights are on `backend`. Ids from `vocab` on are never drawn."""

    model: Runner
    params: Params
    vocab: int
    backend: Backend
    counts: Counts
    programs: Path | None = None  # a folder for its compiled programs; see `KeptProgram`

    @property
    def weight_bytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.params))

    def boundary(self) -> runtime.Boundary:
        return runtime.batch(self.backend, counts=self.counts)


@contextmanager
def round_trip(
    params: Params, backend: str | Backend, counts: Counts | None
) -> Iterator[tuple[runtime.Boundary, Params]]:
    """A boundary to one device, with the weights there; or to a session's, where they lie split."""
    devices = backend.model_axis if isinstance(backend, Backend) else 1
    with runtime.batch(backend, devices=devices, counts=counts) as boundary:
        params = params if boundary.backend.model_axis > 1 else boundary.put(params)
        with boundary.backend.as_target():
            yield boundary, params


@dataclass(frozen=True)
class Guidance:
    """What the host knows of the next tokens. Each field is by row, for the rows that have one.

    A row's `masks` are truth values [tokens, ids], for its next token and for those after its
    `guesses`. Its `pauses` are True at the ids that end a run.
    """

    guesses: dict[int, list[int]] = field(default_factory=dict)
    masks: dict[int, np.ndarray] = field(default_factory=dict)
    pauses: dict[int, np.ndarray] = field(default_factory=dict)


class Engine:
    """The rows of one cache. Only `read` and `wait` wait for the device.

    Each method that takes a `batch` runs that many rows, of which `rows` are real.
    """

    def __init__(self, resident: Resident, sizes: Sizes, smaller: "Engine | None" = None) -> None:
        self.resident, self.sizes = resident, sizes
        self._model, self._params = resident.model, resident.params
        self._run = _programs(resident)
        self._constants: dict[Any, jax.Array] = {}
        self._any_id = to_bits(np.ones(sizes.vocab, bool), self._model.vocab)
        self._compiled: set[Any] = set()
        self.state: State
        self.state, self._no_report = self._run.start(self._model, sizes, self._params)
        # Windowed layers share a stack with the others until the capacity outgrows their rings.
        alike = smaller and places_of(smaller.state.cache) == places_of(self.state.cache)
        self.took_over = bool(alike)
        if smaller and alike:
            donated = (0,) if resident.backend.donates else ()
            take_over = jax.jit(programs.take_over, donate_argnums=donated)
            self.state = take_over(self.state, smaller.state.cache)
        self._report: Drawn = self._no_report

    def compile(
        self,
        prefills: Iterable[tuple[int, int, bool]],
        decodes: Iterable[tuple[int, bool]],
    ) -> None:
        """Compile side by side, so that no later token has to wait.

        A prefill is its batch, its size and whether it scores. A decode is its batch and whether it
        takes guesses.
        """
        prefills = set(prefills) - self._compiled
        decodes = set(decodes) - self._compiled
        if not (prefills or decodes):
            return
        arguments = [(self._run.prefill, self._for_prefill([], (), *each)) for each in prefills]
        for batch, guessed in decodes:
            guidance = Guidance({0: []} if guessed else {})
            arguments.append((self._run.decode, self._for_decode([0], (), batch, 1, guidance)))
        with ThreadPoolExecutor(_COMPILERS) as pool:
            started = [pool.submit(run.prepare(*given)) for run, given in arguments[::-1]]
        for each in started:
            each.result()
        self._compiled |= prefills | decodes
        if self.resident.weight_bytes > 4 * _TINY:
            return_freed_memory()

    def admit(self, places: Sequence[int], new: Rows) -> None:
        words = self._upload(np.column_stack([np.array(places, np.int32), programs.to_words(new)]))
        self.state = self.state._replace(rows=self._run.admit(self.state.rows, words))

    def wipe(self, row: int) -> None:
        self.state = self._run.wipe(
            self._model, self.sizes, self._params, self.state, self._constant(row)
        )

    def prefill(
        self, rows: Sequence[int], held: Collection[int], batch: int, size: int, scored: bool
    ) -> Scores | None:
        """`held` are the rows that have work left and must not do it now."""
        self.state, scores = self._run.prefill(*self._for_prefill(rows, held, batch, size, scored))
        return scores

    def decode(
        self, rows: Sequence[int], held: Collection[int], batch: int, steps: int, guidance: Guidance
    ) -> None:
        """Go on with the run until it has `steps`."""
        arguments = self._for_decode(rows, held, batch, steps, guidance)
        self.state, self._report = self._run.decode(*arguments)

    def read(self, scores: Scores | None = None, fields: int = 3) -> Scores:
        """The first `fields` of a prefill's scores, or else of the run, which this ends."""
        if scores is None:
            scores = self._report.drawn
            self._report = self._no_report
        with self.resident.boundary() as boundary:
            fetched = boundary.fetch(scores[:fields])
        return Scores(*fetched.value, *[None] * (len(scores) - fields))

    def wait(self) -> None:
        with self.resident.boundary() as boundary:
            boundary.wait(self.state.rows)

    def _for_prefill(
        self, rows: Sequence[int], held: Collection[int], batch: int, size: int, scored: bool
    ) -> tuple[Any, ...]:
        selected = self._constant(self._select(rows, held, batch))
        return self._model, self.sizes, size, scored, self._params, self.state, selected

    def _for_decode(
        self, rows: Sequence[int], held: Collection[int], batch: int, steps: int, guidance: Guidance
    ) -> tuple[Any, ...]:
        selected = self._select(rows, held, batch)
        guesses = None
        if guidance.guesses:
            table = np.full((batch, GUESSES), NO_TOKEN, np.int32)
            for row, ids in guidance.guesses.items():
                table[selected.index(row), : len(ids)] = ids
            guesses = self._upload(table)
        tokens = 1 if guesses is None else 1 + GUESSES

        def allowed() -> np.ndarray:
            bits = np.tile(self._any_id, (batch, tokens, 1))
            for row, masks in guidance.masks.items():
                bits[selected.index(row), : len(masks)] = to_bits(masks, self._model.vocab)
            return bits

        def pauses() -> np.ndarray:
            bits = np.zeros((batch, len(self._any_id)), np.uint32)
            for row, ids in guidance.pauses.items():
                bits[selected.index(row)] = to_bits(ids, self._model.vocab)
            return bits

        if guidance.masks:
            masks = self._upload(allowed())
        else:
            masks = self._kept(("any id", batch, tokens), allowed)
        pausing = tuple(row in guidance.pauses for row in selected)  # a vocabulary has one set
        stops = self._kept(("pauses", pausing), pauses)
        order = self._constant(selected), self._constant(steps), masks, stops, guesses
        return self._model, self.sizes, self._params, self.state, self._report, *order

    def _select(self, rows: Sequence[int], held: Collection[int], batch: int) -> tuple[int, ...]:
        """A whole batch also names the finished rows, so that it stays the same as they finish."""
        if batch == self.sizes.rows:
            return tuple(-1 if row in held else row for row in range(batch))
        return (*rows, *[-1] * (batch - len(rows)))

    def _constant(self, value: int | tuple[int, ...]) -> jax.Array:
        return self._kept(value, lambda: np.array(value, np.int32))

    def _kept(self, name: Any, make: Callable[[], np.ndarray]) -> jax.Array:
        """A small array that is uploaded when it is first needed, and not for every step."""
        array = self._constants.pop(name, None)  # and put back last, as the most recently used
        self._constants[name] = self._upload(make()) if array is None else array
        if len(self._constants) > _KEPT_CONSTANTS:
            del self._constants[next(iter(self._constants))]
        return self._constants[name]

    def _upload(self, array: np.ndarray) -> jax.Array:
        return self.resident.boundary()._give(array)


def to_bits(allowed: np.ndarray, vocab: int) -> np.ndarray:
    """A mask for `decode`, from a truth value for each of the first ids of a model's `vocab`."""
    padded = np.zeros((*allowed.shape[:-1], 32 * math.ceil(vocab / 32)), bool)
    padded[..., : allowed.shape[-1]] = allowed
    return np.packbits(padded, axis=-1, bitorder="little").view("<u4")


def _compiler_options(resident: Resident) -> dict[str, Any]:
    if resident.backend.name != "cpu" or jax.__version_info__ < (0, 10):
        return {}
    tiny = sum(leaf.size for leaf in jax.tree.leaves(resident.params)) <= _TINY
    options = _FEWER_KERNELS if tiny else {}
    return _ONE_THREAD | options if resident.model.implementation.name == "native" else options


def _programs(resident: Resident) -> SimpleNamespace:
    def kept(program: Any, static: int, state: int | None = None, **options: Any) -> KeptProgram:
        donated = (state,) if state is not None and resident.backend.donates else ()
        where = resident.programs, resident.backend
        return KeptProgram(program, static, *where, donate_argnums=donated, **options)

    tuned = _compiler_options(resident)
    return SimpleNamespace(
        start=kept(programs.start, 2, keep_unused=True),
        admit=kept(programs.admit, 0, state=0),
        wipe=kept(programs.wipe, 2, state=3),
        prefill=kept(programs.prefill, 4, state=5, compiler_options=tuned),
        decode=kept(programs.decode, 2, state=3, compiler_options=tuned),
    )
