"""Scaled dot-product attention (Vaswani et al., 2017), with grouped key-value heads."""

import jax
import jax.numpy as jnp

from nnjax.errors import InputError
from nnjax.ops._common import choose, wide_dtype, widen
from nnjax.ops._softmax import softmax


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    causal: bool = False,
    key_mask: jax.Array | None = None,
    implementation: str = "auto",
    *,
    query_positions: jax.Array | None = None,
) -> jax.Array:
    """Average the values by each query's softmax over the keys that it may see.

    Args:
        q: [batch, queries, heads, dim].
        k, v: [batch, keys, kv_heads, dim]. Neighbouring query heads share a key-value head.
        causal: hide later keys. The last query lines up with the last key.
        key_mask: [batch, keys], True where visible. A query that sees no key gives zeros.
        implementation: `auto`, `plain` or `xla`.
        query_positions: [batch, queries], with `causal`: the key that each query lines up
            with, for rows that fill a cache to different lengths.

    >>> x = jnp.ones((1, 5, 4, 8))
    >>> attention(x, x[:, :, :2], x[:, :, :2], causal=True).shape
    (1, 5, 4, 8)
    """
    form = choose("attention", implementation, plain=_plain, xla=_xla)
    _check_shapes(q, k, v, key_mask)
    queries, keys = q.shape[1], k.shape[1]

    visible = jnp.ones((1, queries, keys), bool)
    if causal:
        if query_positions is None:
            query_positions = jnp.arange(keys - queries, keys)[None]
        visible = jnp.arange(keys) <= query_positions[:, :, None]
    elif query_positions is not None:
        raise InputError("query_positions places the causal mask, so it needs causal=True.")
    if key_mask is not None:
        visible &= key_mask[:, None, :]
    return form(q, k, v, visible).astype(q.dtype)


def _plain(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
    group = q.shape[2] // k.shape[2]
    q, k, v = widen(q), jnp.repeat(widen(k), group, axis=2), jnp.repeat(widen(v), group, axis=2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    weights = softmax(scores, visible[:, None], implementation="plain")
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def _xla(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
    """Two batched products, with a group's heads as extra rows so that no key is repeated."""
    batch, queries, heads, dim = q.shape
    kv_heads = k.shape[2]
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))  # [batch, heads, time, dim]
    q = q.reshape(batch, kv_heads, -1, dim)
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=wide_dtype(q))
    # Adding the mask, rather than selecting by it, leaves the backward pass nothing to do.
    hidden = jnp.tile(jnp.where(visible, 0.0, -jnp.inf), (1, heads // kv_heads, 1))
    weights = softmax(scores * dim**-0.5 + hidden[:, None], implementation="xla")
    out = jnp.einsum("bhqk,bhkd->bhqd", weights.astype(v.dtype), v)
    return out.reshape(batch, heads, queries, dim).swapaxes(1, 2)


def _check_shapes(q: jax.Array, k: jax.Array, v: jax.Array, key_mask: jax.Array | None) -> None:
    if not (
        q.ndim == k.ndim == 4
        and k.shape == v.shape
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        and q.shape[2] % k.shape[2] == 0
    ):
        raise InputError(
            "attention expects q [batch, queries, heads, dim] and k, v [batch, keys, kv_heads, "
            f"dim] with heads a multiple of kv_heads; got {q.shape}, {k.shape} and {v.shape}."
        )
    if key_mask is not None and (key_mask.shape != k.shape[:2] or key_mask.dtype != bool):
        raise InputError(
            f"key_mask must be bool{list(k.shape[:2])}, True where a key is visible; "
            f"got {key_mask.dtype}{list(key_mask.shape)}."
        )
