"""Convolution and pooling of images [batch, height, width, channels].

`nnjax.reference` has the same operations as explicit loops.
"""

from typing import Any

import jax
import jax.numpy as jnp

from nnjax._checks import check_int
from nnjax.errors import InputError
from nnjax.ops.common import widen


def conv2d(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None = None,
    *,
    stride: int = 1,
    padding: int = 0,
) -> jax.Array:
    """Slide a kernel over images.

    Args:
        x: [batch, height, width, channels].
        kernel: [height, width, channels, outputs].
        bias: [outputs].
        stride: the pixels between two positions of the kernel.
        padding: the zeros to add along each edge.

    Returns:
        [batch, height, width, outputs], with a pixel for each position.

    >>> conv2d(jnp.ones((5, 8, 8, 1)), jnp.ones((3, 3, 1, 4)), padding=1).shape
    (5, 8, 8, 4)
    """
    check_int("padding", padding, low=0)
    if x.ndim != 4 or kernel.ndim != 4 or x.shape[3] != kernel.shape[2]:
        raise InputError(
            "conv2d expects x [batch, height, width, channels] and kernel [height, width, "
            f"channels, outputs]; got {list(x.shape)} and {list(kernel.shape)}."
        )
    _check_window(x, kernel.shape[:2], stride, padding)
    dtype = jnp.result_type(x, kernel)
    y = jax.lax.conv_general_dilated(
        jnp.asarray(x, dtype),
        jnp.asarray(kernel, dtype),
        (stride, stride),
        [(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return y if bias is None else y + bias


def max_pool(x: jax.Array, *, size: int = 2, stride: int | None = None) -> jax.Array:
    """The largest value of each window.

    Args:
        x: [batch, height, width, channels].
        size: a window's side.
        stride: the pixels between two windows. By default it is `size`, so they do not overlap.

    Returns:
        [batch, height, width, channels], with a pixel for each window.

    >>> max_pool(jnp.arange(4.0).reshape(1, 2, 2, 1)).item()
    3.0
    """
    return _pool(x, -jnp.inf, jax.lax.max, size, stride)


def average_pool(x: jax.Array, *, size: int = 2, stride: int | None = None) -> jax.Array:
    """The mean of each window.

    Args:
        x, size, stride: as in `max_pool`.

    Returns:
        [batch, height, width, channels], with a pixel for each window.

    >>> average_pool(jnp.arange(4.0).reshape(1, 2, 2, 1)).item()
    1.5
    """
    return (_pool(widen(x), 0.0, jax.lax.add, size, stride) / size**2).astype(x.dtype)


def _pool(x: jax.Array, start: float, join: Any, size: int, stride: int | None) -> jax.Array:
    check_int("size", size)
    if x.ndim != 4 or not jnp.issubdtype(x.dtype, jnp.floating):
        raise InputError(
            "Pooling expects floats [batch, height, width, channels], "
            f"got {x.dtype}{list(x.shape)}."
        )
    step = size if stride is None else stride
    _check_window(x, (size, size), step)
    return jax.lax.reduce_window(x, start, join, (1, size, size, 1), (1, step, step, 1), "VALID")


def _check_window(x: jax.Array, window: tuple[int, ...], stride: int, padding: int = 0) -> None:
    check_int("stride", stride)
    if any(side + 2 * padding < n for side, n in zip(x.shape[1:3], window, strict=True)):
        raise InputError(
            f"A window of {list(window)} does not fit in images of {list(x.shape[1:3])}."
        )
