"""Scopes: which of them hears of an event, and what `strict` refuses."""

import gc
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import jax

from nnjax.errors import TransferError
from nnjax.telemetry._events import Event, Source, users_line
from nnjax.telemetry._recording import Live, Recording
from nnjax.telemetry._self_test import verified_hooks

_REFUSALS = {
    "upload": ("host-to-device", "Send it with jax.device_put or nnjax.batch, or make it in jit."),
    "readback": ("device-to-host", "Keep it on the device, or ask for it with jax.device_get."),
    "copy": ("device-to-device", "Place it with jax.device_put first."),
}


class _Scope:
    def __init__(self, strict: bool) -> None:
        self.strict, self.thread = strict, threading.current_thread()
        self.recording = Recording(live_buffers())
        self._distinct: dict[Event, Event] = {}  # a loop's repeats share one object
        self._arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._origins: dict[int, Source] = {}

    def add(self, event: Event, made: Sequence[jax.Array]) -> None:
        self.recording.events.append(self._distinct.setdefault(event, event))
        for array in made:
            self._arrays[id(array)], self._origins[id(array)] = array, event.source

    def close(self) -> None:
        self.recording.live_after = live_buffers()
        alive = [key for key, array in self._arrays.items() if not array.is_deleted()]
        self.recording.survivors = dict(Counter(self._origins[key] for key in alive))


class _Scopes:
    """The open scopes. They share one set of hooks, which the last to close removes."""

    def __init__(self) -> None:
        self._open: tuple[_Scope, ...] = ()
        self._lock, self._hooks = threading.Lock(), ExitStack()

    @contextmanager
    def including(self, scope: _Scope) -> Iterator[None]:
        with self._lock:
            if not self._open:
                self._hooks.enter_context(verified_hooks().installed(self))
            self._open += (scope,)
        try:
            yield
        finally:
            with self._lock:
                self._open = tuple(other for other in self._open if other is not scope)
                if not self._open:
                    self._hooks.close()

    def note(self, kind: str, made: Sequence[jax.Array] = (), **fields: Any) -> None:
        event = Event(kind, users_line(), threading.current_thread().name, **fields)
        for scope in self._own() or self._open:
            scope.add(event, made)

    def permit(self, kind: str, detail: str, nbytes: int) -> None:
        if any(scope.strict for scope in self._own()):
            event = Event(kind, users_line(), threading.current_thread().name, detail, nbytes, True)
            for scope in self._own():
                scope.recording.refused.append(event)
            raise TransferError(_refusal(event))

    def _own(self) -> list[_Scope]:
        return [scope for scope in self._open if scope.thread is threading.current_thread()]


_scopes = _Scopes()


@contextmanager
def record(strict: bool = False) -> Iterator[Recording]:
    """Observe any JAX code: its transfers, waits, compilations, executions and buffers.

    A scope hears its own thread, and every thread that has no scope of its own. It slows each
    jit call, so time nothing inside it.

    Args:
        strict: refuse this thread's implicit transfers, on a CPU too. A refusal that the code
            swallows is raised again when the scope ends.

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
    scope = _Scope(strict)
    try:
        with _scopes.including(scope), jax.transfer_guard("disallow") if strict else nullcontext():
            yield scope.recording
    finally:
        scope.close()
    if strict and scope.recording.refused:  # np.array_equal, for one, catches every exception
        swallowed = scope.recording.refused[0]
        raise TransferError(f"{_refusal(swallowed)}\nThe code caught this error and went on.")


def live_buffers() -> Live:
    """The device buffers that the process's arrays hold now, after collecting garbage."""
    hooks = verified_hooks()
    gc.collect()
    sizes = hooks.live_buffers().values()
    return Live(len(sizes), sum(sizes))


def _refusal(event: Event) -> str:
    direction, remedy = _REFUSALS[event.kind]
    if not event.bytes and "callback" in event.detail:
        remedy = "Return the value from the program instead."
    return f"Disallowed {direction} transfer: {event.detail} at {event.source}. {remedy}"
