"""The generate suite: speed beside the peers, a tiny decoder, perplexity, memory and start-up."""

import re
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

import jax
import numpy as np

from nnjax import formats
from nnjax.bench import _decode
from nnjax.bench._harness import Row, race, run_module, seconds, skip
from nnjax.data import AsciiTokenizer, read_corpus
from nnjax.errors import BackendError, NnjaxError
from nnjax.inference import TextSession
from nnjax.models import Decoder
from nnjax.ops._packed import WIDTHS
from nnjax.runtime import Backend, select_backend

CASES = ("tiny", *_decode.CASES, "perplexity", "memory", "start")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT, _TOKENS = "Once upon a time", 64
_TINY = Decoder.gpt2(vocab=96, width=64, depth=4, heads=4, context=64)
_STATUS = Path("/proc/self/status")
_PASSAGES, _PASSAGE_CHARACTERS = 32, 3000


def run(
    source: str,
    backend: Backend,
    cases: Collection[str],
    say: Callable[[str], None],
    *,
    threads: int = 1,
    widths: Sequence[str] = WIDTHS,
    texts: Sequence[Path] = (),
) -> Iterator[Row]:
    """All but `tiny` use `source`, and are skipped if it cannot be had."""
    text = "".join(read_corpus(texts).chunks())
    measures = {"tiny": partial(_tiny, backend)} if "tiny" in cases else {}
    if raced := [case for case in _decode.CASES if case in cases]:
        for width in widths:
            arguments = source, width, backend, threads, raced, text
            measures[f"{', '.join(raced)} {width}"] = partial(_decode.run, *arguments)
    others = {
        "perplexity": partial(_perplexity, source, backend, threads, widths, text),
        "memory": partial(_memory, source, backend, widths),
        "start": partial(_start, source, backend),
    }
    for name, measure in (measures | {c: others[c] for c in others if c in cases}).items():
        say(f"Measuring {name}")
        try:
            yield from measure()
        except NnjaxError as error:
            yield skip(name, "nnjax", backend.name, str(error))


def _tiny(backend: Backend) -> Iterator[Row]:
    """Whole calls that fill the context, from text to text."""
    source, calls, absent = (_TINY, _TINY.init(jax.random.key(0)), AsciiTokenizer()), {}, []
    for form in ("xla", "native"):
        try:
            session = TextSession(source, backend, implementation=form)
        except BackendError as error:
            absent.append(skip("tiny", f"nnjax {form}", backend.name, str(error)))
            continue
        for name, t in (("greedy", 0), ("sampled", 0.8)):
            call = partial(session.generate, "a", max_tokens=_TOKENS, seed=0, temperature=t)
            calls[f"nnjax {form}, {name}"] = call
    first = {name: seconds(call) for name, call in calls.items()}
    for name, timing in race(calls, rounds=5).items():
        value, spread = (1e6 * x / _TOKENS for x in (timing.median, timing.spread))
        yield Row("tiny", name, backend.name, "ok", value, "us/token", spread, first[name])
    yield from absent


def _perplexity(
    source: str, backend: Backend, threads: int, widths: Sequence[str], text: str
) -> Iterator[Row]:
    """Of passages from all through the text, scored apart. float32 is the standard."""
    losses: dict[str, float] = {}
    starts = range(0, len(text), max(-(-len(text) // _PASSAGES), _PASSAGE_CHARACTERS))
    passages = [text[start : start + _PASSAGE_CHARACTERS] for start in starts]
    for width in dict.fromkeys(("f32", *widths)):
        session = TextSession(source, backend, width, tiles=threads)
        scores = np.concatenate([session.log_probabilities(each) for each in passages])
        losses[width] = loss = -float(scores.mean(dtype=np.float64))
        note = f"{np.expm1(loss - losses['f32']):+.2%} of f32, over {len(scores):,} tokens"
        row = Row(
            "perplexity", f"nnjax {width}", backend.name, value=float(np.exp(loss)), note=note
        )
        row.val_loss = loss
        yield row


def _memory(source: str, backend: Backend, widths: Sequence[str]) -> Iterator[Row]:
    """The whole of a process that has opened a session, and again once it has replied."""
    parameters = formats.inspect(source)["parameters"]
    if not _STATUS.exists():
        raise NnjaxError("resident memory is read from Linux's /proc")
    for width in widths:
        done = run_module(__name__, [source, backend.name, width])
        idle, loaded, used = (int(size) / 1e6 for size in done.output.split())
        note = (
            f"{1e6 * (loaded - idle) / parameters:.2f} bytes a parameter over JAX's {idle:.0f} MB; "
        )
        note += f"{used:.0f} MB after a reply, {done.peak_bytes / 1e6:.0f} at the peak"
        yield Row("memory", f"nnjax {width}", backend.name, value=loaded, unit="MB", note=note)


def _start(source: str, backend: Backend) -> Iterator[Row]:
    """`nnjax generate` to its first token and out, before and after its programs are on disk."""
    command = ["generate", "--model", source, "--prompt", _PROMPT, "--max-tokens", 1]
    command += ["--backend", backend.name]
    with tempfile.TemporaryDirectory() as folder:
        runs = [run_module("nnjax", command, compiled=folder) for _ in range(2)]
    for name, done in zip(("first run", "second run"), runs, strict=True):
        ratio = done.seconds / runs[0].seconds
        yield Row("start", name, backend.name, value=done.seconds, unit="s", speedup=ratio)


def _print_resident() -> None:
    print(1024 * int(re.findall(r"VmRSS:\s*(\d+)", _STATUS.read_text())[0]))


if __name__ == "__main__":
    jax.block_until_ready(jax.device_put(0.0, select_backend(sys.argv[2]).devices[0]))
    _print_resident()
    opened = TextSession(*sys.argv[1:4])
    _print_resident()
    opened.generate(_PROMPT, max_tokens=_TOKENS)
    _print_resident()
