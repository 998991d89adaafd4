"""Triton's masked load and store as gathers and scatters, for interpreting on a jax without it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl


def CompilerParams(**_: int) -> None:
    """The interpreter has no use for warps and stages."""


def load(view: Any, mask: jax.Array | None, other: jax.Array | None) -> jax.Array:
    """The elements that `view` names, with `other` outside the mask."""
    values = view.ref[...][_coordinates(view)]
    return values if mask is None or other is None else jnp.where(mask, values, other)


def store(view: Any, value: jax.Array, mask: jax.Array | None) -> None:
    """Write the elements that `view` names, within the mask."""
    first, *rest = _coordinates(view)
    if mask is not None:
        first = jnp.where(mask, first, view.ref.shape[0])  # past the edge, and so dropped
    view.ref[...] = view.ref[...].at[first, *rest].set(value, mode="drop")


def _coordinates(view: Any) -> tuple[jax.Array, ...]:
    """For each axis of the array, where along it each element of the view lies."""
    indices = view.transforms[-1].indices
    spans = [axis for axis, index in enumerate(indices) if isinstance(index, pl.Slice)]

    def along(axis: int, index: Any) -> jax.Array:
        if axis not in spans:
            return jnp.broadcast_to(index, view.shape)
        positions = index.start + jnp.arange(index.size, dtype=jnp.int32)
        return jax.lax.broadcast_in_dim(positions, view.shape, [spans.index(axis)])

    return tuple(along(axis, index) for axis, index in enumerate(indices))
