"""The training suite: a step's time, the time to a loss, and memory on a large corpus."""

import importlib.util
import itertools
import json
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax

from nnjax import runtime
from nnjax.bench._harness import Process, Row, Timing, race, run_module, seconds
from nnjax.data import CharTokenizer, random_windows, read_corpus
from nnjax.errors import NnjaxError
from nnjax.losses import next_token_loss
from nnjax.runtime import Backend
from nnjax.training import _sizing, init_state, make_step
from nnjax.training._recipe import PRESETS

CASES = ("step", "loss", "memory")
_RECIPE = PRESETS["nanogpt-cpu"]
_PEER_MODES = ("eager", "fused", "fused+bf16", "fused+compiled", "fused+compiled+bf16")
_PEER_DEVICES = {"cpu": "cpu", "cuda": "cuda", "rocm": "cuda", "metal": "mps"}
_LARGE_CORPUS_BYTES = 10**9
_Contestant = tuple[Callable[[], None], float]  # a step, and the seconds that its first call took


def run(
    texts: Sequence[Path],
    backend: Backend,
    cases: Sequence[str],
    *,
    quick: bool,
    say: Callable[[str], None],
) -> Iterator[Row]:
    """The rows of the chosen cases. `quick` takes fewer turns and two of PyTorch's modes."""
    text = "".join(read_corpus(texts).chunks())
    peer_mode = "fused"
    if "step" in cases:
        say("Timing the step. torch.compile can take minutes." if not quick else "Timing the step.")
        rows = _step_case(text, backend, _PEER_MODES[: 2 if quick else None], 5 if quick else 30)
        peer_mode = _best_for_a_whole_run(rows) or peer_mode
        yield from rows
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "text.txt")
        if "loss" in cases:
            say("Timing whole runs to their held-out loss, which takes a few minutes.")
            path.write_bytes(text.encode())
            yield from _loss_case(path, backend, peer_mode)
        if "memory" in cases:
            say("Training on 1 GB of text, which needs 3 GB of temporary files.")
            yield _memory_case(text.encode(), path, backend)


def _step_case(text: str, backend: Backend, modes: Sequence[str], rounds: int) -> list[Row]:
    tokenizer = CharTokenizer.train(text)
    ids = tokenizer.encode_array(text)
    windows = random_windows(ids, batch=_RECIPE.batch, context=_RECIPE.context)
    contestants = {"nnjax": _our_step(tokenizer.vocab_size, windows, backend)}
    skipped = []
    for mode in modes:
        try:
            contestants[f"torch {mode}"] = _peer_step(tokenizer.vocab_size, windows, backend, mode)
        except (ImportError, RuntimeError, AssertionError) as error:  # PyTorch raises all three
            skipped.append(_skip("step", f"torch {mode}", backend, str(error)))
    timings = race({name: call for name, (call, _) in contestants.items()}, rounds)

    def row(name: str, timing: Timing) -> Row:
        return Row(
            "step",
            name,
            backend.name,
            value=1000 * timing.median,
            unit="ms",
            spread=1000 * timing.spread,
            compile_seconds=contestants[name][1],
            speedup=None if name == "nnjax" else timing.median / timings["nnjax"].median,
        )

    return [*itertools.starmap(row, timings.items()), *skipped]


def _our_step(vocab: int, windows: Callable[[int], Any], backend: Backend) -> _Contestant:
    """The step that `nnjax train` runs, from drawing the batch to reading the loss."""
    model, optimizer = _RECIPE.model(vocab), _RECIPE.make_optimizer()
    devices = _sizing.choose_devices(_RECIPE, _sizing.estimate(_RECIPE, model), backend)
    backend = runtime.select_backend(backend, devices)
    step = make_step(
        next_token_loss(model),
        optimizer,
        clip_norm=_RECIPE.clip_norm,
        donate=backend.donates,
        sharding=backend.replicated,
    )
    placed = partial(jax.jit, out_shardings=backend.replicated)
    params = placed(lambda: model.init(jax.random.key(0)))()
    state = placed(lambda params: init_state(params, optimizer, jax.random.key(0)))(params)
    numbers = itertools.count()

    def call() -> None:
        nonlocal params, state
        with runtime.batch(backend) as boundary:
            batch = boundary.put(windows(next(numbers)), split=True)
            params, state, metrics = step(params, state, batch)
            boundary.fetch(metrics["loss"])
            boundary.wait(params)

    return call, seconds(call)


