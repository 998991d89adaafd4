"""The training suite: a step, the time to a loss, LoRA, memory on a large corpus, and BPE."""

import json
import math
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from nnjax.bench import _bpe, _gpt2, _lora, _scale, _step
from nnjax.bench._harness import TORCH_DEVICES, attempt, timed_row
from nnjax.bench._processes import Process, run_module
from nnjax.bench.plan import BenchPlan
from nnjax.bench.row_format import Row, skip
from nnjax.data import read_corpus, token_cache
from nnjax.runtime import Backend

CASES = ("step", "telemetry", "loss", "lora", "memory", "restart", "scale", "bpe")
QUICK_CASES = ("step",)
_LARGE_CORPUS_BYTES = 10**9


def run(plan: BenchPlan, backend: Backend, cases: Sequence[str]) -> Iterator[list[Row]]:
    """The gpt2 preset has only a step."""
    if plan.preset == "gpt2":
        yield _gpt2.run(plan, backend)
        return
    text = "".join(read_corpus(plan.texts).chunks())
    say = plan.say
    peer_mode = "fused"
    if "step" in cases:
        say(
            "Timing the step." if plan.quick else "Timing the step. torch.compile can take minutes."
        )
        rows = _step.run(text, backend, plan.quick)
        yield rows
        peer_mode = _best_for_a_whole_run(rows) or peer_mode
    if "telemetry" in cases:
        say("Timing what telemetry adds to a step.")
        yield _step.telemetry_cost(backend)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "text.txt")
        if "loss" in cases:
            say("Timing whole runs to their held-out loss, which takes a few minutes.")
            path.write_bytes(text.encode())
            yield _loss_case(path, backend, peer_mode)
        if "memory" in cases:
            say("Training on 1 GB of text, which needs 3 GB of temporary files.")
            yield [_memory_case(_enlarged(text, path), backend)]
        if "restart" in cases:
            say("Starting twice on 1 GB of text, which takes minutes to tokenize.")
            yield _restart_case(_enlarged(text, path), backend)
    if "lora" in cases:
        say("Timing LoRA steps of a published model. torch.compile can take minutes.")
        yield _lora.run(plan, backend)
    if "scale" in cases:
        say("Training at ten times the corpus, and at ten times the batch.")
        yield from _scale.training(text, backend.name)
    if "bpe" in cases and backend.name == "cpu":
        say("Learning 4,000 merges from 10 MB of Python's standard library.")
        yield _bpe.run()
    elif "bpe" in cases:
        yield [skip("bpe", "nnjax", backend.name, "Merges are learned on the host.")]


def _best_for_a_whole_run(rows: list[Row]) -> str | None:
    totals = {
        row.subject.removeprefix("torch "): row.compile_seconds + _step.RECIPE.steps * row.seconds
        for row in rows
        if row.peer and row.seconds is not None and row.compile_seconds is not None
    }
    return min(totals, key=totals.__getitem__, default=None)


def _loss_case(path: Path, backend: Backend, peer_mode: str) -> list[Row]:
    """`quick` is short and so at the mercy of noise: it runs before, between and after."""

    def row(subject: str, runs: list[Process]) -> Row:
        return timed_row("loss", subject, backend.name, [each.seconds for each in runs], "s")

    def ours(subject: str, runs: list[Process]) -> Row:
        found = row(f"nnjax {subject}", runs)
        found.val_loss = statistics.median(json.loads(each.output)["val_loss"] for each in runs)
        found.counters = runs[0].counters
        return found

    def quick(seed: int) -> Process:
        """As on a new machine, with no compiled program and no native kernels."""
        with tempfile.TemporaryDirectory() as empty:
            cache = {"XDG_CACHE_HOME": empty, "JAX_ENABLE_COMPILATION_CACHE": "false"}
            return _scale.train(
                path, backend.name, "--preset", "quick", "--seed", seed, cache=cache
            )

    arguments = (path, TORCH_DEVICES[backend.name], peer_mode, _step.RECIPE.steps)
    short = [quick(0), quick(1)]
    theirs = attempt(partial(run_module, "nnjax.bench._torch_gpt", arguments), "torch")
    short += [quick(2), quick(3)]
    recipe = _scale.train(path, backend.name, "--preset", "nanogpt-cpu")
    short.append(quick(4))

    if isinstance(theirs, str):
        peer = skip("loss", f"torch {peer_mode}", backend.name, theirs, peer=True)
    else:
        peer = row(f"torch {peer_mode}", [theirs])
        peer.peer = True
        peer.val_loss = float(theirs.output)
        peer.note = "nanogpt-cpu's recipe"
    rows = [ours("quick", short), ours("nanogpt-cpu", [recipe]), peer]
    rows[0].note = "the median of five seeds; another recipe than the peer's"
    return rows


def _enlarged(text: str, path: Path) -> Path:
    with path.open("wb") as file:
        for _ in range(math.ceil(_LARGE_CORPUS_BYTES / len(text.encode()))):
            file.write(text.encode())
    return path


def _restart_case(path: Path, backend: Backend) -> list[Row]:
    """Whole commands of one step, with an empty cache of tokens and then with the first one's."""
    flags = ("--tokenizer", "bpe", "--val-fraction", 1e-4, "--steps", 1)
    rows = []
    with tempfile.TemporaryDirectory() as tokens:
        for name in ("first start", "second start"):
            done = _scale.train(path, backend.name, *flags, cache={token_cache.VARIABLE: tokens})
            rows.append(Row("restart", f"nnjax, {name}", backend.name, "ok", done.seconds, "s"))
            rows[-1].note = f"{done.peak_bytes / 1e6:,.0f} MB resident at the peak"
    return rows


def _memory_case(path: Path, backend: Backend) -> Row:
    # The held-out loss is streamed too, but a tenth of this corpus would take many minutes.
    process = _scale.train(path, backend.name, "--val-fraction", 0.005)
    row = Row("memory", "nnjax quick", backend.name, "ok", process.peak_bytes / 1e6, "MB")
    row.note = f"peak resident memory on {path.stat().st_size / 1e9:.1f} GB of text"
    row.counters = process.counters
    return row
