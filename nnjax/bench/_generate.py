"""The generate suite: speed beside the peers, a tiny decoder, perplexity, memory and start-up."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import psutil

from nnjax import formats
from nnjax.bench import _bandwidth, _commands, _decode, _divergence, _errors, _guided, _scale
from nnjax.bench._harness import Contestant, Pace, contest, or_skipped, timed_row
from nnjax.bench._models import open_session
from nnjax.bench._processes import empty_cache, run_module
from nnjax.bench.plan import BenchPlan
from nnjax.bench.row_format import Row, skip
from nnjax.data import AsciiTokenizer, read_corpus
from nnjax.errors import BackendError
from nnjax.inference import TextSession
from nnjax.models import Decoder
from nnjax.ops.packed import WEIGHT_FORMATS
from nnjax.runtime import Backend, select_backend

CASES = (
    "tiny",
    *_decode.CASES,
    "bandwidth",
    "speculation",
    "constraint",
    "perplexity",
    "divergence",
    "memory",
    "start",
    "command",
    "scale",
)
QUICK_CASES = ("decode",)
_PROMPT, _TOKENS = "Once upon a time", 64
_TINY = Decoder.gpt2(vocab=96, width=64, depth=4, heads=4, context=64)
_PASSAGES, _PASSAGE_CHARACTERS = 32, 3000


def run(plan: BenchPlan, backend: Backend, cases: Sequence[str]) -> Iterator[list[Row]]:
    """All but `tiny` and `bandwidth` use the plan's model, and are skipped if it cannot be had."""
    text = "".join(read_corpus(plan.texts).chunks())
    backend = select_backend(backend, 1)
    given_formats = plan.weight_formats
    every_format = WEIGHT_FORMATS[:1] if plan.quick else WEIGHT_FORMATS
    plan = replace(plan, weight_formats=given_formats or every_format)

    def guarded(names: list[str], results: Iterator[list[Row]]) -> Iterator[list[Row]]:
        plan.say(f"Timing {', '.join(names)}")
        return or_skipped(names, backend.name, results)

    def measured(measure: Callable[..., list[Row]], *arguments: str) -> Iterator[list[Row]]:
        yield measure(plan, backend, text, *arguments)

    if "tiny" in cases:
        yield _tiny(backend)
    if raced := [case for case in _decode.CASES if case in cases]:
        for weight_format in plan.weight_formats:
            names = [f"{case} {weight_format}" for case in raced]
            yield from guarded(names, _decode.run(plan, weight_format, backend, raced, text))
    for case, (measure, default) in _IN_ONE_FORMAT.items():
        if case in cases:
            for weight_format in given_formats or [default]:
                yield from guarded([f"{case} {weight_format}"], measured(measure, weight_format))
    for case, measure_all in _ACROSS_FORMATS.items():
        if case in cases:
            yield from guarded([case], measured(measure_all))


def _tiny(backend: Backend) -> list[Row]:
    """Whole calls that fill the context, from text to text."""
    source = (_TINY, _TINY.init(jax.random.key(0)), AsciiTokenizer())
    ours = {}
    absent = []
    tolerance = _errors.TOLERANCES["f32"]
    for implementation in ("xla", "native"):
        try:
            session = TextSession(source, backend, implementation=implementation)
        except BackendError as refusal:
            absent.append(skip("tiny", f"nnjax {implementation}", backend.name, refusal))
            continue
        error = partial(_errors.of_session, session, source, session.tokenizer.encode("a"))
        for name, t in (("greedy", 0), ("sampled", 0.8)):
            call = partial(session.generate, "a", max_tokens=_TOKENS, seed=0, temperature=t)
            ours[f"nnjax {implementation}, {name}"] = Contestant(
                call, "us/token", _TOKENS, error, tolerance
            )
    return contest("tiny", backend.name, ours, {}, Pace()) + absent


def _perplexity(plan: BenchPlan, backend: Backend, text: str) -> list[Row]:
    """Of passages from all through the text, scored apart. float32 is the standard."""
    losses: dict[str, float] = {}
    rows = []
    starts = range(0, len(text), max(math.ceil(len(text) / _PASSAGES), _PASSAGE_CHARACTERS))
    passages = [text[start : start + _PASSAGE_CHARACTERS] for start in starts]
    for weight_format in dict.fromkeys(("f32", *plan.weight_formats)):
        session = open_session(plan, backend, weight_format)
        scores = np.concatenate([session.log_probabilities(each) for each in passages])
        losses[weight_format] = loss = -float(scores.mean(dtype=np.float64))
        note = f"{np.expm1(loss - losses['f32']):+.2%} of f32, over {len(scores):,} tokens"
        row = Row("perplexity", f"nnjax {weight_format}", backend.name, val_loss=loss, note=note)
        rows.append(replace(row, value=math.exp(loss)))
    return rows


def _memory(plan: BenchPlan, backend: Backend, text: str) -> list[Row]:
    """The whole of a process that has opened a session, and again once it has replied."""
    parameters = formats.inspect(plan.model)["parameters"]
    rows = []
    for weight_format in plan.weight_formats:
        done = run_module(__name__, [plan.model, backend.name, weight_format])
        idle, loaded, used = (int(size) / 1e6 for size in done.output.split())
        row = Row("memory", f"nnjax {weight_format}", backend.name, value=loaded, unit="MB")
        row.note = (
            f"{1e6 * (loaded - idle) / parameters:.2f} bytes a parameter over JAX's {idle:.0f} MB; "
            f"{used:.0f} MB after a reply, {done.peak_bytes / 1e6:.0f} at the peak"
        )
        rows.append(row)
    return rows


def _start(plan: BenchPlan, backend: Backend, text: str) -> list[Row]:
    """`nnjax generate` to its first token and out, before and after its programs are on disk."""
    command = ["generate", "--model", plan.model, "--prompt", _PROMPT, "--max-tokens", 1]
    command += ["--backend", backend.name, "--json"]
    rows = []
    with empty_cache() as variables:
        for name in ("first run", "second run"):
            done = run_module("nnjax", command, variables)
            row = timed_row("start", name, backend.name, [done.seconds], "s")
            rows.append(replace(row, counters=done.counters))
    return rows


_IN_ONE_FORMAT = {  # each with the weight format that it takes by default
    "bandwidth": (_bandwidth.run, "bf16"),
    "command": (_commands.run, "int8"),
    "speculation": (_guided.speculation, "int8"),
    "constraint": (_guided.constraint, "int8"),
}
_ACROSS_FORMATS = {
    "perplexity": _perplexity,
    "divergence": _divergence.run,
    "memory": _memory,
    "start": _start,
    "scale": _scale.prompting,
}


def _print_resident() -> None:
    print(psutil.Process().memory_info().rss)


if __name__ == "__main__":
    jax.block_until_ready(jax.device_put(0.0, select_backend(sys.argv[2]).devices[0]))
    _print_resident()
    opened = TextSession(*sys.argv[1:4])
    _print_resident()
    opened.generate(_PROMPT, max_tokens=_TOKENS)
    _print_resident()
