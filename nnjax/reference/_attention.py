"""Scaled dot-product attention, one head at a time."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from nnjax.reference._activations import softmax
from nnjax.reference.types import Array, Result, f64


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    causal: bool = False,
    key_mask: ArrayLike | None = None,
    *,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    window: int | None = None,
    scale: float | None = None,
    mask_fn: Callable[..., ArrayLike] | None = None,
    cap: float | None = None,
) -> Result:
    """Average the values by each query's softmax over the keys that it may see.

    Args:
        q: [batch, queries, heads, dim].
        k, v: [batch, keys, kv_heads, dim]. Neighbouring heads share a key-value head.
        causal: hide later keys. The last query lines up with the last key.
        key_mask: [batch, keys], True where a key is visible.
        segment_ids: [batch, time], or a pair of them for queries and keys. A query sees only the
            keys with its own id.
        window: a query sees only the keys that are less than this far away.
        scale: multiplies each product of a query and a key; by default, 1 / sqrt(dim).
        mask_fn: `(batch, head, q_index, k_index)` to True where the key is visible.
        cap: a soft cap, which squeezes the scores between `-cap` and `cap`.

    Returns:
        The result, in the shape of `q`, and `backward(dout)`, which gives `(dq, dk, dv)`.

    >>> q = k = np.zeros((1, 2, 1, 1))
    >>> out, backward = attention(q, k, np.reshape([2.0, 4.0], k.shape), causal=True)
    >>> out.ravel().tolist()
    [2.0, 3.0]
    """
    q = f64(q)
    k = f64(k)
    v = f64(v)
    batch, queries, heads, _ = q.shape
    _, keys, kv_heads, _ = k.shape
    in_time = np.tri(queries, keys, keys - queries if causal else keys, bool)
    present = np.ones((batch, keys), bool) if key_mask is None else np.asarray(key_mask, bool)
    visible = in_time & present[:, None, :]
    if segment_ids is not None:
        ids = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
        visible &= np.asarray(ids[0])[:, :, None] == np.asarray(ids[1])[:, None, :]
    q_index = np.arange(keys - queries, keys)[:, None]
    k_index = np.arange(keys)
    if window is not None:
        visible &= np.abs(q_index - k_index) < window
    scale = q.shape[-1] ** -0.5 if scale is None else scale

    out, tape = np.zeros_like(q), []
    for b, h in np.ndindex(batch, heads):
        own, shared = np.s_[b, :, h], np.s_[b, :, h // (heads // kv_heads)]
        seen = visible[b]
        if mask_fn is not None:
            seen = seen & np.asarray(mask_fn(b, h, q_index, k_index))
        out[own], through_the_head = _head(q[own], k[shared], v[shared], seen, scale, cap)
        tape.append((own, shared, through_the_head))

    def backward(dout: Array) -> tuple[Array, Array, Array]:
        dq = np.zeros_like(q)
        dk = np.zeros_like(k)
        dv = np.zeros_like(v)
        for own, shared, through_the_head in tape:
            dq[own], dk_head, dv_head = through_the_head(f64(dout)[own])
            dk[shared] += dk_head  # whatever is shared adds up its users' gradients
            dv[shared] += dv_head
        return dq, dk, dv

    return out, backward


def _head(
    q: Array, k: Array, v: Array, visible: ArrayLike, scale: float, cap: float | None
) -> Result:
    """q [queries, dim]; k and v [keys, dim]; visible [queries, keys]."""
    scores = q @ k.T * scale
    if cap is not None:
        scores = cap * np.tanh(scores / cap)
    weights, through_the_softmax = softmax(scores, visible)

    def backward(dout: Array) -> tuple[Array, Array, Array]:
        (dscores,) = through_the_softmax(dout @ v.T)
        if cap is not None:
            dscores = dscores * (1 - (scores / cap) ** 2)
        return dscores @ k * scale, dscores.T @ q * scale, weights.T @ dout

    return weights @ v, backward
