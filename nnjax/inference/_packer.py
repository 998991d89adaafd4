"""How a session runs: its weight format, and whether the native kernels or XLA read it."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from nnjax._checks import check_choice, check_int
from nnjax._tree import named_leaves, parameter_shapes, stack_trees
from nnjax.errors import BackendError, InputError
from nnjax.layers.parts import nested_parts, with_run_settings
from nnjax.models.weight_uses import weight_uses
from nnjax.native.inference import LARGEST_HEAD, Layout, library
from nnjax.native.loading import MOST_TILES
from nnjax.ops.choice import native
from nnjax.ops.narrow import Narrow, narrowed
from nnjax.ops.packed import GROUP, WEIGHT_FORMATS, Packed, pack
from nnjax.runtime import Backend, Boundary
from nnjax.runtime.memory import device_memory, require_room
from nnjax.telemetry.counts import format_bytes

_WORTH_A_BUILD = 1_000_000  # parameters
_STANDS_OUT = 4  # times the median
_LARGEST_BLOCK = 1 << 27  # bytes
_LINE = 64
_HEADS = "tokens/embedding", "head/kernel"
_BITS = {"f32": 32, "bf16": 16, "int8": 8, "int4": 4.5}
_narrowed = jax.jit(narrowed, static_argnums=(1, 2, 3))


@dataclass(frozen=True)
class Options:
    """What a session was asked for, checked before anything is fetched."""

    weights: str = "f32"
    tiles: int = 1
    implementation: str = "auto"

    def __post_init__(self) -> None:
        check_choice("weights", self.weights, ("auto", *WEIGHT_FORMATS))
        check_int("tiles", self.tiles, high=MOST_TILES)
        check_choice("implementation", self.implementation, ("auto", "native", "xla"))


class Packer:
    """The choice for one model. `model` is the one to run, on weights that went through `put`."""

    def __init__(
        self,
        model: Any,
        backend: Backend,
        options: Options,
        run: Callable[[Any], Any] | None = None,
        file_bytes: int | None = None,
        stored_dtype: str | None = None,
    ) -> None:
        """`run(params)` makes each call that the session will, to show what can be packed.

        A large file shows that a model is large, which tracing its `init` would take longer to.
        """
        size = (file_bytes or 0) // 8
        if size < _WORTH_A_BUILD:
            size = sum(leaf.size for leaf in jax.tree.leaves(parameter_shapes(model)))
        self.model = model
        self.name = "xla"
        self.reason = "named"
        self.weights = options.weights
        self._described = model
        self._run = run
        if self.weights == "auto":
            self.weights = (
                "bf16" if stored_dtype == "bfloat16" and backend.multiplies_bf16 else "f32"
            )
        self._backend, self._file_bytes = backend, file_bytes
        # One CPU reads `Packed` weights. All else reads them `Narrow`.
        self.narrows = backend.name != "cpu" or backend.model_axis > 1
        self.precision = "bf16" if self.weights != "f32" and backend.multiplies_bf16 else "f32"
        self.layout: Layout | None = None
        self._outliers: np.ndarray | None = None
        # A 4-bit file gives a sixteenth of the true size, and a weight takes up to four bytes.
        self._empty: Any = _Arena(size * 64).empty if backend.name == "cpu" else np.empty
        self.threads = 0
        if options.implementation != "xla":
            self._try_native(size, backend, options)

    @cached_property
    def packs(self) -> dict[str, str]:
        """The leaves that it packs, each as a `matrix` or a `table`."""
        wanted = self.weights != "f32" or self.layout
        uses = weight_uses(self._described, self._run) if self._run and wanted else {}
        # The native kernel takes one matrix at a time, laid out for one way of reading it.
        packs = {name: use for name, (use, *others) in uses.items() if not others}
        if self.weights != "f32" and not packs:
            raise InputError(
                f"No weight of this {type(self.model).__name__} can be {self.weights}: none is "
                "read only through nnjax.ops.linear. Use that, or layers.Linear, or keep them f32."
            )
        return packs

    def require_room(self) -> None:
        """Refuse weights that cannot fit, before any is read."""
        backend = self._backend
        memory = device_memory(self._backend)
        # A file has over a bit for each weight, and a small one spares tracing the model.
        if not memory or 32 * (self._file_bytes or memory) < memory:
            return
        if (needed := self._bytes_on_a_device(self.weights, self.packs)) <= memory:
            return
        uses = weight_uses(self._described, self._run) if self._run else {}
        sizes = {name: self._bytes_on_a_device(name, uses) for name in WEIGHT_FORMATS}
        ways = [
            f"--weights {n} ({format_bytes(size)})" for n, size in sizes.items() if size < memory
        ]
        if backend.name != "cpu":
            ways.append("--placement model=N to split it over N devices")
        remedy = f"Use {', '.join([*ways, 'or a smaller model']) if ways else 'a smaller model'}."
        require_room(needed, backend, f"With {self.weights} weights, the model", remedy)

    def _bytes_on_a_device(self, weight_format: str, packed: Collection[str]) -> int:
        bits = sum(
            math.prod(self._backend.sharding_of(name, leaf).shard_shape(leaf.shape))
            * _BITS[self._format_of(name, weight_format) if name in packed else "f32"]
            for name, leaf in named_leaves(parameter_shapes(self._described)).items()
        )
        return int(bits // 8)

    def _format_of(self, name: str, asked: str) -> str:
        """A head in int4 would lose as much as all the blocks do. See `find_outliers` too."""
        if asked == "int4" and (name in _HEADS or self.packs.get(name) == "table"):
            return "int8"
        is_delicate = self._outliers is not None and name.endswith("qkv/kernel")
        return {"int8": "bf16", "int4": "int8"}.get(asked, asked) if is_delicate else asked

    def _try_native(self, size: int, backend: Backend, options: Options) -> None:
        try:
            _check_fit(self.model, backend)
            if options.implementation == "auto" and size < _WORTH_A_BUILD:
                raise BackendError("The model is too small to repay building the native kernels.")
            self.layout = library().layout
        except BackendError as error:
            if options.implementation == "native":
                raise
            self.reason = str(error)
        else:
            self.name, self.reason = "native", library().instruction_set
            self.threads = options.tiles
            self.model = with_run_settings(self.model, implementation=native(options.tiles))

    def find_outliers(self, gains: np.ndarray) -> None:
        """Look at the scale of a decoder's last norm, for features that dwarf the others.

        GPT-2 has some, and in plain int8 loses 5% of its perplexity. Nearly all of that comes from
        those inputs of the head, which are then repeated, and from qkv, whose bits are doubled.
        Where weights are `Narrow`, the head stays in float32 instead.
        """
        sizes = np.abs(np.asarray(gains, np.float32))
        if len(sizes) > GROUP and sizes.max() > _STANDS_OUT * np.median(sizes):
            self._outliers = np.argsort(sizes)[-GROUP:].astype(np.int32)

    def put(self, boundary: Boundary, name: str, leaf: Any) -> Any:
        """A leaf of the parameters on the backend, safe from the caller's later donations."""
        if name not in self.packs:
            return put_float32(boundary, name, leaf)
        if self.narrows:
            return self._narrow(name, put_float32(boundary, name, leaf))
        return jax.tree.map(boundary._give, self._pack(name, np.asarray(boundary._read(leaf))))

    def put_stack(self, boundary: Boundary, name: str, layers: Iterable[Any], depth: int) -> Any:
        """A leaf from each of its layers, of which only one at a time is held unpacked."""
        arrays = (np.asarray(boundary._read(layer)) for layer in layers)
        if name not in self.packs or self.narrows:
            return self.put(boundary, name, np.stack(list(arrays)))
        return jax.tree.map(boundary._give, self._pack_stack(name, arrays, depth))

    def _narrow(self, name: str, weight: jax.Array) -> Narrow | jax.Array:
        """Rounded where it lies. Waiting keeps the float32 leaves from piling up there."""
        if self._outliers is not None and name in _HEADS:
            return weight
        weight_format = self._format_of(name, self.weights)
        is_table = self.packs[name] == "table"
        return jax.block_until_ready(_narrowed(weight, weight_format, is_table, self.precision))

    def _pack(self, name: str, weight: np.ndarray, empty: Any = None) -> Packed:
        if weight.ndim > 2:  # such as a stack of experts
            return self._pack_stack(name, weight, len(weight))
        is_table = self.packs[name] == "table"
        weight_format = self._format_of(name, self.weights)
        repeated = self._outliers if name in _HEADS and weight_format != "f32" else None
        # A table is packed as a head, which it may also be.
        matrix = weight.T if is_table else weight
        result = pack(
            matrix, weight_format, self.layout, repeated=repeated, empty=empty or self._empty
        )
        return replace(result, threads=self.threads, transposed=is_table)

    def _pack_stack(self, name: str, weights: Iterable[np.ndarray], count: int) -> Packed:
        each = (self._pack(name, weight, np.empty) for weight in weights)
        return stack_trees(each, count, self._empty)


