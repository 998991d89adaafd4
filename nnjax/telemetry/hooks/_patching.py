"""What all the hooks share."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import jax
from jax._src import array
from jax._src.lib import guard_lib

from nnjax.telemetry._events import Facts
from nnjax.telemetry.hooks._lowering import Lowering

ArrayImpl: Any = array.ArrayImpl
_wait_uncounted = ArrayImpl.block_until_ready  # as it is before any hook
_GUARDS = {"upload": "host_to_device", "readback": "device_to_host", "copy": "device_to_device"}


class Observer(Protocol):
    """Told of each event in the thread where it happens. `fields` are those of `Event`."""

    @property
    def own(self) -> frozenset[str]:
        """The installed packages that are the user's."""

    @property
    def counts_donations(self) -> bool:
        """Whether to see in every run which buffers were reused, though that waits for it."""

    @property
    def seeks_nans(self) -> bool:
        """Whether to read every result."""

    def permit(self, kind: str, detail: str, nbytes: int) -> None:
        """An implicit transfer that JAX's guard is set to disallow is about to be made."""

    def note(self, kind: str, made: Sequence[jax.Array], facts: Facts, **fields: Any) -> None:
        """An event, with the arrays that it made."""

    def adopt(self, made: Sequence[jax.Array]) -> None:
        """Arrays that wrap those of the last event anew."""


class Hooks:
    """Replacements for some of JAX's names, until `undo` closes. All share `thread`."""

    def __init__(self, observer: Observer, undo: ExitStack, thread: threading.local) -> None:
        self.observer = observer
        self.undo = undo
        self.thread = thread

    def install(self) -> None:
        raise NotImplementedError

    def replace(self, owner: Any, name: str, new: Any) -> None:
        self.undo.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, new)

    def around(self, owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
        """A decorator that puts `hook(original, ...)` in the place of a function or method."""
        original = vars(owner)[name]
        return lambda hook: self.replace(owner, name, lambda *a, **k: hook(original, *a, **k))

    @property
    def muted(self) -> bool:
        """Inside a transfer that is counted already, or inside telemetry's own work."""
        return getattr(self.thread, "muted", False)

    @contextmanager
    def muting(self) -> Iterator[None]:
        before = self.muted
        self.thread.muted = True
        try:
            yield
        finally:
            self.thread.muted = before

    def lowering_of(self, name: str) -> Lowering | None:
        """What this thread last lowered, if it is the program of this name."""
        last = getattr(self.thread, "lowering", None)
        return last if last is not None and name == f"jit({last.name})" else None


def physical(x: Any) -> Any:
    """For a typed key, the array of its bits."""
    return getattr(x, "_base_array", x)


def shards_of(x: Any) -> list[Any]:
    x = physical(x)
    return x._arrays if isinstance(x, ArrayImpl) and not x.is_deleted() else []


def address(shard: Any) -> tuple[Any, int]:
    """JAX holds the GIL while it waits for a pointer, and a host callback may still need that."""
    _wait_uncounted(shard)
    return shard.device, shard.unsafe_buffer_pointer()


def disallowed(kind: str) -> bool:
    """Whether the guard's setting in this thread forbids an implicit transfer of this kind."""
    level = getattr(guard_lib.thread_local_state(), _GUARDS[kind])
    level = getattr(guard_lib.global_state(), _GUARDS[kind]) if level is None else level
    return level is not None and level.name.startswith("DISALLOW")
