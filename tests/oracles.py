"""Expected values in NumPy float64, sharing no code with the JAX models."""

import jax
import numpy as np

from nnjax import reference
from nnjax._conformance.decoder import logits


def wide(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float64), tree)


def cross_entropy(logits, labels):
    """For each label, where the reference gives their mean."""
    return -np.log(np.take_along_axis(reference.softmax(logits)[0], labels[..., None], -1)[..., 0])


def decoder(model, params, tokens):
    params = wide(params)
    return logits(model, params, lambda n: jax.tree.map(lambda x: x[n], params["blocks"]), tokens)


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
