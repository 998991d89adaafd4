"""All use of the Triton backend, which JAX has deprecated: starting a kernel, loading and storing.

A kernel gets whole arrays and names the tiles that it wants. Triton checks no bounds and its tiles
are powers of two, so `load` and `store` mask whatever overhangs an array.

jax 0.12.2 removed the backend. There the kernels can only be interpreted, through `_stand_in`.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.launch import Launch
from pallas_kernels.program import Ref
from pallas_kernels.target import current_target

try:
    from jax.experimental.pallas import triton
except ImportError:
    from pallas_kernels.triton import _stand_in as triton  # type: ignore[no-redef]


def call(
    kernel: Callable[..., None], launch: Launch, grid: tuple[int, ...], *outputs: Any, **static: Any
) -> Callable[..., tuple[jax.Array, ...]]:
    """`kernel(tiles, *input_refs, *output_refs, **static)` over a grid, first axis fastest."""
    # An AMD GPU has too little shared memory for more than one stage.
    stages = 1 if current_target().platform == "rocm" else launch.tiles.stages
    return pl.pallas_call(
        functools.partial(kernel, launch.tiles, **static),
        out_shape=tuple(jax.ShapeDtypeStruct(out.shape, out.dtype) for out in outputs),
        grid=grid,
        compiler_params=triton.CompilerParams(num_warps=launch.tiles.warps, num_stages=stages),
        interpret=launch.interpret,
        name=kernel.__name__.lstrip("_"),
    )


def positions(span: pl.Slice) -> jax.Array:
    """The indices in a tile."""
    return span.start + jnp.arange(span.size, dtype=jnp.int32)


def load(ref: Ref, *index: Any) -> jax.Array:
    """`ref[index]`, for integers and tiles, with zeros past the edges."""
    mask = _inside(ref, index)
    other = None if mask is None else jnp.zeros((), ref.dtype)
    return triton.load(ref.at[index], mask=mask, other=other)


def gather(ref: Ref, rows: jax.Array, columns: pl.Slice, where: jax.Array) -> jax.Array:
    """A tile of the given rows of a matrix, with zeros for those outside `where`."""
    column = positions(columns)[None, :]
    mask = where[:, None] & (column < ref.shape[1])
    return triton.load(ref.at[rows[:, None], column], mask=mask, other=jnp.zeros((), ref.dtype))


def look_up(ref: Ref, leading: Sequence[Any], *indices: jax.Array) -> jax.Array:
    """`ref[*leading, *indices]` for tiles of indices, which are clamped as XLA clamps them."""
    sizes = ref.shape[len(leading) :]
    inside = [jnp.clip(i, 0, size - 1) for i, size in zip(indices, sizes, strict=True)]
    first = [jnp.broadcast_to(jnp.int32(i), indices[0].shape) for i in leading]
    return triton.load(ref.at[*first, *inside], mask=None, other=None)


def store(ref: Ref, *index: Any, value: jax.Array) -> None:
    """`ref[index] = value` in the array's dtype, dropping what lies past the edges."""
    triton.store(ref.at[index], value.astype(ref.dtype), mask=_inside(ref, index))


def dot(a: jax.Array, b: jax.Array, exact: bool = False) -> jax.Array:
    """The float32 product of two matrices, with `a` rounded to `b`'s dtype.

    Unless `exact`, float32 factors follow `jax.default_matmul_precision`, as they do in XLA.
    """
    a = a.astype(b.dtype)
    if not current_target().is_gpu:  # XLA's CPU backend lacks some products of 16-bit factors
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    return jnp.dot(a, b, precision="highest" if exact else None, preferred_element_type=jnp.float32)


def _inside(ref: Ref, index: tuple[Any, ...]) -> jax.Array | None:
    spans = [pair for pair in zip(index, ref.shape, strict=True) if isinstance(pair[0], pl.Slice)]
    shape = tuple(span.size for span, _ in spans)
    masks = []
    for axis, (span, extent) in enumerate(spans):
        if extent % span.size:
            masks.append(jax.lax.broadcast_in_dim(positions(span) < extent, shape, [axis]))
    return functools.reduce(operator.and_, masks) if masks else None
