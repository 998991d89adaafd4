"""The kernels as JAX functions. They run in float32, on a CPU, and have no derivatives."""

import ctypes
import logging
import math
import os
import threading
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.errors import BackendError
from nnjax.native._build import build, supported_instruction_sets
from nnjax.runtime import select_backend

# These repeat the C++ source, whose edge refuses what lies outside them.
ACTIVATIONS = ("identity", "relu", "relu_squared", "silu", "sigmoid", "tanh", "gelu", "gelu_tanh")
MOST_TILES = 64
LARGEST_HEAD, LARGEST_FLASH_HEAD = 512, 256
FLASH_TILE = 64
MASK_STEPS = (
    *("constant", "of_query", "of_key", "add", "sub", "mul", "min", "max"),
    *("and", "or", "xor", "eq", "lt", "select"),
)
LONGEST_MASK = 128

_loading = threading.Lock()


class Library:
    """One build of the kernels, loaded and registered with XLA."""

    def __init__(self, instruction_set: str, path: Path) -> None:
        self.instruction_set, self.name = instruction_set, f"nnjax-{path.stem}"
        try:
            jax.devices("cpu")  # a running backend refuses a misfit; a starting one would fail
            self._c = ctypes.CDLL(str(path))
            for kernel in ("linear", "norm", "attention", "flash_forward", "flash_backward"):
                handler = jax.ffi.pycapsule(self._c[f"nnjax_{kernel}"])
                jax.ffi.register_ffi_target(f"{self.name}-{kernel}", handler, platform="cpu")
            self.panel: int = self._c.nnjax_panel()  # outputs whose weights lie together
            self._compile_one()
        except (OSError, RuntimeError, AttributeError) as error:
            said = str(error).partition("\n")[0]
            raise BackendError(f"{path} does not load ({said:.200}); delete it") from None

    def linear(
        self,
        x: jax.Array,
        values: jax.Array,
        scales: jax.Array | None,
        bias: jax.Array | None,
        gate: jax.Array | None,
        *,
        outputs: int,
        activation: str,
        tiles: int,
        layer: jax.Array | int | None = None,
    ) -> jax.Array:
        """`activation(x @ weights + bias) * gate`, for the arrays of a `Packed`."""
        y = jax.ShapeDtypeStruct((*x.shape[:-1], outputs), jnp.float32)
        workspace = self._workspace("linear", math.prod(x.shape[:-1]), x.shape[-1])
        weights = values, _given(scales, jnp.uint16), jnp.asarray(_given(layer), jnp.int32)
        operands = x, *weights, _given(bias), _given(gate)
        return self._call("linear", (y, workspace), vmap_method="expand_dims")(
            *operands, activation=np.int64(ACTIVATIONS.index(activation)), tiles=np.int64(tiles)
        )[0]

    def norm(
        self,
        x: jax.Array,
        scale: jax.Array | None,
        bias: jax.Array | None,
        *,
        epsilon: float,
        center: bool,
        tiles: int,
    ) -> jax.Array:
        """LayerNorm, or without `center`, RMSNorm."""
        call = self._call("norm", jax.ShapeDtypeStruct(x.shape, x.dtype), vmap_method="expand_dims")
        settings = {"epsilon": np.float32(epsilon), "center": center, "tiles": np.int64(tiles)}
        return call(x, _given(scale), _given(bias), **settings)

    def attention(
        self,
        qkv: jax.Array,
        angles: tuple[jax.Array, jax.Array] | None,
        slots: jax.Array,
        layer: jax.Array | int,
        keys: jax.Array,
        values: jax.Array,
        rows: jax.Array | None = None,
        *,
        tiles: int,
        scale: float | None = None,
        window: int | None = None,
        cap: float = 0,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Turn, store and attend, as `SelfAttention.apply_cached`: heads, new keys, new values.

        `cap` is a soft cap on the scores, or 0 for none.
        """
        (batch, time, _, dim), (capacity, kv_heads) = qkv.shape, keys.shape[2:4]
        heads = qkv.shape[2] - 2 * kv_heads
        out = jax.ShapeDtypeStruct((batch, time, heads, dim), jnp.float32)
        workspace = self._workspace("attention", batch, time, heads, dim, capacity)
        cached = jax.ShapeDtypeStruct(keys.shape, keys.dtype)
        results = out, cached, cached, workspace
        call = self._call("attention", results, input_output_aliases={6: 1, 7: 2})
        places = (jnp.asarray(x, jnp.int32) for x in (slots, _given(rows, jnp.int32), layer))
        operands = qkv, *map(_given, angles or (None, None)), *places, keys, values
        attributes = {
            "tiles": np.int64(tiles),
            "window": np.int64(window or capacity),
            "scale": np.float32(scale or dim**-0.5),
            "cap": np.float32(cap),
        }
        return tuple(call(*operands, **attributes)[:3])

    def flash_forward(self, q: jax.Array, *arrays: jax.Array, **settings: Any) -> Any:
        """`out` and `log_total`. The arrays are those of `Flash`, in `source/flash.h`."""
        results = (jax.ShapeDtypeStruct(shape, q.dtype) for shape in (q.shape, q.shape[:3]))
        return self._flash("flash_forward", tuple(results), q, *arrays, **settings)

    def flash_backward(
        self, q: jax.Array, k: jax.Array, *arrays: jax.Array, **settings: Any
    ) -> Any:
        """`dq`, and a `dk` and `dv` for each head of the queries."""
        shapes = q.shape, *[(*q.shape[:2], *k.shape[2:])] * 2
        results = tuple(jax.ShapeDtypeStruct(shape, q.dtype) for shape in shapes)
        return self._flash("flash_backward", results, q, k, *arrays, **settings)

    def _flash(
        self, kernel: str, results: Any, *arrays: Any, steps: np.ndarray, scale: float, tiles: int
    ) -> Any:
        settings = {"steps": steps.ravel(), "scale": np.float32(scale), "tiles": np.int64(tiles)}
        return self._call(kernel, results)(*arrays, **settings)

    def _call(self, kernel: str, results: Any, **options: Any) -> Any:
        return jax.ffi.ffi_call(f"{self.name}-{kernel}", results, **options)

    def _workspace(self, kernel: str, *sizes: int) -> jax.ShapeDtypeStruct:
        """Scratch memory is one more result, so that XLA plans it with a program's other arrays."""
        measure = self._c[f"nnjax_{kernel}_workspace"]
        measure.restype = ctypes.c_int64
        return jax.ShapeDtypeStruct((measure(*map(ctypes.c_int64, sizes)),), jnp.uint8)

    def _compile_one(self) -> None:
        """XLA checks a handler when it compiles a call of it."""
        cpu = select_backend("cpu").replicated
        call = jax.jit(lambda x: self.norm(x, None, None, epsilon=0, center=False, tiles=1))
        call.lower(jax.ShapeDtypeStruct((1,), jnp.float32, sharding=cpu)).compile()


def library() -> Library:
    """This process's kernels, or a `BackendError` that says why it has none."""
    with _loading:
        found = _find()
    if isinstance(found, str):
        raise BackendError(f"The native kernels are off: {found}.")
    return found


@cache
def _find() -> Library | str:
    supported = supported_instruction_sets()
    instruction_set = os.environ.get("NNJAX_NATIVE") or supported[0]
    if instruction_set not in supported:
        return (
            f"NNJAX_NATIVE is {instruction_set!r}; unset it, or use one of {', '.join(supported)}"
        )
    try:
        return Library(instruction_set, build(instruction_set))
    except BackendError as error:
        logging.getLogger(__name__).info("Without native kernels the CPU is slower: %s.", error)
        return str(error)


def _given(array: jax.Array | int | None, dtype: Any = jnp.float32) -> Any:
    return np.zeros(0, dtype) if array is None else array