def _peer_step(
    vocab: int, windows: Callable[[int], Any], backend: Backend, mode: str
) -> _Contestant:
    _require_peer()
    from nnjax.bench import _torch_gpt

    device, numbers = _PEER_DEVICES[backend.name], itertools.count()
    step = _torch_gpt.make_step(_torch_gpt.GPT(vocab).to(device), device, mode)

    def call() -> None:
        number = next(numbers)
        step(number, windows(number))

    return call, seconds(call)


def _best_for_a_whole_run(rows: list[Row]) -> str | None:
    totals = {
        row.subject.removeprefix("torch "): row.compile_seconds + _RECIPE.steps * row.value / 1000
        for row in rows
        if row.subject != "nnjax" and row.value is not None and row.compile_seconds is not None
    }
    return min(totals, key=totals.__getitem__, default=None)


def _loss_case(path: Path, backend: Backend, peer_mode: str) -> Iterator[Row]:
    """`quick` is short and so at the mercy of noise: it runs before, between and after."""

    def row(subject: str, process: Process, loss: float, note: str = "") -> Row:
        return Row(
            "loss", subject, backend.name, "ok", process.seconds, "s", val_loss=loss, note=note
        )

    def ours(preset: str) -> Row:
        process = _train(path, backend, "--preset", preset)
        return row(f"nnjax {preset}", process, json.loads(process.output)["val_loss"])

    quick, subject = [ours("quick")], f"torch {peer_mode}"
    try:
        _require_peer()
        arguments = (path, _PEER_DEVICES[backend.name], peer_mode, _RECIPE.steps)
        process = run_module("nnjax.bench._torch_gpt", arguments)
        peer = row(subject, process, float(process.output), "nanogpt-cpu's recipe")
    except (ImportError, NnjaxError) as error:
        peer = _skip("loss", subject, backend, str(error))
    quick.append(ours("quick"))
    recipe = ours("nanogpt-cpu")
    quick.append(ours("quick"))

    median = sorted(quick, key=lambda row: row.value or 0)[1]
    median.note = "median of 3 runs"
    for other in (recipe, peer):
        other.speedup = other.value / median.value if other.value and median.value else None
    yield from (median, recipe, peer)


def _memory_case(text: bytes, path: Path, backend: Backend) -> Row:
    with path.open("wb") as file:
        for _ in range(math.ceil(_LARGE_CORPUS_BYTES / len(text))):
            file.write(text)
    # The held-out loss is streamed too, but a tenth of this corpus would take many minutes.
    process = _train(path, backend, "--val-fraction", 0.005)
    note = f"peak resident memory on {path.stat().st_size / 1e9:.1f} GB of text"
    return Row(
        "memory", "nnjax quick", backend.name, "ok", process.peak_bytes / 1e6, "MB", note=note
    )


def _train(path: Path, backend: Backend, *flags: object) -> Process:
    out = ("--out", path.with_name("run"), "--overwrite")
    return run_module("nnjax", ("train", path, *out, "--backend", backend.name, "--json", *flags))


def _require_peer() -> None:
    if importlib.util.find_spec("torch") is None:
        raise ImportError('PyTorch is not installed; in the nnjax checkout: pip install ".[peers]"')


def _skip(case: str, subject: str, backend: Backend, reason: str) -> Row:
    return Row(case, subject, backend.name, "skipped", note=reason.strip().partition("\n")[0])
