"""Queries, keys and values from their one projection, with rotary positions, in one pass."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from nnjax.native.training import Shape, library
from nnjax.ops.cpu import fitness, portable
from nnjax.ops.rope import Angles, rotate


def obstacle(qkv: jax.Array, angles: Angles | None, **_: Any) -> str | None:
    """Why XLA should take this call."""
    if angles and angles[0].shape[:-1] not in (qkv.shape[:2], (1, qkv.shape[1])):
        return "it takes a position for each token"
    if angles and 2 * angles[0].shape[-1] != qkv.shape[-1]:
        return "it rotates whole heads"
    return fitness.obstacle(fitness.PASS * qkv.size, qkv)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def split(qkv: jax.Array, angles: Angles | None, heads: int) -> Any:
    """For qkv [batch, time, heads + 2 * kv_heads, dim]. The angles get no gradient."""
    return _cut(qkv, angles, heads=heads)


def _forward(qkv: jax.Array, angles: Angles | None, heads: int) -> Any:
    return _cut(qkv, angles, heads=heads), angles


def _backward(heads: int, angles: Angles | None, parts: Any) -> Any:
    return *_join(parts, angles), None


split.defvjp(_forward, _backward)


def split_in_xla(qkv: jax.Array, angles: Angles | None, heads: int) -> Any:
    """The definition."""
    qk, v = jnp.split(qkv, [(qkv.shape[2] + heads) // 2], axis=2)
    return *jnp.split(rotate(qk, angles) if angles else qk, [heads], axis=2), v


def _join_in_xla(parts: Any, angles: Angles | None) -> Any:
    q, k, v = parts
    rotated = [rotate(x, (angles[0], -angles[1])) if angles else x for x in (q, k)]
    return (jnp.concatenate([*rotated, v], axis=2),)


def _parts(qkv: Any, angles: Any, heads: int) -> list[Shape]:
    batch, time, count, dim = qkv.shape
    kv_heads = (count - heads) // 2
    return [(batch, time, n, dim) for n in (heads, kv_heads, kv_heads)]


def _whole(parts: Any, angles: Any) -> list[Shape]:
    batch, time, _, dim = parts[0].shape
    return [(batch, time, sum(x.shape[2] for x in parts), dim)]


def _cut_natively(qkv: jax.Array, angles: Any, heads: int) -> Any:
    return library().run(
        "split_heads", (qkv, *(angles or (None, None))), _parts(qkv, angles, heads)
    )


def _join_natively(parts: Any, angles: Any) -> Any:
    return library().run("join_heads", (*parts, *(angles or (None, None))), _whole(parts, angles))


_cut = portable.Portable(_parts, _cut_natively, split_in_xla)
_join = portable.Portable(_whole, _join_natively, _join_in_xla)
