"""The serve suite: clients beside a session, and a long mixed load."""

import random
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from http.client import HTTPException
from itertools import count, pairwise
from typing import Any

import numpy as np

from nnjax.bench import _errors
from nnjax.bench._client import Client, Response, server
from nnjax.bench._harness import (
    QUICK,
    Contestant,
    Counters,
    Pace,
    contest,
    or_skipped,
    timed_row,
)
from nnjax.bench._models import open_session
from nnjax.bench.plan import BenchPlan
from nnjax.bench.row_format import Row, skip
from nnjax.data import read_corpus
from nnjax.errors import NnjaxError
from nnjax.runtime import Backend, select_backend

CASES = ("clients", "load")
QUICK_CASES = ("clients",)
_TOKENS = 64
_PROMPT = 16
_CROWD = 8
_REQUESTS = 2000
_LOAD_CLIENTS, _LOAD_QUEUE = 32, 20  # with the 8 slots, a little too few for all of them
_MALFORMED: tuple[Any, ...] = (
    b'{"prompt": "cut sho',
    b"\xff\xfe\xfd",
    {"prompt": 7},
    {"prompt": "a", "temperature": -1},
    {"prompt": "a", "colour": "red"},
    {"prompt": "a" * 500_000},
)


def run(plan: BenchPlan, backend: Backend, cases: Sequence[str]) -> Iterator[list[Row]]:
    """Each weight format gets a server of its own."""
    text = "".join(read_corpus([]).chunks())
    for weight_format in plan.weight_formats or ["f32"]:
        names = [f"{case} {weight_format}" for case in cases]
        results = _on_one_server(plan, backend, cases, weight_format, text)
        yield from or_skipped(names, backend.name, results)


def _on_one_server(
    plan: BenchPlan, backend: Backend, cases: Sequence[str], weight_format: str, text: str
) -> Iterator[list[Row]]:
    flags = {"model": plan.model, "backend": backend.name, "weights": weight_format}
    flags |= {"tiles": str(plan.threads), "queue": str(_LOAD_QUEUE)}
    plan.say(f"Starting a server with {weight_format} weights")
    with server([f"--{name}={value}" for name, value in flags.items()]) as client:
        if "clients" in cases:
            yield _clients(plan, client, select_backend(backend, 1), weight_format, text)
        if "load" in cases:
            plan.say(f"Sending {_REQUESTS:,} requests")
            yield list(_load(f"load {weight_format}", client, backend.name, text, _REQUESTS))


def _clients(
    plan: BenchPlan, client: Client, backend: Backend, weight_format: str, text: str
) -> list[Row]:
    """Whole greedy answers to new prompts, streamed to the clients. No end token may be drawn."""
    case = f"clients {weight_format}"
    session = open_session(plan, backend, weight_format)
    ids = session.tokenizer.encode(text[:50_000])
    starts = count(0, _PROMPT)
    size = min(_PROMPT, max(session.model.context - _errors.SAMPLED_TOKENS, 1))
    body: dict[str, Any] = {"max_tokens": _TOKENS, "temperature": 0, "stream": True}
    body |= {"logit_bias": dict.fromkeys(getattr(session.tokenizer, "end_ids", ()), -100)}
    seen: dict[int, list[Response]] = {1: [], _CROWD: []}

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

    def served_error(clients: int) -> float:
        """The server gives no ids, so they are taken to be the session's."""
        asked = {"prompt": ids[:size], "max_tokens": _errors.SAMPLED_TOKENS, "temperature": 0}
        bodies = [asked | {"logprobs": 0}] * clients
        *_, last = pool.map(partial(client.post, "/v1/completions"), bodies)
        drawn = session.complete(ids[:size], max_tokens=len(last.scores), temperature=0).ids
        return _errors.of_tokens(plan.model, ids[:size], drawn, last.scores)

    def served_counters(clients: int) -> Counters:
        before = client.counters()
        together(clients)
        return {name: n - before[name] for name, n in client.counters().items()}

    enter = partial(Contestant, unit="tokens/s", tolerance=_errors.TOLERANCES[weight_format])
    own_error = partial(_errors.of_session, session, plan.model, ids[:size])
    ours = {"TextSession": enter(alone, amount=_TOKENS, error=own_error)}
    names = {1: "1 client", _CROWD: f"{_CROWD} clients"}
    for n, name in names.items():
        error, counters = partial(served_error, n), partial(served_counters, n)
        ours[name] = enter(partial(together, n), amount=n * _TOKENS, error=error, counters=counters)
    with ThreadPoolExecutor(_CROWD) as pool:
        rows = contest(case, backend.name, ours, {}, QUICK if plan.quick else Pace(15))
    for base, row in pairwise(rows):
        if row.value and base.value:
            row.note = f"{row.value / base.value:.2f} times the rate of {base.subject}"
    for clients, answers in seen.items():
        waits: dict[str, list[float]] = {
            "first token": [wait for answer in answers for wait in answer.arrivals[:1]],
            "between tokens": [gap for answer in answers for gap in np.diff(answer.arrivals)],
            "whole answer": [answer.seconds for answer in answers],
        }
        for what, times in waits.items():
            rows.append(_percentiles(case, f"{names[clients]}, {what}", backend.name, times))
    return rows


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
        start = dice.randrange(len(text) - 100)
        words = text[start : start + dice.randint(1, 100)]
        chatting = dice.random() < 0.5
        turns = [{"role": "user", "content": words}]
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

    before = client.metrics()["nnjax_compiles_total"]
    with ThreadPoolExecutor(_LOAD_CLIENTS) as pool:
        outcomes = Counter(pool.map(guarded, range(requests)))
    compiled = client.metrics()["nnjax_compiles_total"] - before
    reason = "an answer was wrong, or something compiled" if outcomes["wrong"] or compiled else ""
    note = ", ".join(f"{n:,} {outcome}" for outcome, n in outcomes.most_common())
    note += f"; {compiled:.0f} compilations"
    subject = f"{_LOAD_CLIENTS} clients"
    status = "failed" if reason else "ok"
    yield Row(case, subject, backend, status, requests, "requests", reason=reason, note=note)
    yield _percentiles(case, "whole answer", backend, answered)
    if all(sizes := [resident[n] for n in sorted(resident)]):
        early, late = (statistics.median(part) for part in np.array_split(sizes, 4)[1::2])
        note = f"{late - early:+.1f} MB from the second quarter of the run to the last"
        yield Row(case, "resident memory", backend, value=float(late), unit="MB", note=note)


def _percentiles(case: str, subject: str, backend: str, seconds: Sequence[float]) -> Row:
    if not seconds:
        return skip(case, subject, backend, "no text came")
    note = f"p99 is {1000 * np.percentile(seconds, 99):,.1f} ms"
    return replace(timed_row(case, subject, backend, [*map(float, seconds)], "ms"), note=note)
