"""The one way in which every suite measures: first call, error, timing, counters, each apart."""

import importlib.util
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from nnjax import telemetry
from nnjax.bench.row_format import PER_SECOND, Row, skip
from nnjax.errors import NnjaxError, TelemetryError
from nnjax.telemetry.reporting import totals

T = TypeVar("T")
TORCH_DEVICES = {"cpu": "cpu", "cuda": "cuda", "rocm": "cuda", "metal": "mps", "tpu": "xla"}

Call = Callable[[], object]  # which returns only when its work is done
Counters = dict[str, int]


@dataclass(frozen=True)
class Pace:
    """How many turns each contestant takes, and how long a turn is at least."""

    rounds: int = 5
    turn_seconds: float = 0.4


QUICK = Pace(3, 0.03)


@dataclass(frozen=True)
class Timing:
    """A call's median seconds, and their interquartile range."""

    median: float
    spread: float
    samples: int

    @classmethod
    def of(cls, times: Sequence[float]) -> Self:
        if len(times) == 1:
            return cls(times[0], 0.0, 1)
        low, middle, high = statistics.quantiles(times, method="inclusive")
        return cls(middle, high - low, len(times))

    def fields(self, unit: str, amount: float = 1) -> dict[str, Any]:
        """For a row. A call does `amount` of work: a rate is that a second, a time is for one."""
        if unit.endswith("/s"):
            value = amount / self.median
        else:
            value = PER_SECOND[unit.partition("/")[0]] * self.median / amount
        spread = value * self.spread / self.median if self.samples > 1 else None
        found = {"value": value, "unit": unit, "spread": spread}
        return found | {"seconds": self.median, "samples": self.samples}


@dataclass(frozen=True)
class Contestant:
    call: Call
    unit: str = "ms"
    amount: float = 1
    error: Callable[[], float] | None = None  # of a sample of its results, against the reference
    tolerance: float = math.inf
    counters: Callable[[], Counters] | None = None  # if its work is done in another process


def attempt(make: Callable[[], T], *modules: str) -> T | str:
    """What `make` returns, or the reason that there is none: no peer ever fails a run."""
    for module in modules:
        if not importlib.util.find_spec(module):
            return f"{module} is not installed; see docs/benchmarks.md"
    try:
        return make()
    except Exception as fault:  # for a missing GPU alone, PyTorch has three kinds
        return str(fault) or repr(fault)


def or_skipped(
    cases: Sequence[str], backend: str, results: Iterable[list[Row]]
) -> Iterator[list[Row]]:
    """Each case's rows. If its model or server cannot be had, the cases that remain are skipped."""
    remaining = list(cases)
    try:
        for rows in results:
            remaining.remove(rows[0].case)
            yield rows
    except NnjaxError as error:
        yield [skip(case, "nnjax", backend, error) for case in remaining]


def timed_row(
    case: str, subject: str, backend: str, times: Sequence[float], unit: str, amount: float = 1
) -> Row:
    """The row of something that was timed outside a contest, in seconds a call."""
    return Row(case, subject, backend, **Timing.of(times).fields(unit, amount))


def contest(
    case: str,
    backend: str,
    ours: Mapping[str, Contestant],
    peers: Mapping[str, Contestant | str],
    pace: Pace,
) -> list[Row]:
    """A row each. A peer that is absent is given as the reason. What is wrong is not timed."""
    rows = {}
    first = {}
    entered = {}
    for name, each in {**ours, **peers}.items():
        if isinstance(each, str):
            rows[name] = skip(case, name, backend, each, peer=True)
            continue
        try:
            first[name] = seconds(each.call)
        except Exception as fault:
            if name in ours:
                raise
            rows[name] = skip(case, name, backend, fault, peer=True)  # say, with no compiler
            continue
        found = verdict(each.error(), each.tolerance) if each.error else {}
        rows[name] = Row(case, name, backend, peer=name in peers, **found)
        if rows[name].status == "ok":
            entered[name] = each

    for name, timing in race({name: each.call for name, each in entered.items()}, pace).items():
        vars(rows[name]).update(timing.fields(entered[name].unit, entered[name].amount))
        rows[name].compile_seconds = max(first[name] - timing.median, 0)

    own = {name: each for name, each in entered.items() if name in ours}
    counted = count({name: each.call for name, each in own.items() if not each.counters})
    for name, each in own.items():
        rows[name].counters = each.counters() if each.counters else counted[name]
    return list(rows.values())


def race(calls: Mapping[str, Call], pace: Pace) -> dict[str, Timing]:
    """Time calls in short alternating turns, so that all meet the same noise."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(pace.rounds):
        for name, call in calls.items():
            if len(calls) > 1:
                _settle()
            call()  # untimed: it refills the caches, and wakes the threads
            deadline = time.perf_counter() + pace.turn_seconds
            times[name].append(seconds(call))
            while time.perf_counter() < deadline:
                times[name].append(seconds(call))
    return {name: Timing.of(values) for name, values in times.items()}


def _settle() -> None:
    """A library's idle threads spin for a while, on the cores that the next contestant needs."""
    for _ in range(30):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def count(calls: Mapping[str, Call]) -> dict[str, Counters]:
    """What one more of each call does; nothing, on a jax that cannot be observed."""
    counted: dict[str, Counters] = {name: {} for name in calls}
    try:
        with telemetry.record() as seen:
            for name, call in calls.items():
                call()  # as before a timed call, since the last one was another contestant's
                before = len(seen.events)
                call()
                counted[name] = totals(seen.events[before:])
    except TelemetryError:
        pass
    return counted


def verdict(error: float, tolerance: float) -> dict[str, Any]:
    """A row's fields for this error."""
    if not math.isfinite(error):
        return {"status": "failed", "reason": "a result is not finite"}
    if error >= tolerance:
        return {"status": "failed", "error": error, "reason": f"the error is above {tolerance:g}"}
    return {"status": "ok", "error": error}


def seconds(call: Call) -> float:
    """How long one call takes."""
    started = time.perf_counter()
    call()
    return time.perf_counter() - started
