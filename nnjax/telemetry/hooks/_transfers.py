"""Seeing uploads, readbacks, copies and waits."""

import ctypes
import math
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax._src import dispatch
from jax._src.lib import _jax, guard_lib, xla_client

from nnjax.telemetry._events import Facts
from nnjax.telemetry.hooks._patching import (
    ArrayImpl,
    Hooks,
    disallowed,
    shards_of,
)
from nnjax.telemetry.sources import package_of, stack

# Where an upload's data is sampled, as shares of its size. Smaller uploads are not told apart.
_SAMPLED, _SAMPLED_FROM = np.random.default_rng(0).random(128), 2**14


class Transfers(Hooks):
    def install(self) -> None:
        self.watch_readbacks()
        self.watch_uploads_and_copies()
        self.watch_waits()

    @contextmanager
    def transfers(self, moved: Sequence[tuple[str, Any, Any]]) -> Iterator[list[Any]]:
        """Around transfers, each a kind, an array and a shape. Add what they make to the list."""
        made: list[Any] = []
        if not moved or self.muted or _in_host_callback():
            yield made
            return
        self.thread.transferred = True
        local = guard_lib.thread_local_state()
        events = []
        for kind, x, shape in moved:
            detail = f"{x.dtype}{list(shape)}"
            nbytes = x.dtype.itemsize * math.prod(shape)
            reads = kind == "readback"
            implicit = not (local.explicit_device_get if reads else local.explicit_device_put)
            if implicit and disallowed(kind):
                self.observer.permit(kind, detail, nbytes)
            fields = {"detail": detail, "bytes": nbytes, "implicit": implicit}
            events.append((kind, x, fields | {"allocations": int(not reads)}))
        with self.muting():
            asked = time.perf_counter()
            if reads:
                x.block_until_ready()
            started = time.perf_counter()
            yield made
        seconds = (time.perf_counter() - started) / len(moved)
        for kind, x, fields in events:
            waited = started - asked if reads else 0
            facts = Facts(seconds, waited, fingerprint=_fingerprint(x))
            self.observer.note(kind, made, facts, **fields)

    def watch_readbacks(self) -> None:
        """On a CPU a read moves no memory, so JAX's guard never hears of it."""
        value = vars(ArrayImpl)["_value"].fget  # under float(), bool(), str(), tolist() and NumPy

        def read(x: Any) -> Any:
            with self.transfers([("readback", x, x.shape)]):
                return value(x)

        self.replace(ArrayImpl, "_value", property(read))
        self.hide_the_buffer_protocol()

        @self.around(ArrayImpl, "__dlpack__")
        def export(original: Any, x: Any, **options: Any) -> Any:
            to_host = (options.get("dl_device") or x.__dlpack_device__())[0] == 1  # kDLCPU
            with self.transfers([("readback", x, x.shape)] if to_host else []):
                return original(x, **options)

    def hide_the_buffer_protocol(self) -> None:
        """NumPy reads a CPU array through it. Refused, as by a GPU array, NumPy asks `_value`."""
        if sys.version_info >= (3, 12):

            def refuse(x: Any, flags: int) -> None:
                raise BufferError("While telemetry records, read an array with jax.device_get.")

            self.replace(ArrayImpl, "__buffer__", refuse)
            return
        # Python 3.11 keeps the protocol in C alone: first in the struct at the type's tp_as_buffer.
        pointer = ctypes.c_void_p
        tp_as_buffer = id(ArrayImpl) + object.__basicsize__ + 18 * ctypes.sizeof(pointer)
        slot = pointer.from_address(pointer.from_address(tp_as_buffer).value or 0)
        get_slot = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, ctypes.c_int)
        if get_slot(("PyType_GetSlot", ctypes.pythonapi))(ArrayImpl, 1) != slot.value:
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
                ("copy", x, x.shape) if isinstance(x, ArrayImpl) else _upload(x, aval.dtype)
                for x, device in zip(shards, devices, strict=True)
                if forced or not (isinstance(x, ArrayImpl) and x.devices() == {device})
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
                    ("upload", x, sharding.shard_shape(x.shape))
                    for x, sharding in zip(xs, shardings, strict=True)
                    for _ in sharding.addressable_devices
                ]
                with self.transfers(moved) as made:
                    made += original(shardings, layouts, semantics, xs, **k)
                return made

        @self.around(dispatch, "_batched_device_put_impl")
        def device_put(original: Any, *xs: Any, **k: Any) -> Any:
            results = original(*xs, **k)
            if not self.muted:
                pairs = zip(xs, results, strict=True)
                self.observer.adopt([y for x, y in pairs if y is not x and shards_of(y)])
            return results

        @self.around(xla_client, "batched_copy_array_to_devices_with_sharding")
        def copy(original: Any, xs: Any, devices: Any, shardings: Any, semantics: Any) -> Any:
            moved = [
                ("copy", x, sharding.shard_shape(x.shape))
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
            started = time.perf_counter()
            result = original(*arguments)
            if not self.muted:
                facts = Facts(waited=time.perf_counter() - started, unasked=_in_a_library())
                self.observer.note("sync", (), facts)
            return result

        self.around(ArrayImpl, "block_until_ready")(wait)
        self.around(xla_client, "batched_block_until_ready")(wait)
        self.around(dispatch.RuntimeTokenSet, "block_until_ready")(wait)


def _upload(x: Any, dtype: Any) -> tuple[str, Any, Any]:
    array = np.asarray(x)
    return "upload", array if array.dtype == dtype else jax.ShapeDtypeStruct((), dtype), array.shape


def _fingerprint(x: Any) -> int | None:
    """A few entries of a host's array stand for it, unless they are all alike."""
    if not isinstance(x, np.ndarray) or x.nbytes < _SAMPLED_FROM:
        return None
    sample = x.flat[(_SAMPLED * x.size).astype(int)]
    return zlib.crc32(sample.tobytes(), x.size) if (sample != sample[0]).any() else None


def _in_a_library() -> bool:
    """Whether JAX was called by an installed package. Equinox's jit waits after every call."""
    packages = (package_of(frame.f_code.co_filename) for frame in stack(sys._getframe()))
    return next((each for each in packages if each not in ("jax", "nnjax")), None) is not None


def _in_host_callback() -> bool:
    return any(f.f_code.co_name == "_wrapped_callback" for f in stack(sys._getframe()))
