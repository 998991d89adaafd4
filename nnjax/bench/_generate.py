"""The generate suite: decoding beside transformers, a tiny decoder, memory, and starting up."""

import importlib.util
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from functools import partial

import jax
import numpy as np

from nnjax import formats
from nnjax.bench._harness import Row, race, run_module, seconds, skip
from nnjax.bench._step import PEER_DEVICES
from nnjax.data import AsciiTokenizer
from nnjax.errors import NnjaxError
from nnjax.inference import TextSession
from nnjax.models import Decoder
from nnjax.runtime import Backend, select_backend

CASES = ("tiny", "decode", "memory", "start")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT, _TOKENS = "Once upon a time", 64
_TINY = Decoder.gpt2(vocab=96, width=64, depth=4, heads=4, context=64)


def run(
    source: str, backend: Backend, cases: Collection[str], say: Callable[[str], None]
) -> Iterator[Row]:
    """All but `tiny` use `source`, and are skipped if it cannot be had."""
    measures = {"tiny": _tiny, "decode": _decode, "memory": _memory, "start": _start}
    for case in cases:
        say(f"Measuring {case}")
        try:
            yield from measures[case](source, backend)
        except NnjaxError as error:
            yield skip(case, "nnjax", backend.name, str(error))


def _tiny(source: str, backend: Backend) -> Iterator[Row]:
    """Whole calls that fill the context, from text to text."""
    session = TextSession((_TINY, _TINY.init(jax.random.key(0)), AsciiTokenizer()), backend)
    calls = {
        f"nnjax {name}": partial(session.generate, "a", max_tokens=_TOKENS, seed=0, temperature=t)
        for name, t in (("greedy", 0), ("sampled", 0.8))
    }
    first = {name: seconds(call) for name, call in calls.items()}
    for name, timing in race(calls, rounds=5).items():
        value, spread = (1e6 * x / _TOKENS for x in (timing.median, timing.spread))
        yield Row("tiny", name, backend.name, "ok", value, "us/token", spread, first[name])


def _decode(source: str, backend: Backend) -> Iterator[Row]:
    """Whole greedy calls. Ours alternates two prompts, so that it finds neither in its cache."""
    session = TextSession(source, backend)
    prompts = [session.tokenizer.encode(text) for text in (_PROMPT, "Long ago and far away")]

    def ours() -> list[int]:
        prompts.reverse()
        return list(session.complete(prompts[0], max_tokens=_TOKENS, temperature=0, end_ids=()).ids)

    calls: dict[str, Callable[[], object]] = {"nnjax f32": ours}
    if importlib.util.find_spec("transformers") and importlib.util.find_spec("torch"):
        from nnjax.bench._torch_generate import greedy

        peer = greedy(source, PEER_DEVICES[backend.name], _TOKENS)
        calls["transformers f32"] = lambda: peer(prompts[0])
    first = {name: seconds(call) for name, call in calls.items()}
    same = len(calls) == 1 or ours() == calls["transformers f32"]()
    timings = race(calls, rounds=3)
    for name, timing in timings.items():
        rate = _TOKENS / timing.median
        row = Row("decode", name, backend.name, "ok", rate, "tokens/s", compile_seconds=first[name])
        row.spread = rate * timing.spread / timing.median
        row.speedup = timing.median / timings["nnjax f32"].median
        row.note = "" if same else "their tokens differ"
        yield row
    if len(calls) == 1:
        yield skip("decode", "transformers f32", backend.name, "transformers is not installed")


def _memory(source: str, backend: Backend) -> Iterator[Row]:
    """The peak of a process that loads a session, less that of one that only starts the backend."""
    weights = np.float32().nbytes * formats.inspect(source)["parameters"]
    idle, loaded = (run_module(__name__, [backend.name, *more]) for more in ([], [source]))
    added = loaded.peak_bytes - idle.peak_bytes
    note = (
        f"{added / weights:.2f} times the weights, over a runtime of {idle.peak_bytes / 1e6:.0f} MB"
    )
    yield Row("memory", "nnjax", backend.name, value=added / 1e6, unit="MB", note=note)


def _start(source: str, backend: Backend) -> Iterator[Row]:
    """`nnjax generate` to its first token and out, before and after its programs are on disk."""
    command = ["generate", "--model", source, "--prompt", _PROMPT, "--max-tokens", 1]
    command += ["--backend", backend.name]
    with tempfile.TemporaryDirectory() as folder:
        runs = [run_module("nnjax", command, compiled=folder) for _ in range(2)]
    for name, done in zip(("first run", "second run"), runs, strict=True):
        ratio = done.seconds / runs[0].seconds
        yield Row("start", name, backend.name, value=done.seconds, unit="s", speedup=ratio)


if __name__ == "__main__":
    jax.block_until_ready(jax.device_put(0.0, select_backend(sys.argv[1]).devices[0]))
    for name in sys.argv[2:]:
        TextSession(name, sys.argv[1])
