"""Where telemetry reaches into JAX. Only `planning._absent` has other private names of it.

The hooks are process-wide and last as long as `installed`. A name that JAX has moved raises here,
and one that it has stopped using fails the self-test, so neither can pass for a count of zero.
"""

import itertools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import jax
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax

from nnjax.telemetry.hooks._compilations import Compilations
from nnjax.telemetry.hooks._executions import Executions
from nnjax.telemetry.hooks._fast_path import FastPath
from nnjax.telemetry.hooks._fast_path import hide_warm_calls as hide_warm_calls
from nnjax.telemetry.hooks._patching import Observer, address, shards_of
from nnjax.telemetry.hooks._transfers import Transfers


@contextmanager
def installed(observer: Observer) -> Iterator[None]:
    """Report what JAX does to `observer`, and afterwards put back every name that was replaced."""
    with ExitStack() as undo:
        thread = threading.local()
        for hooks in (Transfers, Compilations, Executions, FastPath):
            hooks(observer, undo, thread).install()
        yield


def live_buffers() -> dict[Any, int]:
    """The size of each device buffer that a live array holds, by its device and address."""
    sizes: dict[Any, int] = {}
    for x in itertools.chain.from_iterable(map(jax.live_arrays, xla_bridge.backends())):
        with suppress(RuntimeError):  # deleted meanwhile, or the result of a program that failed
            sizes |= {address(shard): shard.on_device_size_in_bytes() for shard in shards_of(x)}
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
