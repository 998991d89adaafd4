"""A decoder in NumPy float64, from `nnjax.reference`, sharing no code with the JAX model."""

import jax
import numpy as np

from nnjax import reference


def wide(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float64), tree)


def cross_entropy(logits, labels):
    """For each label, where the reference gives their mean."""
    return -np.log(np.take_along_axis(reference.softmax(logits)[0], labels[..., None], -1)[..., 0])


def rotary(x, positions, theta=10_000.0):
    half = x.shape[-1] // 2
    turns = np.exp(1j * positions[..., None, None] / theta ** (np.arange(half) / half))
    turned = (x[..., :half] + 1j * x[..., half:]) * turns
    return np.concatenate([turned.real, turned.imag], -1)


ACTIVATIONS = {
    "gelu": lambda x: reference.gelu(x)[0],
    "gelu_tanh": lambda x: reference.gelu(x, approximate=True)[0],
    "relu": lambda x: reference.relu(x)[0],
    "relu_squared": lambda x: reference.relu(x)[0] ** 2,
    "silu": lambda x: reference.silu(x)[0],
}
NORMS = {
    "layer": lambda x, scale=1.0, bias=0.0: reference.layer_norm(x, scale, bias)[0],
    "rms": lambda x, scale=1.0: reference.rms_norm(x, scale)[0],
}


def decoder(model, params, tokens):
    params, (batch, time) = wide(params), tokens.shape
    kv_heads, dim = model.kv_heads or model.heads, model.head_dim or model.width // model.heads
    norm = NORMS[model.norm]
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
            q = NORMS["rms"](q, **block["attention"].get("q_norm", {}))
            k = NORMS["rms"](k, **block["attention"].get("k_norm", {}))
        if model.positions == "rotary":
            q, k = (rotary(a, np.arange(time), model.rope_theta) for a in (q, k))
        heads = reference.attention(q, k, v, causal=True)[0].reshape(batch, time, -1)
        x = x + dense(heads, block["attention"]["out"])
        h, layers = norm(x, **block["feed_forward_norm"]), block["feed_forward"]
        up = dense(h, layers["up"])
        hidden = activate(dense(h, layers["gate"])) * up if model.gated else activate(up)
        x = x + dense(hidden, layers["down"])
    head = {"kernel": params["tokens"]["embedding"].T} if model.tied_head else params["head"]
    return dense(norm(x, **params["final_norm"]), head)


def slope(function, point, direction, step=1e-6):
    """A scalar function's derivative along a direction, by central differences."""

    def at(sign):
        return function(
            jax.tree.map(lambda x, d: x + sign * step * d, wide(point), wide(direction))
        )

    return (at(1) - at(-1)) / (2 * step)


def greedy(model, params, prompt, count, stride=1):
    """Each token from a fresh pass over the window."""
    window, new = list(prompt)[-model.context :], []
    for _ in range(count):
        window = window[stride:] if len(window) > model.context else window
        new.append(int(decoder(model, params, np.array([window]))[0, -1].argmax()))
        window.append(new[-1])
    return new
