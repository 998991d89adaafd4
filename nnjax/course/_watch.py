"""What crossed the boundary during a part of a lesson."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Any

from nnjax.course._context import context
from nnjax.course._evidence import claim
from nnjax.errors import TelemetryError

if TYPE_CHECKING:
    from nnjax.telemetry import Event

_VIEW = "The live view"


@dataclass
class _Scope:
    what: str
    events: list["Event"]
    view: list["Event"] = field(default_factory=list)  # drawing snapshots is not the lesson's work


_open: ContextVar[_Scope | None] = ContextVar("open", default=None)


@contextmanager
def watch(what: str) -> Iterator[None]:
    """Record a block, print what crossed and which lines read, and claim that none was implicit.

    On a jax that telemetry cannot observe, it says so and claims nothing.

    Args:
        what: a name for the block, such as "Training".

    >>> with watch("Nothing"):  # doctest: +ELLIPSIS
    ...     pass
    Nothing: ...
    """
    from nnjax import telemetry  # the index of lessons needs no JAX
    from nnjax.telemetry.reporting import by_line

    try:
        telemetry.self_test()
        unseen = ""
    except TelemetryError as error:
        unseen = str(error)
    if unseen:
        yield
        print(f"{what}: transfers were not measured. {unseen}")
        return
    with telemetry.record() as seen:
        scope = _Scope(what, seen.events)
        token = _open.set(scope)
        try:
            yield
        finally:
            _open.reset(token)
    if emit := context().emit:
        emit("telemetry", **_account(what, seen.events))
        if scope.view:
            emit("telemetry", **_account(_VIEW, scope.view))
    else:
        _print(_account(what, seen.events))
    if seen.implicit:
        print(by_line(event for event in seen.events if event.implicit))
    claim(not seen.implicit, "No transfer was implicit.")


@contextmanager
def viewing() -> Iterator[None]:
    """What happens in here is charged to the live view, and not to the open `watch`."""
    scope = _open.get() or _Scope("", [])
    mark = len(scope.events)
    yield
    scope.view += scope.events[mark:]
    del scope.events[mark:]


def so_far() -> dict[str, Any] | None:
    """The account of the open `watch`."""
    scope = _open.get()
    return _account(scope.what, scope.events) if scope else None


def _account(what: str, events: list["Event"]) -> dict[str, Any]:
    from nnjax.telemetry.reporting import totals

    reads = [event for event in events if event.kind == "readback"]
    lines = [
        {"file": Path(source.file).name, "line": source.line, "code": source.code, "count": count}
        | {"bytes": sum(event.bytes for event in reads if event.source == source)}
        for source, count in Counter(event.source for event in reads).items()
    ]
    return {"scope": what, "totals": totals(events), "readbacks": lines}


def _print(account: dict[str, Any]) -> None:
    from nnjax.telemetry.counts import format_bytes

    sums = account["totals"]
    print(
        f"{account['scope']}: uploads {sums['uploads']:,} ({format_bytes(sums['upload_bytes'])}), "
        f"readbacks {sums['readbacks']:,} ({format_bytes(sums['readback_bytes'])}), "
        f"compilations {sums['compiles']:,}"
    )
    for read in account["readbacks"]:
        code = shorten(read["code"] or f"{read['file']}:{read['line']}", 70, placeholder=" ...")
        print(f"  {read['count']:,} ({format_bytes(read['bytes'])}) read by: {code}")
