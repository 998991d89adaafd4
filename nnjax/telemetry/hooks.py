"""Where telemetry reaches into JAX. Only `planning._absent` has other private names of it.

The hooks are process-wide and last as long as `installed`. A name that JAX has moved raises here,
and one that it has stopped using fails the self-test, so neither can pass for a count of zero.
"""

import ctypes
import itertools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, Protocol

import jax
from jax._src import array, dispatch, distributed, pjit, xla_bridge
from jax._src.interpreters import pxla
from jax._src.lib import _jax, guard_lib, xla_client

from nnjax.telemetry._events import stack
from nnjax.telemetry._programs import Program
from nnjax.telemetry._recompiles import Argument, Signature, explain

_Array: Any = array.ArrayImpl
_GUARDS = {"upload": "host_to_device", "readback": "device_to_host", "copy": "device_to_device"}
_COMPILED = "/jax/core/compile/backend_compile_duration"

# A warm jit call never leaves C++, where nothing can be hooked. This setting is part of that fast
# path's cache key but not of tracing's: a new value hides the warm entries, without tracing or
# compiling anything again, and the old value brings them back.
_dispatch_key = _jax.config.Config("nnjax_dispatch_key", 0, include_in_jit_key=True)
_unused_keys = itertools.count(1)


class Observer(Protocol):
    """Told of each event in the thread where it happens. `fields` are those of `Event`."""

    def permit(self, kind: str, detail: str, nbytes: int) -> None:
        """An implicit transfer that JAX's guard is set to disallow is about to be made."""

    def note(self, kind: str, made: Sequence[jax.Array] = (), **fields: Any) -> None:
        """An event, with the arrays that it made."""


@contextmanager
def installed(observer: Observer) -> Iterator[None]:
    """Report what JAX does to `observer`, and afterwards put back every name that was replaced."""
    with ExitStack() as undo:
        hooks = _Hooks(observer, undo)
        hooks.watch_readbacks()
        hooks.watch_uploads_and_copies()
        hooks.watch_waits()
        hooks.watch_compilations()
        hooks.watch_executions()
        hooks.leave_the_fast_path()
        yield


def live_buffers() -> dict[Any, int]:
    """The size of each device buffer that a live array holds, by its device and address."""
    sizes: dict[Any, int] = {}
    for x in itertools.chain.from_iterable(map(jax.live_arrays, xla_bridge.backends())):
        with suppress(RuntimeError):  # deleted meanwhile, or the result of a program that failed
            sizes |= {_address(shard): shard.on_device_size_in_bytes() for shard in _shards(x)}
    return sizes


def bind_gloo(host: str) -> None:
    """For `runtime.join`. Gloo listens at the machine's own name, with no public setting."""
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname=host)


def exchange(name: str, text: str) -> list[str]:
    """For `runtime.join`: every process's text, before any backend has started to carry it."""
    job: Any = distributed.global_state
    job.client.key_value_set(f"nnjax/{name}/{job.process_id}", text)
    keys = (f"nnjax/{name}/{process}" for process in range(job.num_processes))
    return [job.client.blocking_key_value_get(key, 300_000) for key in keys]  # milliseconds


def _physical(x: Any) -> Any:
    """For a typed key, the array of its bits."""
    return getattr(x, "_base_array", x)


def _shards(x: Any) -> list[Any]:
    x = _physical(x)
    return x._arrays if isinstance(x, _Array) and not x.is_deleted() else []


def _address(shard: Any) -> tuple[Any, int]:
    return shard.device, shard.unsafe_buffer_pointer()


