"""Activations. All but softmax act on each entry alone, so `backward` multiplies by a slope."""

import math

import numpy as np
from numpy.typing import ArrayLike

from nnjax.reference.types import Array, Result, f64


def identity(x: ArrayLike) -> Result:
    """`x` itself.

    Args:
        x: any shape.

    Returns:
        `x` in float64, and `backward(dy)`, which gives `(dy,)`.

    >>> y, backward = identity([3.0])
    >>> y
    array([3.])
    """
    return f64(x), lambda dy: (f64(dy),)


def relu(x: ArrayLike) -> Result:
    """`x` where it is positive, and 0 elsewhere.

    Args:
        x: any shape.

    Returns:
        y in the shape of `x`, and `backward(dy)`, which gives `(dx,)`.

    >>> y, backward = relu([-1.0, 2.0])
    >>> y, backward(np.ones(2))
    (array([0., 2.]), (array([0., 1.]),))
    """
    x = f64(x)
    return np.maximum(x, 0), lambda dy: (dy * (x > 0),)


def tanh(x: ArrayLike) -> Result:
    """Squash into (-1, 1).

    Args:
        x: any shape.

    Returns:
        y in the shape of `x`, and `backward(dy)`, which gives `(dx,)`.

    >>> y, backward = tanh([0.0])
    >>> y, backward(np.ones(1))
    (array([0.]), (array([1.]),))
    """
    y = np.tanh(f64(x))
    return y, lambda dy: (dy * (1 - y**2),)


def sigmoid(x: ArrayLike) -> Result:
    """Squash into (0, 1): `1 / (1 + exp(-x))`, arranged so that nothing overflows.

    Args:
        x: any shape.

    Returns:
        y in the shape of `x`, and `backward(dy)`, which gives `(dx,)`.

    >>> y, backward = sigmoid([0.0])
    >>> y, backward(np.ones(1))
    (array([0.5]), (array([0.25]),))
    """
    y = np.exp(-np.logaddexp(0, -f64(x)))
    return y, lambda dy: (dy * y * (1 - y),)


def silu(x: ArrayLike) -> Result:
    """`x * sigmoid(x)`, also called Swish. Its slope comes from the product rule.

    Args:
        x: any shape.

    Returns:
        y in the shape of `x`, and `backward(dy)`, which gives `(dx,)`.

    >>> y, backward = silu([0.0])
    >>> y, backward(np.ones(1))
    (array([0.]), (array([0.5]),))
    """
    x = f64(x)
    s, _ = sigmoid(x)
    return x * s, lambda dy: (dy * (s + x * s * (1 - s)),)


def gelu(x: ArrayLike, *, approximate: bool = False) -> Result:
    """`x` times the normal distribution function at `x`.

    Args:
        x: any shape.
        approximate: use GPT-2's tanh form.

    Returns:
        y in the shape of `x`, and `backward(dy)`, which gives `(dx,)`.

    >>> y, backward = gelu([0.0, 1.0])
    >>> y.round(2).tolist()
    [0.0, 0.84]
    """
    x = f64(x)
    if approximate:
        c = math.sqrt(2 / math.pi)
        t = np.tanh(c * (x + 0.044715 * x**3))
        share = (1 + t) / 2
        density = (1 - t**2) / 2 * c * (1 + 3 * 0.044715 * x**2)
    else:
        share = np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2
        density = np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)
    return x * share, lambda dy: (dy * (share + x * density),)


def softmax(x: ArrayLike, mask: ArrayLike = True) -> Result:
    """Probabilities over the last axis.

    Args:
        x: scores [..., n].
        mask: False at the entries that get no probability. A row with none left is all zeros.

    Returns:
        y [..., n], and `backward(dy)`, which gives `(dx,)`.

    >>> y, backward = softmax([1.0, 1.0, 9.0], mask=[True, True, False])
    >>> y.tolist()
    [0.5, 0.5, 0.0]
    """
    x = np.where(mask, f64(x), -np.inf)
    # Subtracting the largest entry changes no probability, and keeps exp from overflowing.
    weights = np.exp(x - x.max(axis=-1, keepdims=True, initial=np.finfo(float).min))
    total = weights.sum(axis=-1, keepdims=True)
    y = weights / np.where(total == 0, 1, total)

    def backward(dy: Array) -> tuple[Array]:
        # Raising x[i] raises y[i] by y[i], and lowers every y[j] by y[i] * y[j].
        return (y * dy - y * np.sum(y * dy, axis=-1, keepdims=True),)

    return y, backward
