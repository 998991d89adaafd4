"""The options that every computing command shares, and JAX set up for them.

The library never configures JAX. The command line does, because it owns its process.
"""

import os
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from nnjax._cache import cache_folder
from nnjax._cores import cores

if TYPE_CHECKING:
    from nnjax.runtime import Backend

BackendOption = Annotated[
    str,
    typer.Option(
        "--backend",
        "--gpu",
        metavar="NAME",
        help="auto, cpu, cuda, rocm, metal or tpu. Only auto falls back to the CPU.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
_SOURCE = "An nnjax or Hugging Face folder, a TGPT or ZNN file, or a hub id."
ModelOption = Annotated[str, typer.Option("--model", metavar="SOURCE", help=_SOURCE)]
SourceArgument = Annotated[str, typer.Argument(metavar="SOURCE", help=_SOURCE)]

_COMPILED_BYTES = 2**30
MAX_DEVICES = 64
_MAX_CHOSEN_HOST_DEVICES = 8


def start_backend(name: str, host_devices: int | None = None) -> "Backend":
    """The backend with all its devices. The CPU gets `host_devices`, by default one a core.

    XLA spreads only large operations over threads, so without the native kernels a small model
    keeps the cores busy only when each runs the whole step on its own share of the batch.
    """
    import jax

    from nnjax.runtime.backend import find_backend

    with suppress(RuntimeError):  # a program that calls `main` may have started JAX already
        count = host_devices or min(cores(), _MAX_CHOSEN_HOST_DEVICES)
        jax.config.update("jax_num_cpu_devices", count)
        if name == "cpu":
            jax.config.update("jax_platforms", "cpu")  # or a GPU plugin would reserve its memory
    return find_backend(name)


def keep_compiled_programs() -> None:
    """Turn on JAX's cache on disk, unless the user has placed it. It drops what is least used."""
    import jax

    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = cache_folder() / "compiled"
        with suppress(OSError):  # without a cache it only starts slower
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # these files are run as code
            if os.access(folder, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", str(folder))
                jax.config.update("jax_compilation_cache_max_size", _COMPILED_BYTES)
