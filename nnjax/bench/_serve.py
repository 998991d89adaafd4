"""The serve suite: clients beside a session, and a long mixed load."""

import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPException
from itertools import count
from typing import Any

import numpy as np

from nnjax.bench._client import Client, Exchange, server
from nnjax.bench._harness import Row, race, skip
from nnjax.data import read_corpus
from nnjax.errors import NnjaxError
from nnjax.inference import TextSession
from nnjax.runtime import Backend

CASES = ("clients", "load")
_TOKENS, _PROMPT, _CROWD, _ROUNDS = 64, 16, 8, 15
_LOAD_CLIENTS, _LOAD_QUEUE = 32, 20  # with the 8 slots, a little too few for all of them
_MALFORMED: tuple[Any, ...] = (
    b'{"prompt": "cut sho',
    b"\xff\xfe\xfd",
    {"prompt": 7},
    {"prompt": "a", "temperature": -1},
    {"prompt": "a", "colour": "red"},
    {"prompt": "a" * 500_000},
)


def run(
    source: str,
    backend: Backend,
    cases: Collection[str],
    say: Callable[[str], None],
    *,
    threads: int = 1,
    widths: Sequence[str] = ("f32",),
    requests: int = 2000,
) -> Iterator[Row]:
    """Each width gets a server of its own."""
    text = "".join(read_corpus([]).chunks())
    for width in widths:
        flags = {"model": source, "backend": backend.name, "weights": width, "tiles": threads}
        say(f"Starting a server with {width} weights")
        try:
            with server(
                [f"--{k}={v}" for k, v in (flags | {"queue": _LOAD_QUEUE}).items()]
            ) as client:
                if "clients" in cases:
                    session = TextSession(source, backend, width, tiles=threads)
                    yield from _clients(f"clients {width}", client, session, text)
                if "load" in cases:
                    say(f"Sending {requests:,} requests")
                    yield from _load(f"load {width}", client, backend.name, text, requests)
        except NnjaxError as error:
            yield skip(f"serve {width}", "nnjax", backend.name, str(error))


def _clients(case: str, client: Client, session: TextSession, text: str) -> Iterator[Row]:
    """Whole greedy answers to new prompts, streamed to the clients. No end token may be drawn."""
    ids, starts = session.tokenizer.encode(text[:50_000]), count(0, _PROMPT)
    size = min(_PROMPT, session.model.context)
    body: dict[str, Any] = {"max_tokens": _TOKENS, "temperature": 0, "stream": True}
    body |= {"logit_bias": dict.fromkeys(session._end_ids, -100)}
    seen: dict[int, list[Exchange]] = {1: [], _CROWD: []}

    def prompt() -> list[int]:
        start = next(starts) % (len(ids) - size)
        return ids[start : start + size]

    def alone() -> None:
        session.complete(prompt(), max_tokens=_TOKENS, temperature=0, end_ids=())

    def together(clients: int) -> None:
        counted = body | {"stream_options": {"include_usage": True}}
        bodies = [counted | {"prompt": prompt()} for _ in range(clients)]
        for answer in pool.map(partial(client.post, "/v1/completions"), bodies):
            if answer.tokens != _TOKENS:
                raise NnjaxError(f"an answer had {answer.tokens} tokens and status {answer.status}")
            seen[clients].append(answer)

    names = {1: "1 client", _CROWD: f"{_CROWD} clients"}
    calls = {"TextSession": alone} | {name: partial(together, n) for n, name in names.items()}
    with ThreadPoolExecutor(_CROWD) as pool:
        timings = race(calls, _ROUNDS)
    rates = {}
    for (name, timing), clients in zip(timings.items(), (1, *names), strict=True):
        rates[name] = rate = clients * _TOKENS / timing.median
        row = Row(case, name, session.backend.name, "ok", rate, "tokens/s")
        row.spread, row.speedup = rate * timing.spread / timing.median, rates["TextSession"] / rate
        if name != "TextSession":
            base = "TextSession" if clients == 1 else names[1]
            row.note = f"{rate / rates[base]:.2f} times the rate of {base}"
        yield row
    for clients, answers in seen.items():
        waits: dict[str, list[float]] = {
            "first token": [wait for answer in answers for wait in answer.arrivals[:1]],
            "between tokens": [gap for answer in answers for gap in np.diff(answer.arrivals)],
            "whole answer": [answer.seconds for answer in answers],
        }
        for what, times in waits.items():
            yield _percentiles(case, f"{names[clients]}, {what}", session.backend.name, times)


def _load(case: str, client: Client, backend: str, text: str, requests: int) -> Iterator[Row]:
    """Plain, streamed and chat requests; a tenth are malformed, and a tenth leave early.

    A client that is told 429 waits as it is asked to, and goes on to another request.
    """
    resident, answered = {}, []

    def one(n: int) -> str:
        dice = random.Random(n)
        if n % max(requests // 20, 1) == 0:
            resident[n] = client.metrics().get("process_resident_memory_bytes", 0) / 1e6
        if (kind := dice.random()) < 0.1:
            status = client.post("/v1/completions", dice.choice(_MALFORMED)).status
            return "refused" if status == 400 else "wrong"
        words = text[(start := dice.randrange(len(text) - 100)) : start + dice.randint(1, 100)]
        chatting, turns = dice.random() < 0.5, [{"role": "user", "content": words}]
        path = "/v1/chat/completions" if chatting else "/v1/completions"
        body: dict[str, Any] = {"messages": turns} if chatting else {"prompt": words}
        leaving = kind > 0.9
        options: dict[str, Any] = {"max_tokens": 500 if leaving else dice.randint(1, 16), "seed": n}
        options |= {"stream": leaving or kind > 0.5, "top_p": dice.choice([1, 0.9])}
        answer = client.post(path, body | options, dice.randint(0, 2) if leaving else -1)
        if answer.status == 429:
            time.sleep(1)
            return "told 429"
        if answer.status == 200 and answer.finished:
            answered.append(answer.seconds)
            return "answered"
        return "left early" if answer.status == 200 and leaving else "wrong"

    def guarded(n: int) -> str:
        try:
            return one(n)
        except (OSError, HTTPException):
            return "wrong"

    before = client.metrics()["nnjax_compilations_total"]
    with ThreadPoolExecutor(_LOAD_CLIENTS) as pool:
        outcomes = Counter(pool.map(guarded, range(requests)))
    compiled = client.metrics()["nnjax_compilations_total"] - before
    status = "failed" if outcomes["wrong"] or compiled else "ok"
    note = ", ".join(f"{n:,} {outcome}" for outcome, n in outcomes.most_common())
    subject, note = f"{_LOAD_CLIENTS} clients", f"{note}; {compiled:.0f} compilations"
    yield Row(case, subject, backend, status, requests, "requests", note=note)
    yield _percentiles(case, "whole answer", backend, answered)
    if all(sizes := [resident[n] for n in sorted(resident)]):
        early, late = (statistics.median(part) for part in np.array_split(sizes, 4)[1::2])
        note = f"{late - early:+.1f} MB from the second quarter of the run to the last"
        yield Row(case, "resident memory", backend, value=float(late), unit="MB", note=note)


def _percentiles(case: str, subject: str, backend: str, seconds: Sequence[float]) -> Row:
    if not seconds:
        return skip(case, subject, backend, "no text came")
    middle, tail = (1000 * np.percentile(seconds, [50, 99])).tolist()
    note = f"the median of {len(seconds):,}; p99 is {tail:,.1f} ms"
    return Row(case, subject, backend, value=middle, unit="ms", note=note)
