"""The options that every computing command shares, and JAX set up for them.

The library never configures JAX. The command line does, because it owns its process.
"""

import os
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from nnjax.runtime import Backend

BackendOption = Annotated[
    str,
    typer.Option(
        "--backend",
        "--gpu",
        metavar="NAME",
        help="auto, cpu, cuda, rocm or metal. Only auto falls back to the CPU.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]

MAX_DEVICES = 64
_MAX_CHOSEN_HOST_DEVICES = 8


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start_backend(name: str, host_devices: int | None = None) -> "Backend":
    """The backend with all its devices. The CPU gets `host_devices`, by default one a core.

    XLA spreads only large operations over threads, so a small model keeps the cores busy only
    when each runs the whole step on its own share of the batch.
    """
    import jax

    from nnjax.runtime._backend import find_backend

    with suppress(RuntimeError):  # a program that calls `main` may have started JAX already
        count = host_devices or min(cores(), _MAX_CHOSEN_HOST_DEVICES)
        jax.config.update("jax_num_cpu_devices", count)
        if name == "cpu":
            jax.config.update("jax_platforms", "cpu")  # or a GPU plugin would reserve its memory
    return find_backend(name)
