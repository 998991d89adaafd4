"""What telemetry observes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nnjax.telemetry._programs import Program
from nnjax.telemetry._recompiles import Cause
from nnjax.telemetry.non_finite import Origin
from nnjax.telemetry.sources import Source

TRANSFERS = ("upload", "readback", "copy")
WATCHED_RUNS = 6  # of each program, in which its arguments are looked at


@dataclass(frozen=True)
class Event:
    """One thing that JAX did.

    Attributes:
        kind: `upload`, `readback`, `copy`, `sync`, `compile` or `execution`.
        detail: a transfer's dtype and shape, a program's name, or the cause of a compilation.
        bytes: what a transfer moved, or what an execution allocated for its results.
        implicit: a transfer that neither `device_put` nor `device_get` asked for.
        allocations: the device buffers that it made.
        donated: the buffers that an execution was offered for its results.
        reused: those of them in which a result did land.
    """

    kind: str
    source: Source
    thread: str
    detail: str = ""
    bytes: int = 0
    implicit: bool = False
    allocations: int = 0
    donated: int = 0
    reused: int = 0
    program: Program | None = None


class Passed(NamedTuple):
    """An array that a program was called with."""

    name: str
    array: Any
    donated: bool
    reused: bool


class Call(NamedTuple):
    arguments: Sequence[Passed]
    results: Sequence[Any]


class Facts(NamedTuple):
    """What else was observed of an event. It is tallied at once, and never kept."""

    seconds: float = 0  # that the host spent on it
    waited: float = 0  # for the device, before a read
    unasked: bool = False  # the wait is a library's own
    fingerprint: int | None = None  # of an upload's data
    constant: bool = False  # the upload is of an array that is compiled into a program
    eager: bool = False  # the program is one operation of a library's, run outside jit
    cause: Cause | None = None
    call: Call | None = None
    non_finite: Origin | None = None
