"""Rotary position embedding (Su et al., 2021)."""

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.errors import InputError
from nnjax.ops.common import wide_dtype, widen

Scaling = tuple[float, float, float, float]
Angles = tuple[jax.Array, jax.Array]


def rotary(
    x: jax.Array, positions: jax.Array, *, theta: float = 10_000.0, scaling: Scaling | None = None
) -> jax.Array:
    """Turn x [batch, time, heads, dim] by angles that grow with positions [batch, time].

    Feature `i` pairs with feature `i + dim / 2`, as in transformers' Llama. `scaling` is Llama 3's
    (factor, low, high, original context): a pair that turned fewer than `low` times over the
    original context is slowed by `factor`, one that turned more than `high` times is left alone,
    and those between are blended.

    >>> rotary(jnp.ones((1, 1, 1, 2)), jnp.zeros((1, 1), int)).ravel().tolist()
    [1.0, 1.0]
    """
    return turn(x, rotary_angles(x, positions, theta, scaling))


def turn(x: jax.Array, angles: Angles) -> jax.Array:
    """`rotary`, given its angles."""
    cos, sin = (part[..., None, :] for part in angles)
    a, b = jnp.split(widen(x), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def rotary_angles(
    x: jax.Array, positions: jax.Array, theta: float, scaling: Scaling | None
) -> Angles:
    """The cosines and sines, [batch, time, dim / 2], by which `rotary` turns `x`."""
    dim = x.shape[-1]
    if dim % 2:
        raise InputError(f"rotary turns features in pairs, so dim must be even; got {dim}.")
    frequencies = theta ** (-np.arange(0, dim, 2) / dim)
    if scaling is not None:
        factor, low, high, context = scaling
        kept = np.clip((context * frequencies / (2 * np.pi) - low) / (high - low), 0, 1)
        frequencies *= kept + (1 - kept) / factor
    angles = positions[..., None] * jnp.asarray(frequencies, wide_dtype(x))
    return jnp.cos(angles), jnp.sin(angles)
