"""A decoder in NumPy float64, from `nnjax.reference`, sharing no code with the JAX model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import log_softmax

from nnjax import reference

Weights = dict[str, Any]
_ACTIVATIONS: dict[str, Callable[[NDArray], NDArray]] = {
    "gelu": lambda x: reference.gelu(x)[0],
    "gelu_tanh": lambda x: reference.gelu(x, approximate=True)[0],
    "relu": lambda x: reference.relu(x)[0],
    "relu_squared": lambda x: reference.relu(x)[0] ** 2,
    "silu": lambda x: reference.silu(x)[0],
}


def knows(model: Any) -> bool:
    """Whether `logits` has everything that a decoder does."""
    has_own_parts = model.block_pattern or model.after_embedding or model.after_head
    return not has_own_parts and isinstance(model.rope_scaling, tuple | None)


def logits(
    model: Any,
    outer: Weights,
    block: Callable[[int], Weights],
    tokens: NDArray,
    last: int = 0,
    patch_heads: Callable[[int, NDArray], None] = lambda layer, heads: None,
) -> NDArray:
    """For tokens [batch, time], at all places or only the `last` ones.

    `block(n)` gives one block's weights when they are needed, and `outer` has the others.
    `patch_heads` may write to a layer's heads [batch, time, heads, dim].
    """
    norm = partial(_norm, model.norm, model.norm_epsilon)
    activate = _ACTIVATIONS[model.activation]
    x = _wide(outer["tokens"]["embedding"][tokens])
    if model.positions == "learned":
        x = x + _wide(outer["positions"]["embedding"][: tokens.shape[1]])
    for n, weights in enumerate(map(block, range(model.depth))):
        heads = _heads(model, norm(x, **weights["attention_norm"]), weights["attention"])
        patch_heads(n, heads)
        x = x + _dense(heads.reshape(*tokens.shape, -1), **weights["attention"]["out"])
        h = norm(x, **weights["feed_forward_norm"])
        layers = weights["feed_forward"]
        up = _dense(h, **layers["up"])
        hidden = activate(_dense(h, **layers["gate"])) * up if model.gated else activate(up)
        x = x + _dense(hidden, **layers["down"])
    head = {"kernel": outer["tokens"]["embedding"].T} if model.tied_head else outer["head"]
    return _dense(norm(x[:, -last:], **outer["final_norm"]), **head)


def rotary(x: NDArray, positions: NDArray, theta: float = 10_000.0, scaling: Any = None) -> NDArray:
    """Each pair of features as a complex number, rotated."""
    half = x.shape[-1] // 2
    frequencies = theta ** -(np.arange(half) / half)
    if scaling is not None:
        factor, low, high, context = scaling
        frequencies *= np.interp(context * frequencies / (2 * np.pi), [low, high], [1 / factor, 1])
    angles = positions[..., None, None] * frequencies
    rotated = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
    return np.concatenate([rotated.real, rotated.imag], -1)


def _heads(model: Any, x: NDArray, weights: Weights) -> NDArray:
    batch, time, _ = x.shape
    kv_heads, dim = model.kv_heads or model.heads, model.head_dim or model.width // model.heads
    ends = [model.heads * dim, (model.heads + kv_heads) * dim]
    parts = np.split(_dense(x, **weights["qkv"]), ends, -1)
    q, k, v = (part.reshape(batch, time, -1, dim) for part in parts)
    if model.qk_norm:
        q = _norm("rms", model.norm_epsilon, q, **weights.get("q_norm", {}))
        k = _norm("rms", model.norm_epsilon, k, **weights.get("k_norm", {}))
    if model.positions == "rotary":
        q, k = (rotary(a, np.arange(time), model.rope_theta, model.rope_scaling) for a in (q, k))
    return reference.attention(q, k, v, causal=True)[0]


def _norm(kind: str, epsilon: float, x: NDArray, scale: Any = 1.0, bias: Any = 0.0) -> NDArray:
    if kind == "rms":
        return reference.rms_norm(x, scale, epsilon=epsilon)[0]
    return reference.layer_norm(x, scale, bias, epsilon=epsilon)[0]


def _dense(x: NDArray, kernel: Any, bias: Any = 0.0) -> NDArray:
    return x @ _wide(kernel) + _wide(bias)


def _wide(x: Any) -> NDArray:
    return np.asarray(x, np.float64)


def log_probabilities(logits: NDArray, ids: ArrayLike) -> NDArray:
    """Of each id, under its row of logits [time, vocab]."""
    exact = log_softmax(np.asarray(logits, np.float64), axis=1)
    return exact[np.arange(len(exact)), np.asarray(ids)]
