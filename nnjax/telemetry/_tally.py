"""Events summed by line as they come, in memory that does not grow with their number.

A step is a run of a jitted function that has run before. A line is in the steady loop if it comes
back again and again with no function run twice in between, so logging every tenth step is not.
"""

import gc
import threading
import time
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nnjax.telemetry._constants import size_of
from nnjax.telemetry._donation import Candidates, Waste, unreused
from nnjax.telemetry._events import WATCHED_RUNS, Call, Event, Facts
from nnjax.telemetry._programs import Program
from nnjax.telemetry._recompiles import Cause
from nnjax.telemetry.non_finite import Origin
from nnjax.telemetry.sources import Source

MOST_SITES, BUCKETS = 5000, 200
_DETAILS, _MOST_KEYS = 3, 256
_SAMPLE_GROWTH = 1.5  # times as many steps, from one look at the live arrays to the next
_LEAK_BYTES, _LEAK_BYTES_A_STEP = 10**6, 256


@dataclass(eq=False)
class Site:
    """Events of one kind at one line. An execution is `jitted` or `eager`."""

    source: Source
    kind: str
    name: str  # of the program, for `jitted` and `compile`; of the array, for `constant`
    count: int = 0
    bytes: int = 0
    seconds: float = 0
    details: dict[str, None] = field(default_factory=dict)
    timeline: Counter[int] = field(default_factory=Counter)
    visits: int = 0  # the steps after which it happened
    in_a_row: int = 0  # those that directly followed another
    burst: int = 0  # how often one thing was repeated with no step between
    repeated_bytes: int = 0  # of uploads whose data had just been uploaded
    causes: Counter[str] = field(default_factory=Counter)  # of compilations, by kind
    latest_cause: dict[str, str] = field(default_factory=dict)
    _step: int = -1
    _repeats: Counter[Any] = field(default_factory=Counter)
    _data: set[int] = field(default_factory=set)
    _earlier_data: set[int] = field(default_factory=set)


@dataclass(eq=False)
class Function:
    """What a `jitted` site ran."""

    program: Program  # the latest
    second_run: float = 0  # when it began
    last_run: float = 0  # when it had been started
    unreused: Sequence[Waste] = ()
    donatable: Sequence[Waste] = ()
    _candidates: Candidates | None = None
    _steps: dict[int, int] = field(default_factory=dict)  # of the last run of each program