class _Hooks:
    def __init__(self, observer: Observer, undo: ExitStack) -> None:
        self.observer, self.undo, self.thread = observer, undo, threading.local()

    def replace(self, owner: Any, name: str, new: Any) -> None:
        self.undo.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, new)

    def around(self, owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
        """A decorator that puts `hook(original, ...)` in the place of a function or method."""
        original = vars(owner)[name]
        return lambda hook: self.replace(owner, name, lambda *a, **k: hook(original, *a, **k))

    @contextmanager
    def transfers(self, moved: Sequence[tuple[str, Any, Sequence[int]]]) -> Iterator[list[Any]]:
        """Around transfers, each a kind, dtype and shape. Add the arrays they make to the list."""
        made: list[Any] = []
        if getattr(self.thread, "transferring", False) or _in_host_callback():
            yield made  # part of a transfer that is counted already
            return
        local, events = guard_lib.thread_local_state(), []
        for kind, dtype, shape in moved:
            detail, nbytes = f"{dtype}{list(shape)}", dtype.itemsize * math.prod(shape)
            reads = kind == "readback"
            implicit = not (local.explicit_device_get if reads else local.explicit_device_put)
            if implicit and _disallowed(kind):
                self.observer.permit(kind, detail, nbytes)
            fields = {"detail": detail, "bytes": nbytes, "implicit": implicit}
            events.append((kind, fields | {"allocations": int(not reads)}))
        self.thread.transferring = True
        try:
            yield made
        finally:
            self.thread.transferring = False
        for kind, fields in events:
            self.observer.note(kind, made, **fields)

    def watch_readbacks(self) -> None:
        """On a CPU a read moves no memory, so JAX's guard never hears of it."""
        value = vars(_Array)["_value"].fget  # under float(), bool(), str(), tolist() and NumPy

        def read(x: Any) -> Any:
            with self.transfers([("readback", x.dtype, x.shape)]):
                return value(x)

        self.replace(_Array, "_value", property(read))
        self.hide_the_buffer_protocol()

        @self.around(_Array, "__dlpack__")
        def export(original: Any, x: Any, **options: Any) -> Any:
            to_host = (options.get("dl_device") or x.__dlpack_device__())[0] == 1  # kDLCPU
            with self.transfers([("readback", x.dtype, x.shape)] * to_host):
                return original(x, **options)

    def hide_the_buffer_protocol(self) -> None:
        """NumPy reads a CPU array through it. Refused, as by a GPU array, NumPy asks `_value`."""
        if sys.version_info >= (3, 12):

            def refuse(x: Any, flags: int) -> None:
                raise BufferError("While telemetry records, read an array with jax.device_get.")

            self.replace(_Array, "__buffer__", refuse)
            return
        # Python 3.11 keeps the protocol in C alone: first in the struct at the type's tp_as_buffer.
        pointer = ctypes.c_void_p
        tp_as_buffer = id(_Array) + object.__basicsize__ + 18 * ctypes.sizeof(pointer)
        slot = pointer.from_address(pointer.from_address(tp_as_buffer).value or 0)
        get_slot = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, ctypes.c_int)
        if get_slot(("PyType_GetSlot", ctypes.pythonapi))(_Array, 1) != slot.value:
            raise LookupError("the buffer slot of jax.Array")
        self.undo.callback(setattr, slot, "value", slot.value)
        slot.value = None

    def watch_uploads_and_copies(self) -> None:
        """One transfer for each device that receives data, as in the guard's own log."""

        @self.around(xla_client, "batched_device_put")
        def put(
            original: Any, aval: Any, sharding: Any, shards: Any, devices: Any, *a: Any, **k: Any
        ) -> Any:
            forced = a[1] if len(a) > 1 else k.get("force_copy")
            moved = [
                ("copy" if isinstance(x, _Array) else "upload", aval.dtype, jax.numpy.shape(x))
                for x, device in zip(shards, devices, strict=True)
                if forced or not (isinstance(x, _Array) and x.devices() == {device})
            ]
            with self.transfers(moved) as made:
                made.append(original(aval, sharding, shards, devices, *a, **k))
            return made[0]

        if hasattr(_jax, "shard_args"):  # from jax 0.11, NumPy arrays are put from C++

            @self.around(_jax, "shard_args")
            def put_many(
                original: Any, shardings: Any, layouts: Any, semantics: Any, xs: Any, **k: Any
            ) -> Any:
                moved = [
                    ("upload", x.dtype, sharding.shard_shape(x.shape))
                    for x, sharding in zip(xs, shardings, strict=True)
                    for _ in sharding.addressable_devices
                ]
                with self.transfers(moved) as made:
                    made += original(shardings, layouts, semantics, xs, **k)
                return made

        @self.around(xla_client, "batched_copy_array_to_devices_with_sharding")
        def copy(original: Any, xs: Any, devices: Any, shardings: Any, semantics: Any) -> Any:
            moved = [
                ("copy", x.dtype, sharding.shard_shape(x.shape))
                for x, targets, sharding, how in zip(xs, devices, shardings, semantics, strict=True)
                for old, new in zip(x.sharding._addressable_device_assignment, targets, strict=True)
                if old != new
                or x.sharding.memory_kind != sharding.memory_kind
                or how == xla_client.ArrayCopySemantics.ALWAYS_COPY
            ]
            if not moved:  # every jit call passes its arguments through here
                return original(xs, devices, shardings, semantics)
            with self.transfers(moved) as made:
                copies = original(xs, devices, shardings, semantics)
                made += [new for old, new in zip(xs, copies, strict=True) if new is not old]
            return copies

    def watch_waits(self) -> None:
        def wait(original: Any, *arguments: Any) -> Any:
            self.observer.note("sync")
            return original(*arguments)

        self.around(_Array, "block_until_ready")(wait)
        self.around(xla_client, "batched_block_until_ready")(wait)
        self.around(dispatch.RuntimeTokenSet, "block_until_ready")(wait)

    def lowering_of(self, name: str) -> "_Lowering | None":
        """What this thread last lowered, if it is the program of this name."""
        last = getattr(self.thread, "lowering", None)
        return last if last is not None and name == f"jit({last.name})" else None

    def watch_compilations(self) -> None:
        lower, compiled_here = pjit._pjit_lower, list[Signature]()

        @self.around(pjit, "_pjit_lower")
        def lowers(original: Any, jaxpr: Any, *options: Any, **k: Any) -> Any:
            lowered = original(jaxpr, *options, **k)
            self.thread.lowering = _Lowering(jaxpr, options, k)
            return lowered

        def cause(new: _Lowering) -> str:
            # JAX's cache knows the calls from before the hooks; the list, functions since dropped.
            cached = (_Lowering(key(), options, k) for key, _, options, k in lower.cache_keys())
            namesakes = (old for old in cached if old.jaxpr is not None and old.name == new.name)
            earlier = [old.signature for old in namesakes if old != new] + compiled_here
            compiled_here.append(new.signature)
            return explain(new.signature, earlier)

        def compiles(event: str, duration_secs: float, **labels: Any) -> None:
            if event == _COMPILED:
                lowering = self.lowering_of(name := labels["fun_name"])
                why = "lowered earlier" if lowering is None else cause(lowering)
                self.observer.note("compile", detail=f"{name}: {why}")

        jax.monitoring.register_event_duration_secs_listener(compiles)
        self.undo.callback(jax.monitoring.unregister_event_duration_listener, compiles)

    def watch_executions(self) -> None:
        programs: weakref.WeakKeyDictionary[Any, Program] = weakref.WeakKeyDictionary()

        @self.around(pxla.ExecuteReplicated, "__call__")
        def execute(original: Any, call: Any, *arguments: Any) -> Any:
            program = programs.setdefault(call, Program(call.name, call.xla_executable))
            callback = f"a host callback in {call.name}"
            if call.has_host_callbacks and _disallowed("readback"):
                self.observer.permit("readback", callback, 0)

            lowering, self.thread.lowering = self.lowering_of(call.name), None
            kept = [arguments[i] for i in sorted(call.kept_var_idx)]
            if lowering is not None:  # the flags leave out constants, which come first
                flagged = kept if lowering.pruned else arguments
                offered = list(itertools.compress(reversed(flagged), reversed(lowering.donated)))
            else:  # compiled ahead of time
                offered = [x for i, x in enumerate(kept) if i in program._aliased_arguments]
            donated = {_address(shard) for x in offered for shard in _shards(x)}

            results = original(call, *arguments)
            made = [_physical(x) for x in results if _shards(x)]
            shards = [shard for x in made for shard in _shards(x)]
            # Asking for an address can wait for the program, so it is done only after a donation.
            new = [s for s in shards if not donated or _address(s) not in donated]
            self.observer.note(
                "execution",
                made,
                detail=call.name,
                program=program,
                bytes=sum(shard.nbytes for shard in new),
                allocations=len(new),
                donated=len(donated),
                reused=len(shards) - len(new),
            )
            if call.has_host_callbacks:
                self.observer.note("readback", detail=callback, implicit=True)
            return results

    def leave_the_fast_path(self) -> None:
        # A call that another thread began under the old key must still store its fast path.
        begun = set(map(_dispatching, sys._current_frames().values())) - {None}

        @self.around(pxla, "MeshExecutableFastpathData")
        def fast_path(original: Any, *a: Any, **k: Any) -> Any:
            return original(*a, **k) if _dispatching(sys._getframe()) in begun else None

        # And one that outlasts the hooks stores it under a key that is never used again.
        _dispatch_key.set_global(next(_unused_keys))
        self.undo.callback(_dispatch_key.set_global, 0)