def put_float32(boundary: Boundary, name: str, leaf: Any) -> jax.Array:
    """A copy on the backend, in float32 unless it holds integers."""
    dtype = (
        np.float32
        if jax.dtypes.issubdtype(jax.numpy.result_type(leaf), np.floating)
        else leaf.dtype
    )
    put = partial(boundary._put, name, split=False, sharded=boundary.backend.model_axis > 1)
    if isinstance(leaf, jax.Array):
        return jax.device_put(put(leaf.astype(dtype)), may_alias=False)
    return put(np.asarray(leaf, dtype))


def _check_fit(model: Any, backend: Backend) -> None:
    if backend.name != "cpu":
        raise BackendError(f"The native kernels are for the CPU, not {backend.name}. Use auto.")
    if backend.model_axis > 1:
        raise BackendError("The native kernels run on one device. Use auto, or drop placement.")
    for part in nested_parts(model):
        settings = getattr(part, "implementation", "auto"), getattr(part, "precision", "f32")
        if settings != ("auto", "f32") and (part is model or hasattr(part, "vocab")):
            raise BackendError("The model names its own implementation or precision. Use auto.")
        if (getattr(part, "head_dim", 0) or 0) > LARGEST_HEAD:
            raise BackendError(f"The native kernels take heads of up to {LARGEST_HEAD}. Use auto.")


class _Arena:
    """Arrays cut from large blocks, each on a cache line, where a CPU backend uses them in place.

    NumPy asks Linux for huge pages for such a block, which spares a stream of weights most of its
    address translations. What is never written takes no memory.
    """

    def __init__(self, expected: int) -> None:
        self._block = min(expected, _LARGEST_BLOCK)
        self._free = np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if len(self._free) < size + _LINE:
            self._free = np.empty(max(size + _LINE, self._block), np.uint8)
        start = -self._free.ctypes.data % _LINE
        array = self._free[start : start + size]
        self._free = self._free[start + size :]
        return array.view(dtype).reshape(shape)