class Tally:
    def __init__(self) -> None:
        self.sites: dict[tuple[Source, str, str], Site] = {}
        self.functions: dict[Site, Function] = {}
        self.leaks: dict[Source, tuple[int, float]] = {}  # bytes held, and gained in a step
        self.non_finite: tuple[Origin, Site, int] | None = None  # with the run that showed it
        self.uncounted = 0  # events past MOST_SITES
        self.started = self.ended = time.perf_counter()
        self.bucket_seconds = 0.001
        self._lock = threading.RLock()
        self._step = 0
        self._ran_twice_since = -1  # the latest step after which some function has run again
        self._compiled: tuple[Source, str] | None = None
        self._read: tuple[Site, float, float] | None = None  # with its wait, and when it ended
        self._arrays: dict[int, tuple[weakref.ref[Any], Source]] = {}
        self._samples: list[tuple[int, Counter[Source]]] = []

    def add(self, event: Event, made: Sequence[Any], facts: Facts) -> None:
        with self._lock:
            self.ended = time.perf_counter()
            self.adopt(made, event.source)
            if (site := self._site(event, facts)) is None:
                self.uncounted += 1
                return
            site.count += 1
            site.bytes += event.bytes
            site.seconds += facts.seconds
            if len(site.details) <= _DETAILS:
                site.details[event.detail] = None
            self._mark_time(site, facts.seconds if site.kind == "compile" else 0)
            if site.kind == "jitted":
                self._take_step(site, event, facts)
            self._visit(site, event, facts)
            if facts.cause:
                self._note_cause(site, facts.cause)
            if facts.non_finite and not self.non_finite:
                self.non_finite = facts.non_finite, site, site.count
            if site.kind in ("readback", "sync") and (facts.waited or not self._read):
                earlier = self._read[1] if self._read and self._read[0] is site else 0
                self._keep_longest_wait(site, earlier + facts.waited)

    def adopt(self, made: Sequence[Any], source: Source) -> None:
        with self._lock:
            for array in made:
                self._arrays[id(array)] = weakref.ref(array), source

    def alive(self) -> list[tuple[Any, Source]]:
        """The arrays that were made in the scope and are still there, each with its line."""
        with self._lock:
            found = {key: (ref(), source) for key, (ref, source) in self._arrays.items()}
            found = {k: v for k, v in found.items() if v[0] is not None and not v[0].is_deleted()}
            self._arrays = {key: self._arrays[key] for key in found}
        return list(found.values())

    def _site(self, event: Event, facts: Facts) -> Site | None:
        kind, name = event.kind, ""
        if kind == "execution":
            kind, name = ("eager", "") if facts.eager else ("jitted", event.detail)
        elif kind == "compile":
            name = "" if facts.eager else event.detail.partition(": ")[0]
        elif facts.unasked:
            kind = "library's wait"
        elif facts.constant:
            kind, name = "constant", event.detail
        key = event.source, kind, name
        if key not in self.sites and len(self.sites) < MOST_SITES:
            self.sites[key] = Site(*key)
        return self.sites.get(key)

    def _mark_time(self, site: Site, lasting: float) -> None:
        while (bucket := int((self.ended - self.started) / self.bucket_seconds)) >= BUCKETS:
            self.bucket_seconds *= 2
            for each in self.sites.values():
                finer = each.timeline
                each.timeline = Counter()
                for place, count in finer.items():
                    each.timeline[place // 2] += count
        for place in range(max(bucket - int(lasting / self.bucket_seconds), 0), bucket + 1):
            site.timeline[place] += 1

    def _visit(self, site: Site, event: Event, facts: Facts) -> None:
        if site._step != self._step:
            site.visits += 1
            if site.visits > 1 and self._ran_twice_since <= site._step:
                site.in_a_row += 1
            site._step = self._step
            site._repeats = Counter()
            site._earlier_data = site._data
            site._data = set()
        if len(site._repeats) < _MOST_KEYS:
            thing = id(event.program) if event.program else event.detail
            site._repeats[thing] += 1
            site.burst = max(site.burst, site._repeats[thing])
        if facts.fingerprint is not None and len(site._data) < _MOST_KEYS:
            if facts.fingerprint in site._earlier_data:
                site.repeated_bytes += event.bytes
            site._data.add(facts.fingerprint)

    def _note_cause(self, site: Site, cause: Cause) -> None:
        site.causes[cause.kind] += 1
        site.latest_cause[cause.kind] = cause.text
        self._compiled = site.source, site.name

    def _keep_longest_wait(self, site: Site, waited: float) -> None:
        if not self._read or waited >= self._read[1]:
            self._read = site, waited, self.ended

    def _take_step(self, site: Site, event: Event, facts: Facts) -> None:
        assert event.program is not None
        function = self.functions.setdefault(site, Function(event.program))
        function.program = event.program
        function.last_run = self.ended
        began = self.ended - facts.seconds
        if self._read:
            # Had the host not waited, what it did next would have overlapped the device's work.
            reader, waited, since = self._read
            reader.seconds += min(waited, max(began - since, 0))
        is_new = self._compiled == (site.source, site.name)
        self._compiled = None
        self._read = None
        if facts.call and site.count <= WATCHED_RUNS:
            _watch_donation(function, facts.call)
        if site.count == 1:
            return
        function.second_run = function.second_run or began
        # The two halves of an eager `grad` are different programs of one name.
        key = 0 if is_new or len(function._steps) > _MOST_KEYS else id(event.program)
        self._ran_twice_since = max(self._ran_twice_since, function._steps.get(key, -1))
        function._steps[key] = self._step = self._step + 1
        if self._step >= (_SAMPLE_GROWTH * self._samples[-1][0] if self._samples else 4):
            self._look_for_leaks()

    def _look_for_leaks(self) -> None:
        """A line leaks if it holds more than ever at three looks in a row, and much more."""

        def held() -> Counter[Source]:
            sizes: Counter[Source] = Counter()
            for array, source in self.alive():
                sizes[source] += size_of(array)
            return sizes

        def leaks(now: Counter[Source]) -> dict[Source, tuple[int, float]]:
            if len(self._samples) < 4:
                return {}
            found = {}
            for source, size in now.items():
                *earlier, first, second = (sample[source] for _, sample in self._samples)
                rate = (size - first) / (self._step - self._samples[-2][0])
                rises = max(earlier) < first < second < size and size - first > first / 2
                if rises and size >= _LEAK_BYTES and rate >= _LEAK_BYTES_A_STEP:
                    found[source] = size, rate
            return found

        now = held()
        if leaks(now):  # unless they are garbage in cycles
            gc.collect()
            now = held()
            self.leaks |= leaks(now)
        self._samples.append((self._step, now))


def _watch_donation(function: Function, call: Call) -> None:
    """A buffer may be held for a moment by a transfer, so only what fails every time counts."""
    failed = unreused(call)
    if function._candidates:
        function.donatable = function._candidates.donatable()
        failed = [waste for waste in failed if waste in function.unreused]
    function.unreused = failed
    function._candidates = Candidates(call)
