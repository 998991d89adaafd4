"""The sessions' kernels."""

import ctypes
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.native.loading import ACTIVATIONS, Library, given

LARGEST_HEAD = 512


class Layout(NamedTuple):
    """How a build of the kernels wants its weights."""

    panel: int  # the outputs whose weights lie together
    int8_step: int = 2  # the inputs whose int8 weights lie together, for each output


class InferenceKernels(Library):
    kind, kernels = "inference", ("linear", "norm", "attention")

    @property
    def layout(self) -> Layout:
        return Layout(int(self._c.nnjax_panel()), int(self._c.nnjax_int8_step()))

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
        weights = values, given(scales, jnp.uint16), jnp.asarray(given(layer), jnp.int32)
        operands = x, *weights, given(bias), given(gate)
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
        return call(x, given(scale), given(bias), **settings)

    def attention(
        self,
        qkv: jax.Array,
        angles: tuple[jax.Array, jax.Array] | None,
        positions: jax.Array,
        layer: jax.Array | int,
        keys: jax.Array,
        values: jax.Array,
        rows: jax.Array | None = None,
        *,
        tiles: int,
        scale: float | None = None,
        window: int | None = None,
        cap: float = 0,
        ring: bool = False,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Rotate, store and attend, as `SelfAttention.apply_cached`: heads, new keys, new values.

        `cap` is a soft cap on the scores, or 0 for none. A position of -1 is padding. In a `ring`,
        a token's slot is its position modulo the capacity.
        """
        batch, time, _, dim = qkv.shape
        capacity, kv_heads = keys.shape[2:4]
        heads = qkv.shape[2] - 2 * kv_heads
        out = jax.ShapeDtypeStruct((batch, time, heads, dim), jnp.float32)
        workspace = self._workspace("attention", batch, time, heads, dim, capacity)
        cached = jax.ShapeDtypeStruct(keys.shape, keys.dtype)
        results = out, cached, cached, workspace
        call = self._call("attention", results, input_output_aliases={6: 1, 7: 2})
        places = (jnp.asarray(x, jnp.int32) for x in (positions, given(rows, jnp.int32), layer))
        operands = qkv, *map(given, angles or (None, None)), *places, keys, values
        attributes = {
            "tiles": np.int64(tiles),
            "window": np.int64(window or capacity),
            "scale": np.float32(scale or dim**-0.5),
            "cap": np.float32(cap),
            "ring": ring,
        }
        return tuple(call(*operands, **attributes)[:3])

    def _workspace(self, kernel: str, *sizes: int) -> jax.ShapeDtypeStruct:
        """Scratch memory is one more result, so that XLA plans it with a program's other arrays."""
        measure = self._c[f"nnjax_{kernel}_workspace"]
        measure.restype = ctypes.c_int64
        return jax.ShapeDtypeStruct((measure(*map(ctypes.c_int64, sizes)),), jnp.uint8)


library = InferenceKernels.load
