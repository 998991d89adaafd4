"""Decoding and prefill in one weight format, in a race with llama.cpp and transformers."""

from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from nnjax._arrays import shared_start
from nnjax.bench import _errors
from nnjax.bench._bandwidth import READS, memory_reads
from nnjax.bench._harness import (
    QUICK,
    TORCH_DEVICES,
    Contestant,
    Pace,
    attempt,
    contest,
)
from nnjax.bench._models import for_transformers, open_session
from nnjax.bench.plan import BenchPlan
from nnjax.bench.row_format import Row, skip
from nnjax.runtime import Backend

CASES = ("decode", "long", "prefill", "batch")
_TOKENS = 32
_PROMPTS = {"decode": 5, "long": 1025, "prefill": 512, "batch": 5}  # tokens
_STREAMS = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class _Writer:
    """`greedy(prompt, count)` gives ids, and reads only what differs from its last prompt."""

    greedy: Callable[[list[int], int], list[int]]
    weight_bytes: int = 0  # if a step is known to read them once
    cache_bytes: int = 0  # for each token


def run(
    plan: BenchPlan, weight_format: str, backend: Backend, cases: Collection[str], text: str
) -> Iterator[list[Row]]:
    """The rows of each case. Prompts are the start of `text`."""
    session = open_session(plan, backend, weight_format)
    model, ids = session.model, session.tokenizer.encode(text[:20_000])
    attention = model.block.attention
    entry = 2 * model.depth * attention.kv_heads * attention.head_dim  # a token's keys and values

    def ours(prompt: Any, count: int) -> Any:
        return session.complete(prompt, max_tokens=count, temperature=0, end_ids=())

    size = session.resident.weight_bytes
    me = f"nnjax {session.implementation}"
    field: dict[str, _Writer | str] = {me: _Writer(lambda *x: ours(*x).ids, size, 4 * entry)}
    with ExitStack() as stack:
        if set(cases) != {"batch"}:
            start = partial(_llama_cpp, plan, weight_format, backend, 2 * entry, stack)
            found = attempt(start, "llama_cpp", "gguf")
            field.update({"llama.cpp": found} if isinstance(found, str) else found)
            own = "f32" if weight_format == "f32" else "bf16"  # it has nothing narrower
            start_theirs = partial(_transformers, plan, own, backend)
            field[f"transformers {own}"] = attempt(start_theirs, "torch", "transformers")
        for case in cases:
            label = f"{case} {weight_format}"
            prompt = np.resize(ids, _PROMPTS[case]).tolist()
            error = partial(_errors.of_session, session, plan.model, prompt)
            checked = partial(
                Contestant, unit="tokens/s", tolerance=_errors.TOLERANCES[weight_format]
            )
            if len(prompt) + _TOKENS > model.context:
                yield [skip(label, me, backend.name, "the model's context is too short")]
            elif case != "batch":
                yield _race(plan, label, backend, field, prompt, partial(checked, error=error))
            else:  # each size is timed alone, since a new one makes a new cache
                rows = []
                for n in _STREAMS:
                    call = partial(ours, [prompt] * n, _TOKENS)
                    each = checked(call, amount=n * _TOKENS, error=partial(error, n))
                    rows += contest(label, backend.name, {f"nnjax, {n} at once": each}, {}, Pace(3))
                yield rows


def _race(
    plan: BenchPlan,
    label: str,
    backend: Backend,
    field: Mapping[str, _Writer | str],
    prompt: list[int],
    checked: Callable[..., Contestant],
) -> list[Row]:
    """To decode, the prompt is already in the cache. To prefill, none of it is."""
    prefill = label.startswith("prefill")
    if prefill:  # two prompts alternate, and their first tokens differ
        variants = [prompt, [0 if prompt[0] else 1, *prompt[1:]]]
        count, tokens = 1, len(prompt)
    else:
        variants = [prompt]
        count = tokens = _TOKENS
    writers = {name: each for name, each in field.items() if isinstance(each, _Writer)}
    drawn: dict[str, list[int]] = {}

    def call(name: str, prompts: Iterator[list[int]]) -> None:
        drawn.setdefault(name, writers[name].greedy(next(prompts), count))

    me = next(iter(field))
    calls = {name: partial(call, name, cycle(variants)) for name in writers}
    ours = {me: checked(calls[me], amount=tokens)}
    peers = {
        name: each if isinstance(each, str) else Contestant(calls[name], "tokens/s", tokens)
        for name, each in field.items()
        if name != me
    }
    with ThreadPoolExecutor(plan.threads) as pool:
        if not (prefill or plan.quick):
            peers[READS] = memory_reads(backend, pool, plan.threads)
        rows = contest(label, backend.name, ours, peers, QUICK if plan.quick else Pace())

    bandwidth = next((row.value for row in rows if row.subject == READS), None)
    for row in rows:
        if row.value and (writer := writers.get(row.subject)):
            if (same := shared_start(drawn[row.subject], drawn[me])) < count:
                row.note = f"its tokens differ after {same}"
            if bandwidth and writer.weight_bytes:
                read = writer.weight_bytes + writer.cache_bytes * (len(prompt) + count // 2)
                row.share = row.value * read / (1e9 * bandwidth)
    return rows


def _llama_cpp(
    plan: BenchPlan,
    weight_format: str,
    backend: Backend,
    cache_bytes: int,
    stack: ExitStack,
) -> dict[str, _Writer]:
    """Both its forms of attention, since neither is always the faster."""
    from nnjax.bench._llama_cpp import Peer, gguf_files

    files = stack.enter_context(gguf_files(plan.model, weight_format, backend.name))
    found = {}
    capacity = max(_PROMPTS.values()) + _TOKENS
    for name, path in files.items():
        for flash in (False, True):
            peer = Peer(path, capacity=capacity, threads=plan.threads, flash=flash)
            greedy = _stepping(stack.enter_context(closing(peer)).next_token)
            writer = _Writer(greedy, path.stat().st_size, cache_bytes)
            found[f"llama.cpp {name}, flash" if flash else f"llama.cpp {name}"] = writer
    return found


def _transformers(plan: BenchPlan, weight_format: str, backend: Backend) -> _Writer:
    from nnjax.bench._torch_transformers import Cached

    device = TORCH_DEVICES[backend.name]
    with for_transformers(plan.model) as source:
        peer = Cached(source, weight_format, device=device, threads=plan.threads)
    return _Writer(_stepping(peer.next_token))


def _stepping(next_token: Callable[[int, list[int]], int]) -> Callable[[list[int], int], list[int]]:
    """A peer's step as greedy generation that, like ours, keeps what its cache already holds."""
    held: list[int] = []

    def greedy(prompt: list[int], count: int) -> list[int]:
        kept = shared_start(held, prompt[:-1])
        held[:] = prompt
        new = [next_token(kept, prompt[kept:])]
        while len(new) < count:
            new.append(next_token(len(prompt) + len(new) - 1, new[-1:]))
        return new

    return greedy
