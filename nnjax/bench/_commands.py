"""A whole `nnjax generate`, cold and warm, beside a whole process of llama.cpp."""

import json
import statistics
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from nnjax.bench._harness import attempt, seconds, timed_row
from nnjax.bench._models import open_session
from nnjax.bench._processes import arrivals, empty_cache
from nnjax.bench.plan import BenchPlan
from nnjax.bench.row_format import Row, skip
from nnjax.errors import NnjaxError
from nnjax.runtime import Backend

_PROMPT = "Once upon a time"
_TOKENS = 1000
_SHORT = 32
_ROUNDS = 3
_WARM_SESSION = "32 tokens in a warm session"


def run(plan: BenchPlan, backend: Backend, text: str, weight_format: str) -> list[Row]:
    """Greedy answers, timed by when their text reaches a pipe. The contestants take turns."""
    case = f"command {weight_format}"
    rounds = 1 if plan.quick else _ROUNDS
    session = open_session(plan, backend, weight_format)
    prompt = session.tokenizer.encode(_PROMPT)
    most = min(_TOKENS, session.model.context - len(prompt))
    ids = session.complete(prompt, max_tokens=most, temperature=0).ids
    if len(ids) < 2 * _SHORT:
        raise NnjaxError(f"the model's answer has only {len(ids)} tokens")
    # The short benchmark, with as many tokens cached as the whole answer has on average.
    half = prompt + ids[: (len(ids) - _SHORT) // 2]
    short = partial(session.complete, half, max_tokens=_SHORT, temperature=0, end_ids=())
    flags = {"model": plan.model, "prompt": _PROMPT, "max-tokens": most, "temperature": 0}
    flags |= {"weights": weight_format, "tiles": plan.threads, "backend": backend.name}
    command = ["generate", *(f"--{name}={value}" for name, value in flags.items())]

    runs: dict[str, list[list[float]]] = {}
    shorts: list[float] = []
    with ExitStack() as stack:
        path = attempt(
            partial(_gguf_file, plan, weight_format, backend, stack), "llama_cpp", "gguf"
        )
        absent = path if isinstance(path, str) else None
        for _ in range(rounds):
            with empty_cache() as cache:
                for name in ("nnjax cold", "nnjax warm"):
                    runs.setdefault(name, []).append(arrivals("nnjax", command, cache))
                    shorts += [seconds(short) for _ in range(5)][1:]
            for flash in () if absent else (False, True):
                order = json.dumps([str(path), prompt, len(ids), plan.threads, flash])
                found = arrivals("nnjax.bench._llama_cpp", [order], {})
                runs.setdefault("llama.cpp, flash" if flash else "llama.cpp", []).append(found)

    rows = [timed_row(case, _WARM_SESSION, backend.name, shorts, "tokens/s", _SHORT)]
    for name, times in runs.items():
        rows += _rows(case, name, backend.name, times, len(ids), rows[0].value or 0)
    if absent:
        rows.append(skip(case, "llama.cpp", backend.name, absent, peer=True))
    return rows


def _gguf_file(plan: BenchPlan, weight_format: str, backend: Backend, stack: ExitStack) -> Path:
    from nnjax.bench._llama_cpp import gguf_files

    first, *_ = stack.enter_context(gguf_files(plan.model, weight_format, backend.name)).values()
    return first


def _rows(
    case: str, name: str, backend: str, runs: list[list[float]], tokens: int, short_rate: float
) -> list[Row]:
    """The rate is from the first write to the last, and leaves out the first write's share."""

    def row(what: str, times: list[float], unit: str, amount: float = 1) -> Row:
        return timed_row(case, f"{name}: {what}", backend, times, unit, amount)

    first = row("first token", [run[0] for run in runs], "s")
    whole = row("whole answer", [run[-1] for run in runs], "s")
    whole.note = f"{tokens:,} tokens"
    if (writes := min(map(len, runs))) < 2:
        return [first, whole]
    rate = row("rate", [run[-1] - run[0] for run in runs], "tokens/s", tokens * (1 - 1 / writes))
    rate.note = f"{(rate.value or 0) / short_rate:.2f} times that of {_WARM_SESSION}"
    gaps = [np.diff(run) for run in runs]
    gap = row("longest gap", [float(max(each.max() for each in gaps))], "ms")
    worst = max(each.max() / statistics.median(each) for each in gaps)
    gap.note = f"{worst:.1f} times the median, with {tokens / writes:.1f} tokens a write"
    return [first, whole, rate, gap]
