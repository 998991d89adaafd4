"""Loading a build of the kernels, and registering it with XLA."""

import ctypes
import logging
import os
import threading
from functools import cache
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.errors import BackendError
from nnjax.native._build import build, find_compiler, supported_instruction_sets
from nnjax.runtime import select_backend

# These repeat the C++ source, whose edge refuses what lies outside them.
ACTIVATIONS = ("identity", "relu", "relu_squared", "silu", "sigmoid", "tanh", "gelu", "gelu_tanh")
MOST_TILES = 64

_loading = {kind: threading.Lock() for kind in ("inference", "training")}


class Library:
    """One build. A subclass calls its kernels, which run in float32 and have no derivatives."""

    kind: ClassVar[str]  # the name of its source file
    kernels: ClassVar[tuple[str, ...]]

    def __init__(self, instruction_set: str) -> None:
        path = build(self.kind, instruction_set)
        self.instruction_set, self.name = instruction_set, f"nnjax-{path.stem}"
        try:
            jax.devices("cpu")  # a running backend refuses a misfit; a starting one would fail
            self._c = ctypes.CDLL(str(path))
            for kernel in self.kernels:
                handler = jax.ffi.pycapsule(self._c[f"nnjax_{kernel}"])
                jax.ffi.register_ffi_target(f"{self.name}-{kernel}", handler, platform="cpu")
            self._compile_one()
        except (OSError, RuntimeError, AttributeError) as error:
            said = str(error).partition("\n")[0]
            raise BackendError(f"{path} does not load ({said:.200}); delete it") from None

    @classmethod
    def load(cls) -> Self:
        """This process's build, or a `BackendError` that says why it has none."""
        with _loading[cls.kind]:
            found = _find(cls)  # type: ignore[arg-type]
        if isinstance(found, str):
            raise BackendError(f"The native kernels are off: {found}.")
        return found

    @staticmethod
    def buildable_instruction_set() -> str:
        """The instruction set that `load` would build for, or a `BackendError` if it could not."""
        find_compiler()
        return _chosen_instruction_set()

    def _call(self, kernel: str, results: Any, **options: Any) -> Any:
        return jax.ffi.ffi_call(f"{self.name}-{kernel}", results, **options)

    def _compile_one(self) -> None:
        """XLA checks a handler when it compiles a call of it."""
        x = jax.ShapeDtypeStruct((1,), jnp.float32, sharding=select_backend("cpu").replicated)
        call = self._call(self.kernels[0], jax.ShapeDtypeStruct(x.shape, x.dtype))
        jax.jit(lambda x: call(x)).lower(x).compile()


def _chosen_instruction_set() -> str:
    supported = supported_instruction_sets()
    if (name := os.environ.get("NNJAX_NATIVE") or supported[0]) not in supported:
        raise BackendError(
            f"NNJAX_NATIVE is {name!r}; unset it, or use one of {', '.join(supported)}"
        )
    return name


@cache
def _find(library: Any) -> Any:
    try:
        return library(_chosen_instruction_set())
    except BackendError as error:
        logging.getLogger(__name__).info("Without native kernels the CPU is slower: %s.", error)
        return str(error)


def given(array: jax.Array | int | None, dtype: Any = jnp.float32) -> Any:
    """An operand with no elements stands for one that was not given."""
    return np.zeros(0, dtype) if array is None else array
