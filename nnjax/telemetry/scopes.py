"""Scopes: which of them hears of an event, and what `strict` refuses."""

import gc
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import jax

from nnjax.errors import InputError, TransferError
from nnjax.telemetry._diagnosis import Diagnosis
from nnjax.telemetry._events import Event, Facts
from nnjax.telemetry._recording import Live, Recording
from nnjax.telemetry._self_test import cannot_see, load_hooks, verified_hooks
from nnjax.telemetry._tally import Tally
from nnjax.telemetry.sources import users_line

_REFUSALS = {
    "upload": ("host-to-device", "Send it with jax.device_put or nnjax.batch, or make it in jit."),
    "readback": ("device-to-host", "Keep it on the device, or ask for it with jax.device_get."),
    "copy": ("device-to-device", "Place it with jax.device_put first."),
}


class _Scope:
    """It tallies events. With a `recording` it keeps them too."""

    def __init__(
        self, recording: Recording | None, own: Collection[str], strict: bool, nans: bool
    ) -> None:
        if isinstance(own, str) or not all(isinstance(name, str) for name in own):
            raise InputError(f'own must be a list of packages, such as ["mine"]; got {own!r:.60}.')
        self.recording = recording
        self.strict = strict
        self.nans = nans
        self.own = frozenset(name.partition(".")[0].replace("-", "_") for name in own)
        self.thread = threading.current_thread()
        self.tally = recording._tally if recording else Tally()
        self._distinct: dict[Event, Event] = {}  # a loop's repeats share one object

    def add(self, event: Event, made: Sequence[jax.Array], facts: Facts) -> None:
        if self.recording:
            self.recording.events.append(self._distinct.setdefault(event, event))
        self.tally.add(event, made, facts)


class _Scopes:
    """The open scopes. They share one set of hooks, which the last to close removes."""

    def __init__(self) -> None:
        self._open: tuple[_Scope, ...] = ()
        self._lock = threading.Lock()
        self._hooks = ExitStack()

    @property
    def own(self) -> frozenset[str]:
        return frozenset().union(*(scope.own for scope in self._open))

    @property
    def counts_donations(self) -> bool:
        return any(scope.recording for scope in self._open)

    @property
    def seeks_nans(self) -> bool:
        return any(scope.nans and not scope.tally.non_finite for scope in self._open)

    @contextmanager
    def including(self, scope: _Scope) -> Iterator[None]:
        with self._lock:
            if not self._open:
                with cannot_see():
                    self._hooks.enter_context(load_hooks().installed(self))
            self._open += (scope,)
            load_hooks().hide_warm_calls()  # this scope may ask more of a run than the others
        try:
            yield
        finally:
            with self._lock:
                self._open = tuple(other for other in self._open if other is not scope)
                if self._open:
                    load_hooks().hide_warm_calls()
                else:
                    self._hooks.close()

    def note(self, kind: str, made: Sequence[jax.Array], facts: Facts, **fields: Any) -> None:
        event = Event(kind, users_line(self.own), threading.current_thread().name, **fields)
        for scope in self._hearing():
            scope.add(event, made, facts)

    def adopt(self, made: Sequence[jax.Array]) -> None:
        for scope in self._hearing():
            scope.tally.adopt(made, users_line(self.own))

    def permit(self, kind: str, detail: str, nbytes: int) -> None:
        if any(scope.strict for scope in self._own()):
            thread = threading.current_thread().name
            event = Event(kind, users_line(self.own), thread, detail, nbytes, True)
            for recording in filter(None, (scope.recording for scope in self._own())):
                recording.refused.append(event)
            raise TransferError(_refusal(event))

    def _hearing(self) -> list[_Scope]:
        """A check hears every thread, even one that records for itself."""
        own = self._own()
        return [scope for scope in self._open if not own or scope in own or not scope.recording]

    def _own(self) -> list[_Scope]:
        thread = threading.current_thread()
        return [scope for scope in self._open if scope.recording and scope.thread is thread]


_scopes = _Scopes()


@contextmanager
def record(strict: bool = False, *, own: Collection[str] = ()) -> Iterator[Recording]:
    """Observe any JAX code: its transfers, waits, compilations, executions and buffers.

    A scope hears its own thread, and every thread that has no scope of its own. It slows each
    jit call, so time nothing inside it.

    Args:
        strict: refuse this thread's implicit transfers, on a CPU too. A refusal that the code
            swallows is raised again when the scope ends.
        own: installed packages whose lines count as yours.

    Yields:
        A `Recording`, which fills as the block runs.

    Raises:
        TransferError: for a refused transfer.
        TelemetryError: if this jax cannot be observed.

    >>> x = jax.numpy.ones(())
    >>> with record() as seen:
    ...     if x:
    ...         pass
    >>> seen.readbacks, seen.implicit
    (1, 1)
    """
    recording = Recording(live_buffers())
    scope = _Scope(recording, own, strict, nans=False)
    try:
        with _scopes.including(scope), jax.transfer_guard("disallow") if strict else nullcontext():
            yield recording
    finally:
        recording.live_after = live_buffers()
        recording.survivors = dict(Counter(source for _, source in scope.tally.alive()))
    if strict and recording.refused:  # np.array_equal, for one, catches every exception
        swallowed = recording.refused[0]
        raise TransferError(f"{_refusal(swallowed)}\nThe code caught this error and went on.")


@contextmanager
def check(*, nans: bool = False, own: Collection[str] = ()) -> Iterator[Diagnosis]:
    """Diagnose any JAX code, in all threads. It keeps no events, so it may run for long.

    Args:
        nans: also find the first NaN or infinity that reaches a result. This reads every result.
        own: installed packages whose lines count as yours.

    Yields:
        A `Diagnosis`, whose `findings` are there when the block ends.

    Raises:
        TelemetryError: if this jax cannot be observed.

    >>> step, x = jax.jit(lambda x: x + 1), jax.numpy.zeros((), "float32")
    >>> with check() as diagnosis:
    ...     for _ in range(10):
    ...         x = step(x)
    ...         value = float(x)
    >>> [(finding.kind, finding.count) for finding in diagnosis.findings]
    [('readback', 10)]
    """
    verified_hooks()
    with check_unverified(nans=nans, own=own) as diagnosis:
        yield diagnosis


@contextmanager
def check_unverified(*, nans: bool, own: Collection[str]) -> Iterator[Diagnosis]:
    """`check`, but it starts no backend. Run `self_test` afterwards, before believing it."""
    scope = _Scope(None, own, strict=False, nans=nans)
    with _scopes.including(scope):
        yield Diagnosis(scope.tally)


def live_buffers() -> Live:
    """The device buffers that the process's arrays hold now, after collecting garbage.

    Returns:
        Their number and their bytes.

    >>> before, x = live_buffers(), jax.numpy.ones(1000, "float32")
    >>> live_buffers().bytes - before.bytes
    4000
    """
    hooks = verified_hooks()
    gc.collect()
    sizes = hooks.live_buffers().values()
    return Live(len(sizes), sum(sizes))


def _refusal(event: Event) -> str:
    direction, remedy = _REFUSALS[event.kind]
    if not event.bytes and "callback" in event.detail:
        remedy = "Return the value from the program instead."
    if "closed over" in event.detail:
        remedy = "Pass it as an argument."
    return f"Disallowed {direction} transfer: {event.detail} at {event.source}. {remedy}"
