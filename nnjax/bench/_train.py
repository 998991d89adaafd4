"""The training suite: a step's time, the time to a loss, memory on a large corpus, and BPE."""

import json
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from nnjax.bench import _bpe, _step
from nnjax.bench._harness import Process, Row, run_module, skip
from nnjax.data import read_corpus
from nnjax.errors import NnjaxError
from nnjax.runtime import Backend

CASES = ("step", "telemetry", "loss", "memory", "bpe")
_LARGE_CORPUS_BYTES = 10**9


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
        rows = _step.run(
            text, backend, _step.PEER_MODES[: 2 if quick else None], 5 if quick else 30
        )
        peer_mode = _best_for_a_whole_run(rows) or peer_mode
        yield from rows
    if "telemetry" in cases:
        say("Timing what telemetry adds to a step.")
        yield from _step.telemetry_cost(backend)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "text.txt")
        if "loss" in cases:
            say("Timing whole runs to their held-out loss, which takes a few minutes.")
            path.write_bytes(text.encode())
            yield from _loss_case(path, backend, peer_mode)
        if "memory" in cases:
            say("Training on 1 GB of text, which needs 3 GB of temporary files.")
            yield _memory_case(text.encode(), path, backend)
    if "bpe" in cases:
        say("Learning 4,000 merges from 10 MB of Python's standard library.")
        yield from _bpe.run()


def _best_for_a_whole_run(rows: list[Row]) -> str | None:
    totals = {
        row.subject.removeprefix("torch "): row.compile_seconds
        + _step.RECIPE.steps * row.value / 1000
        for row in rows
        if row.subject.startswith("torch ")
        and row.value is not None
        and row.compile_seconds is not None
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
        _step.require_peer()
        arguments = (path, _step.PEER_DEVICES[backend.name], peer_mode, _step.RECIPE.steps)
        process = run_module("nnjax.bench._torch_gpt", arguments)
        peer = row(subject, process, float(process.output), "nanogpt-cpu's recipe")
    except (ImportError, NnjaxError) as error:
        peer = skip("loss", subject, backend.name, str(error))
    quick.append(ours("quick"))
    recipe = ours("nanogpt-cpu")
    quick.append(ours("quick"))

    median = sorted(quick, key=lambda row: row.value or 0)[1]
    median.note = "median of 3 runs"
    for other in (median, recipe, peer):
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