def _dispatching(frame: FrameType) -> FrameType | None:
    """The innermost jit call that has left the fast path."""
    return next((f for f in stack(frame) if f.f_code.co_name.endswith("cache_miss")), None)


def _in_host_callback() -> bool:
    return any(f.f_code.co_name == "_wrapped_callback" for f in stack(sys._getframe()))


def _disallowed(kind: str) -> bool:
    """Whether the guard's setting in this thread forbids an implicit transfer of this kind."""
    level = getattr(guard_lib.thread_local_state(), _GUARDS[kind])
    level = getattr(guard_lib.global_state(), _GUARDS[kind]) if level is None else level
    return level is not None and level.name.startswith("DISALLOW")


class _Lowering(NamedTuple):
    """The arguments of `_pjit_lower`, through which every jit call outside the fast path goes."""

    jaxpr: Any
    options: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def pruned(self) -> bool:
        """From jax 0.12.2, `jaxpr` and `options` leave out the arguments that nothing uses."""
        return "kept_var_idx" in self.keywords

    @property
    def donated(self) -> tuple[bool, ...]:
        return self.options[4]

    @property
    def name(self) -> str:
        return self.options[6]

    @property
    def signature(self) -> Signature:
        if self.pruned:
            avals, info = self.keywords["all_args_info"]
            kept = sorted(self.keywords["kept_var_idx"])
        else:
            avals, info = self.jaxpr.in_avals, self.jaxpr.jaxpr.debug_info
            kept = list(range(len(avals)))
        placements = dict(zip(kept, map(_placement, self.options[0]), strict=False))  # refs follow
        labels = info.safe_arg_names(len(avals))
        arguments = {}
        for index, aval in enumerate(avals):
            shape, dtype = getattr(aval, "shape", ()), getattr(aval, "dtype", aval)  # or a token
            if getattr(aval, "weak_type", False):
                dtype = f"weak {dtype} (a Python number)"
            argument = Argument(str(list(shape)), str(dtype), placements.get(index, "unused"))
            arguments[labels[index] or f"argument {index}"] = argument
        return Signature((self.name, info.func_src_info), arguments)


def _placement(sharding: Any) -> str:
    if not isinstance(sharding, jax.sharding.Sharding):
        return "uncommitted"
    assigned: Sequence[Any] = sharding._device_assignment
    devices = ", ".join(f"{device.platform}:{device.id}" for device in assigned)
    return f"{sharding.spec} over {devices}" if hasattr(sharding, "spec") else devices
