"""What a scope saw."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

from nnjax.telemetry import reporting
from nnjax.telemetry._diagnosis import Diagnosis
from nnjax.telemetry._events import TRANSFERS, Event
from nnjax.telemetry._programs import Program
from nnjax.telemetry._tally import Tally
from nnjax.telemetry.sources import Source

JSON_VERSION = 1
_TOTALS = (
    *("uploads", "upload_bytes", "readbacks", "readback_bytes", "copies", "copy_bytes", "implicit"),
    *("syncs", "compiles", "executions", "allocations", "allocated_bytes"),
)
_STATIC = (
    "kernels",
    "gemms",
    "vendor_gemms",
    "custom_kernels",
    "temporary_bytes",
    "argument_bytes",
    "result_bytes",
    "peak_bytes",
)


class Live(NamedTuple):
    """The distinct device buffers that live arrays hold, and their size on the devices."""

    buffers: int
    bytes: int


@dataclass(frozen=True)
class Runs:
    """A program's executions: how many, the buffers donated to them, and those really reused."""

    executions: int
    donated: int
    reused: int


@dataclass(repr=False, eq=False)
class Recording:
    """The events of a `record` scope, and their totals, which can be read while it is open.

    Attributes:
        events: what happened, in order.
        refused: the transfers that `strict` kept from happening.
        live_before, live_after: the process's buffers when the scope opened and closed.
        survivors: for each line, how many of the arrays that it made outlived the scope.
    """

    live_before: Live
    live_after: Live | None = None
    events: list[Event] = field(default_factory=list)
    refused: list[Event] = field(default_factory=list)
    survivors: dict[Source, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._tally = Tally()

    @property
    def diagnosis(self) -> Diagnosis:
        """The findings that `check` would give."""
        return Diagnosis(self._tally)

    def of(self, *kinds: str) -> list[Event]:
        """The events of these kinds."""
        return [event for event in self.events if event.kind in kinds]

    @property
    def uploads(self) -> int:
        """Transfers from the host, one for each device that receives data."""
        return len(self.of("upload"))

    @property
    def upload_bytes(self) -> int:
        return sum(event.bytes for event in self.of("upload"))

    @property
    def readbacks(self) -> int:
        """Reads of an array by the host, and runs of a program that calls back to it."""
        return len(self.of("readback"))

    @property
    def readback_bytes(self) -> int:
        return sum(event.bytes for event in self.of("readback"))

    @property
    def copies(self) -> int:
        """Transfers from device to device, outside programs."""
        return len(self.of("copy"))

    @property
    def copy_bytes(self) -> int:
        return sum(event.bytes for event in self.of("copy"))

    @property
    def implicit(self) -> int:
        """The transfers, of any kind, that neither `device_put` nor `device_get` asked for."""
        return sum(event.implicit for event in self.of(*TRANSFERS))

    @property
    def syncs(self) -> int:
        """Explicit waits, such as `block_until_ready`. A readback waits too, uncounted here."""
        return len(self.of("sync"))

    @property
    def compiles(self) -> int:
        return len(self.of("compile"))

    @property
    def executions(self) -> int:
        """Runs of compiled programs, including those of single operations outside jit."""
        return len(self.of("execution"))

    @property
    def allocations(self) -> int:
        """Buffers made for uploads, copies and results; not a program's temporaries."""
        return sum(event.allocations for event in self.events)

    @property
    def allocated_bytes(self) -> int:
        return sum(event.bytes for event in self.events if event.allocations)

    @property
    def programs(self) -> dict[Program, Runs]:
        """Each program that ran, in the order of their first runs."""
        runs: dict[Program, Counter[str]] = {}
        for event in self.events:
            if event.program is not None:
                totals = {"executions": 1, "donated": event.donated, "reused": event.reused}
                runs.setdefault(event.program, Counter()).update(totals)
        return {program: Runs(**totals) for program, totals in runs.items()}

    def to_json(self) -> str:
        """Everything, as one JSON object. Events name their program by its place in the list."""
        programs = self.programs
        places = {program: place for place, program in enumerate(programs)}

        def plain(event: Event) -> dict[str, Any]:
            values = {f.name: getattr(event, f.name) for f in fields(event)}
            place = None if event.program is None else places[event.program]
            return values | {"source": asdict(event.source), "program": place}

        live = {"live_before": self.live_before, "live_after": self.live_after}
        return json.dumps(
            {"version": JSON_VERSION}
            | {name: getattr(self, name) for name in _TOTALS}
            | {name: value and value._asdict() for name, value in live.items()}
            | {
                "programs": [
                    {"name": program.name}
                    | asdict(runs)
                    | {"static": {name: getattr(program, name) for name in _STATIC}}
                    for program, runs in programs.items()
                ],
                "survivors": [asdict(at) | {"arrays": n} for at, n in self.survivors.items()],
                "events": list(map(plain, self.events)),
                "refused": list(map(plain, self.refused)),
            }
        )

    def __repr__(self) -> str:
        return reporting.as_text(self)

    def _repr_html_(self) -> str:
        return reporting.as_html(self)
