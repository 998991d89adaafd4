"""Decoding and prefill at one width of weights, in a race with llama.cpp and transformers."""

import importlib.util
import tempfile
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nnjax.bench._harness import Row, race, seconds, skip
from nnjax.bench._step import PEER_DEVICES
from nnjax.decoding._generator import shared_start
from nnjax.errors import NnjaxError
from nnjax.inference import TextSession
from nnjax.inference._resident import open_model
from nnjax.models import Decoder
from nnjax.runtime import Backend

CASES = ("decode", "long", "prefill", "batch")
_TOKENS, _ROUNDS = 32, 5
_PROMPTS = {"decode": 5, "long": 1025, "prefill": 512, "batch": 5}  # tokens
_STREAMS = (1, 2, 4, 8, 16)
_PROBE_BYTES = 2**30


@dataclass(frozen=True)
class _Contestant:
    """`greedy(prompt, count)` gives ids, and reads only what differs from its last prompt."""

    greedy: Callable[[list[int], int], list[int]]
    weight_bytes: int = 0  # if a step is known to read them once
    cache_bytes: int = 0  # for each token


def run(
    source: str, width: str, backend: Backend, threads: int, cases: Collection[str], text: str
) -> Iterator[Row]:
    """The rows of each case. Prompts are the start of `text`."""
    session = TextSession(source, backend, width, tiles=threads)
    model, ids = session.model, session.tokenizer.encode(text[:20_000])
    entry = 2 * model.depth * model._attention.kv_heads * model._head_dim  # keys and values

    def ours(prompt: Any, count: int) -> Any:
        return session.complete(prompt, max_tokens=count, temperature=0, end_ids=())

    size = sum(leaf.nbytes for leaf in jax.tree.leaves(session._generator.params))
    me = f"nnjax {session.implementation}"
    field = {me: _Contestant(lambda *arguments: ours(*arguments).ids, size, 4 * entry)}
    absent: dict[str, str] = {}
    with ExitStack() as stack:
        peers = {
            "llama.cpp": partial(_llama_cpp, source, width, backend, threads, 2 * entry, stack),
            "transformers": partial(_transformers, source, width, backend, threads),
        }
        for name, start in peers.items() if set(cases) != {"batch"} else ():
            try:
                field |= start()
            except (NnjaxError, OSError, ValueError) as error:
                absent[name] = str(error)
        for case in cases:
            label, prompt = f"{case} {width}", np.resize(ids, _PROMPTS[case]).tolist()
            if len(prompt) + _TOKENS > model.context:
                yield skip(label, me, backend.name, "the model's context is too short")
            elif case == "batch":
                yield from _batch(label, backend, ours, prompt)
            else:
                yield from _race(label, backend, threads, field, prompt, model.vocab)
                yield from (skip(label, name, backend.name, why) for name, why in absent.items())


def _race(
    label: str,
    backend: Backend,
    threads: int,
    field: dict[str, _Contestant],
    prompt: list[int],
    vocab: int,
) -> Iterator[Row]:
    """To decode, the prompt is already in the cache. To prefill, none of it is."""
    prefill = label.startswith("prefill")
    variants = [prompt, [(prompt[0] + 1) % vocab, *prompt[1:]]][: 1 + prefill]
    count, tokens = (1, len(prompt)) if prefill else (_TOKENS, _TOKENS)
    drawn: dict[str, list[int]] = {}

    def call(name: str, prompts: Iterator[list[int]]) -> None:
        drawn.setdefault(name, field[name].greedy(next(prompts), count))

    calls: dict[str, Any] = {name: partial(call, name, cycle(variants)) for name in field}
    first = {name: seconds(each) for name, each in calls.items()}
    with ThreadPoolExecutor(threads) as pool:
        if backend.name == "cpu" and not prefill:
            parts = np.array_split(np.ones(_PROBE_BYTES // 8, np.int64), threads)
            calls["memory"] = lambda: list(pool.map(np.max, parts))
        timings = race(calls, rounds=_ROUNDS)

    me, probe = next(iter(field)), timings.pop("memory", None)
    for name, timing in timings.items():
        rate = tokens / timing.median
        row = Row(label, name, backend.name, "ok", rate, "tokens/s")
        row.spread = rate * timing.spread / timing.median
        row.speedup = timing.median / timings[me].median
        if name == me:
            row.compile_seconds = first[me]
        elif (same := shared_start(drawn[name], drawn[me])) < count:
            row.note = f"its tokens differ after {same}"
        if probe and field[name].weight_bytes:
            read = field[name].weight_bytes + field[name].cache_bytes * (len(prompt) + count // 2)
            row.share = rate * read / (_PROBE_BYTES / probe.median)
        yield row
    if probe:
        yield Row(label, "memory reads", "cpu", "ok", _PROBE_BYTES / probe.median / 1e9, "GB/s")


def _batch(label: str, backend: Backend, ours: Any, prompt: list[int]) -> Iterator[Row]:
    """All streams' tokens together. Each size is timed alone, since a new one makes a new cache."""
    alone = 0.0
    for streams in _STREAMS:
        timing = race({"": partial(ours, [prompt] * streams, _TOKENS)}, rounds=3)[""]
        rate, alone = streams * _TOKENS / timing.median, alone or timing.median
        row = Row(label, f"nnjax, {streams} at once", backend.name, "ok", rate, "tokens/s")
        row.spread, row.speedup = rate * timing.spread / timing.median, timing.median / alone
        yield row


def _llama_cpp(
    source: str, width: str, backend: Backend, threads: int, cache_bytes: int, stack: ExitStack
) -> dict[str, _Contestant]:
    """Both its forms of attention, since neither is always the faster."""
    _need("llama_cpp", "gguf")
    if backend.name != "cpu":
        raise NnjaxError("llama.cpp is compared on the CPU only")
    from nnjax.bench._llama_cpp import FORMATS, Peer, write

    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.gguf")
    write(open_model(source, Decoder, "a language model"), width, path)
    found, capacity = {}, max(_PROMPTS.values()) + _TOKENS
    for flash in (False, True):
        peer = Peer(path, capacity=capacity, threads=threads, flash=flash)
        greedy = _stepping(stack.enter_context(closing(peer)).next_token)
        name = f"llama.cpp {FORMATS[width]}{', flash' * flash}"
        found[name] = _Contestant(greedy, path.stat().st_size, cache_bytes)
    return found


def _transformers(
    source: str, width: str, backend: Backend, threads: int
) -> dict[str, _Contestant]:
    """It has no int8 of its own, so that meets its bf16."""
    _need("torch", "transformers")
    from nnjax.bench._torch_generate import Peer

    own = "bf16" if width == "int8" else width
    peer = Peer(source, own, device=PEER_DEVICES[backend.name], threads=threads)
    return {f"transformers {own}": _Contestant(_stepping(peer.next_token))}


def _stepping(next_token: Callable[[int, list[int]], int]) -> Callable[[list[int], int], list[int]]:
    """A peer's step as greedy generation that, like ours, keeps what its cache already holds."""
    held: list[int] = []

    def greedy(prompt: list[int], count: int) -> list[int]:
        kept = shared_start(held, prompt[:-1])
        held[:], new = prompt, [next_token(kept, prompt[kept:])]
        while len(new) < count:
            new.append(next_token(len(prompt) + len(new) - 1, new[-1:]))
        return new

    return greedy


def _need(*modules: str) -> None:
    for module in modules:
        if not importlib.util.find_spec(module):
            raise NnjaxError(f"{module} is not installed; see docs/benchmarks.md")
