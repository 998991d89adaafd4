"""GPUs that are not there. All of planning's private names of JAX are here, and are self-tested."""

import importlib
import importlib.util
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from nnjax._checks import check_int
from nnjax._extras import install
from nnjax.errors import BackendError
from nnjax.planning._report import Report
from nnjax.planning.cards import Card, card_named, card_of
from nnjax.runtime import Backend
from nnjax.runtime.compiling import NO_DEVICE

_PLUGINS = "jax_plugins.xla_cuda13", "jax_plugins.xla_cuda12"
MOST_GPUS = 1024


def absent_gpus(name: str, devices: int = 1) -> Backend:
    """GPUs that can be compiled for, and that run nothing. It needs Linux and the `plan` extra.

    Args:
        name: one of `CARDS`, such as `h100`.
        devices: how many, up to 1,024.

    Returns:
        A `Backend`, whose `replicated`, `split` and `sharded` place arguments for `compile_for`.

    >>> len(absent_gpus("h100", 8).devices)  # doctest: +SKIP
    8
    """
    card = card_named(name)
    check_int("devices", devices, high=MOST_GPUS)
    _self_test(card)
    return _backend(card, devices)


@contextmanager
def compiling_for(backend: Backend) -> Iterator[None]:
    """Trace, lower and compile in here. With absent GPUs, no other thread may compile meanwhile."""
    with ExitStack() as stack:
        stack.enter_context(backend.as_target())
        if backend.absent_bytes and (card := card_of(backend.devices[0].device_kind)):
            stack.callback(NO_DEVICE.reset, NO_DEVICE.set(True))
            # Mosaic asks the default device, or assumes an H100.
            if jax.__version_info__ >= (0, 11):
                from jax.experimental.mosaic.gpu import core, utils

                stack.enter_context(
                    mock.patch.object(utils, "_infer_arch", return_value=card.capability)
                )
                shared = 1024 * card.shared_kib
                stack.enter_context(mock.patch.object(core, "_SMEM_SIZE_BOUND", shared))
        yield


@cache
def _self_test(card: Card) -> None:
    """Compile one product, and require that JAX took this card and that the report sees it all."""
    _load_plugin()
    try:
        backend = _backend(card, 1)
        square = jax.ShapeDtypeStruct((64, 64), jnp.float32, sharding=backend.replicated)
        with compiling_for(backend):
            report = Report(jax.jit(jnp.matmul).lower(square, square).compile(), backend)
            seen = {"capability": tuple(map(int, backend.devices[0].compute_capability.split(".")))}
            if jax.__version_info__ >= (0, 11):
                from jax.experimental.mosaic.gpu import utils

                seen["Mosaic's capability"] = (utils.get_arch().major, utils.get_arch().minor)
        if wrong := [name for name, capability in seen.items() if capability != card.capability]:
            raise LookupError(f"the {wrong[0]} is {seen[wrong[0]]}")
        matrix = 4 * square.size
        counted = report.gemms == 1 and report.argument_bytes == 2 * matrix
        if not counted or report.moved_bytes < 3 * matrix:
            raise LookupError("a product went unseen")
    except Exception as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise BackendError(
            f"jax {jax.__version__} cannot compile for an absent {card.kind}: {cause}. "
            f"Use jax 0.10 to 0.12 with its own version of the plugin. {install('plan')}"
        ) from error


@cache
def _load_plugin() -> None:
    """Unless told not to look, it wants a driver and libraries before it offers its compiler."""
    installed = importlib.util.find_spec("jax_plugins") is not None
    plugins = [name for name in _PLUGINS if installed and importlib.util.find_spec(name)]
    if not plugins or jax.__version_info__ < (0, 10):
        raise BackendError(
            "Compiling for an absent GPU needs Linux, jax 0.10 or newer, and JAX's CUDA plugin. "
            + install("plan")
        )
    from jax._src import xla_bridge

    with mock.patch.object(logging.getLogger(xla_bridge.__name__), "disabled", True):
        jax.devices()  # first, or JAX would go on to start the GPU that is not there
    if "cuda" not in xla_bridge._topology_factories:
        with mock.patch.dict(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"):
            importlib.import_module(plugins[0]).initialize()


@cache
def _backend(card: Card, count: int) -> Backend:
    major, minor = card.capability
    kib = 1024
    features = " feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    chip: dict[str, Any] = {
        "name": f'"{card.kind}"',
        "cuda_compute_capability": f"{{ major: {major} minor: {minor}{features} }}",
        "core_count": card.multiprocessors,
        "shared_memory_per_block_optin": kib * card.shared_kib,
        "shared_memory_per_core": kib * (card.shared_kib + (major >= 8)),
        "device_memory_size": card.memory_gib * 2**30,
        "memory_bandwidth": int(card.bandwidth),
        # These hold for every card.
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "registers_per_block_limit": 64 * kib,
        "registers_per_core_limit": 64 * kib,
        "shared_memory_per_block": 48 * kib,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "driver_version": '"13.0.0"',
        "runtime_version": '"13.0.0"',
        # These are an H100's. They only weigh on XLA's choice of what to fuse.
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        "threads_per_core_limit": 2048,
        "l2_cache_size": 50 * 2**20,
    }
    fields = " ".join(f"{name}: {value}" for name, value in chip.items())
    config = (
        f'gpu_device_info {{ {fields} }} platform_name: "CUDA" '
        f"device_description_str: {chip['name']} dnn_version_info {{ major: 9 minor: 10 }}"
    )
    found = topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{count}"
    )
    return Backend("cuda", tuple(found.devices), absent_bytes=chip["device_memory_size"])
