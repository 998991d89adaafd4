"""The mathematics in NumPy float64, sharing no code with nnjax."""

import math

import jax
import numpy as np


def wide(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float64), tree)


def gelu(x, approximate=False):
    if approximate:
        return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * x * (1 + 0.044715 * x * x)))
    return x / 2 * np.vectorize(math.erfc)(-x / 2**0.5)


def layer_norm(x, scale=1.0, bias=0.0):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + bias


def rms_norm(x, scale=1.0):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * scale


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def cross_entropy(logits, labels):
    return -np.log(np.take_along_axis(softmax(logits), labels[..., None], -1)[..., 0])


def rotary(x, positions, theta=10_000.0):
    half = x.shape[-1] // 2
    turns = np.exp(1j * positions[..., None, None] / theta ** (np.arange(half) / half))
    turned = (x[..., :half] + 1j * x[..., half:]) * turns
    return np.concatenate([turned.real, turned.imag], -1)


def attention(q, k, v, causal=False, key_mask=None):
    out = np.zeros(q.shape)
    queries, keys, group = q.shape[1], k.shape[1], q.shape[2] // k.shape[2]
    for row, i, head in np.ndindex(q.shape[:3]):
        seen = np.ones(keys, bool) if key_mask is None else key_mask[row].copy()
        if causal:
            seen[max(i + 1 + keys - queries, 0) :] = False
        if seen.any():
            scores = k[row, seen, head // group] @ q[row, i, head] / q.shape[-1] ** 0.5
            out[row, i, head] = softmax(scores) @ v[row, seen, head // group]
    return out


ACTIVATIONS = {
    "gelu": gelu,
    "gelu_tanh": lambda x: gelu(x, approximate=True),
    "relu": lambda x: np.maximum(x, 0),
    "relu_squared": lambda x: np.maximum(x, 0) ** 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
}


def decoder(model, params, tokens):
    params, (batch, time) = wide(params), tokens.shape
    kv_heads, dim = model.kv_heads or model.heads, model.head_dim or model.width // model.heads
    norm = {"layer": layer_norm, "rms": rms_norm}[model.norm]
    activate = ACTIVATIONS[model.activation]

    def dense(x, layer):
        return x @ layer["kernel"] + layer.get("bias", 0)

    x = params["tokens"]["embedding"][tokens]
    if model.positions == "learned":
        x = x + params["positions"]["embedding"][:time]
    for layer in range(model.depth):
        block = jax.tree.map(lambda leaf, layer=layer: leaf[layer], params["blocks"])
        qkv = dense(norm(x, **block["attention_norm"]), block["attention"]["qkv"])
        parts = np.split(qkv, [model.heads * dim, (model.heads + kv_heads) * dim], -1)
        q, k, v = (part.reshape(batch, time, -1, dim) for part in parts)
        if model.qk_norm:
            q, k = rms_norm(q), rms_norm(k)
        if model.positions == "rotary":
            q, k = (rotary(a, np.arange(time), model.rope_theta) for a in (q, k))
        heads = attention(q, k, v, causal=True).reshape(batch, time, -1)
        x = x + dense(heads, block["attention"]["out"])
        h, layers = norm(x, **block["feed_forward_norm"]), block["feed_forward"]
        up = dense(h, layers["up"])
        hidden = activate(dense(h, layers["gate"])) * up if model.gated else activate(up)
        x = x + dense(hidden, layers["down"])
    head = params["tokens"]["embedding"].T if model.tied_head else params["head"]["kernel"]
    return norm(x, **params["final_norm"]) @ head


def slope(function, point, direction, step=1e-6):
    """A scalar function's derivative along a direction, by central differences."""

    def at(sign):
        return function(
            jax.tree.map(lambda x, d: x + sign * step * d, wide(point), wide(direction))
        )

    return (at(1) - at(-1)) / (2 * step)
