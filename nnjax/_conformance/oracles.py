"""Each operation from `nnjax.reference`, under the name and arguments that it has in `ops`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nnjax import reference
from nnjax.reference.types import Array, Result


def _cross_entropy(logits: Array, labels: Any) -> Result:
    rows = [
        reference.cross_entropy(row, label)
        for row, label in zip(logits.reshape(labels.size, -1), labels.ravel(), strict=True)
    ]

    def backward(dy: Array) -> tuple[Array]:
        gradients = [row[1](d)[0] for row, d in zip(rows, dy.ravel(), strict=True)]
        return (np.reshape(gradients, logits.shape),)

    return np.reshape([loss for loss, _ in rows], labels.shape), backward


def _attention(q: Array, k: Array, v: Array, score_fn: Any = None, **options: Any) -> Result:
    """The one `score_fn` that the reference knows is a `SoftCap`."""
    return reference.attention(q, k, v, cap=score_fn and score_fn.cap, **options)


def _decode_attention(
    q: Array, k: Array, v: Array, lengths: Any, window: float = np.inf, **options: Any
) -> Result:
    age = lengths[:, None] - 1 - np.arange(k.shape[1])
    return _attention(q, k, v, key_mask=(age >= 0) & (age < window), **options)


def _embed(table: Array, ids: Any) -> Result:
    one_hot = ids[..., None] == np.arange(len(table))
    y, backward = reference.dense(one_hot, table, 0.0)
    return y, lambda dy: backward(dy)[1:2]


def _linear_gelu(x: Array, kernel: Array, bias: Array, approximate: bool = False) -> Result:
    z, through_the_dense = reference.dense(x, kernel, bias)
    y, through_the_gelu = reference.gelu(z, approximate=approximate)
    return y, lambda dy: through_the_dense(*through_the_gelu(dy))


def _linear(
    x: Array, kernel: Array, bias: Array, gate: Any = None, activation: str = "identity"
) -> Result:
    z, through_the_dense = reference.dense(x, kernel, bias)
    y, through_the_activation = getattr(reference, activation)(z)
    if gate is None:
        return y, lambda dy: through_the_dense(*through_the_activation(dy))
    return y * gate, lambda dy: (*through_the_dense(*through_the_activation(dy * gate)), dy * y)


def _norm(norm: Callable[..., Result], affine: int, x: Array, *rest: Array) -> Any:
    """After `affine` vectors may come a residual."""
    if len(rest) == affine:
        return norm(x, *rest)
    total = x + rest[-1]
    y, through_the_norm = norm(total, *rest[:-1])

    def backward(dy: Array) -> tuple[Array, ...]:
        dx, *daffine = through_the_norm(dy)
        return dx + dy, *daffine, dx + dy

    return (y, total), backward


def _top_k(x: Array, k: int) -> Result:
    """The values. Their gradient lands on the chosen entries, and so checks the indices."""
    best = np.argsort(-x, axis=-1, kind="stable")[..., :k]

    def backward(dy: Array) -> tuple[Array]:
        dx = np.zeros_like(x)
        np.put_along_axis(dx, best, dy, axis=-1)
        return (dx,)

    return np.take_along_axis(x, best, axis=-1), backward


ORACLES: dict[str, Callable[..., Result]] = {
    "attention": _attention,
    "cross_entropy": _cross_entropy,
    "decode_attention": _decode_attention,
    "embed": _embed,
    "gelu": reference.gelu,
    "layer_norm": partial(_norm, reference.layer_norm, 2),
    "linear": _linear,
    "linear_gelu": _linear_gelu,
    "rms_norm": partial(_norm, reference.rms_norm, 1),
    "softmax": reference.softmax,
    "top_k": _top_k,
}
