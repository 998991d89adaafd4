"""Several processes as one job: joining them, and taking decisions together."""

import ipaddress
import os
import re
import socket

import jax
import jax.numpy as jnp
import numpy as np

from nnjax._backends import VISIBILITY, visible_gpus
from nnjax._checks import check_int
from nnjax.errors import BackendError, InputError
from nnjax.runtime._boundary import batch
from nnjax.runtime.backend import UNUSABLE, Backend
from nnjax.telemetry import Counts

_ADDRESS = re.compile(r"([\w.-]+|\[[0-9a-fA-F:]+\]):(\d{1,5})", re.ASCII)


def join(coordinator: str, *, processes: int, process: int) -> None:
    """Start `jax.distributed`, before anything else uses JAX. Every process must call it.

    Nothing is detected. Processes that see the same GPUs each take an equal share of them, unless
    `JAX_LOCAL_DEVICE_IDS` says which.

    Args:
        coordinator: `HOST:PORT`. Process 0 listens there, and at no other address. With a loopback
            host, the traffic between CPU devices stays on loopback too.
        processes: how many there are.
        process: this one's number, from 0.

    >>> join("127.0.0.1:29500", processes=2, process=0)  # doctest: +SKIP
    """
    check_int("processes", processes)
    check_int("process", process, low=0, high=processes - 1)
    if not (parts := _ADDRESS.fullmatch(coordinator)) or not 0 < int(parts[2]) < 2**16:
        raise InputError(f"The coordinator must be HOST:PORT, got {coordinator!r}.")
    if jax.__version_info__ < (0, 10):
        raise BackendError(f"Several processes need jax 0.10 or newer, not {jax.__version__}.")
    try:
        family, *_, address = socket.getaddrinfo(parts[1].strip("[]"), int(parts[2]))[0]
        if process == 0:  # JAX would crash at a port that is taken
            socket.create_server(address, family=family).close()
    except OSError as error:
        raise BackendError(
            f"Cannot use {coordinator}: {error.strerror}. "
            "Name a free port at an address of the machine that runs process 0."
        ) from None
    from nnjax.telemetry.hooks import bind_gloo, exchange

    if loopback := ipaddress.ip_address(address[0]).is_loopback:
        bind_gloo(str(address[0]))
    jax.distributed.initialize(
        coordinator,
        processes,
        process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        heartbeat_timeout_seconds=20 if loopback else 100,  # JAX's own allows for a network
    )
    view = repr([socket.gethostname(), *map(os.environ.get, VISIBILITY)])
    views = exchange("view of the GPUs", view)
    _share_gpus(views[:process].count(view), views.count(view))


def _share_gpus(rank: int, rivals: int) -> None:
    """Left alone, each of a host's processes would take every GPU, and most of its memory."""
    settings = "jax_cuda_visible_devices", "jax_rocm_visible_devices"
    chosen = any(jax.config.values[name] != "all" for name in settings)
    if rivals == 1 or chosen or not (count := visible_gpus()):
        return
    each = max(count // rivals, 1)
    for name in settings:
        jax.config.update(name, ",".join(str((rank * each + n) % count) for n in range(each)))
    if count < rivals:
        reason = (
            f"{rivals} processes on this host cannot share {count} GPU{'s' if count > 1 else ''}"
        )
        UNUSABLE.update(dict.fromkeys(("cuda", "rocm"), f"{reason}; start fewer"))


def largest(value: int, backend: Backend, counts: Counts | None = None) -> int:
    """The largest of the values that the backend's processes give. It waits for them all."""
    if backend.process_count == 1:
        return int(value)
    with batch(backend, counts=counts) as boundary:
        values = boundary.put(np.full(len(backend.local_devices), value, np.int32), split=True)
        result = boundary.fetch(jax.jit(jnp.max)(values))
    return int(result.value)


def smallest(value: int, backend: Backend) -> int:
    """As `largest`."""
    return -largest(-value, backend)
