"""What the operations share: activations, the working precision, safe indices, and their size."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nnjax._arrays import check_ids
from nnjax.errors import InputError
from nnjax.ops.kernel_timings import Work

# The functions that may follow a linear map.
ELEMENTWISE: dict[str, Callable[[jax.Array], jax.Array]] = {
    "identity": lambda x: x,
    "relu": jax.nn.relu,
    "relu_squared": lambda x: jax.nn.relu(x) ** 2,
    "silu": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
}


def by_rows(op: str, x: Any, variant: str = "") -> Work:
    """The work of an operation on each vector along the last axis of `x`."""
    return Work(op, jnp.result_type(x).name, x.shape[-1], math.prod(x.shape[:-1]), variant)


def wide_dtype(x: jax.Array) -> Any:
    """float32, or float64 for float64: the dtype in which sums over `x` are safe."""
    return jnp.promote_types(x.dtype, jnp.float32)


def widen(x: jax.Array) -> jax.Array:
    """`x` in its `wide_dtype`."""
    return x.astype(wide_dtype(x))


def normalize(x: jax.Array, epsilon: float, center: bool) -> jax.Array:
    """The definition of RMSNorm, and with `center` of LayerNorm, before any scale."""
    if center:
        x = x - jnp.mean(x, axis=-1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)


def is_float32(x: Any, shape: tuple[int, ...]) -> bool:
    """Whether a native kernel can take `x` for an operand of this shape."""
    return jnp.shape(x) == shape and jnp.result_type(x) == jnp.float32


def check_integers(name: str, value: Any, *shapes: tuple[int, ...]) -> jax.Array:
    """`value` as int32, if it holds integers in one of the shapes."""
    array = jnp.asarray(value)
    if array.shape not in shapes or not jnp.issubdtype(array.dtype, jnp.integer):
        raise InputError(
            f"{name} must be integers of shape {list(shapes[0])}; "
            f"got {array.dtype}{list(array.shape)}."
        )
    return array.astype(jnp.int32)


def indices(ids: Any, size: int, what: str, hint: str = "") -> jax.Array:
    """Ids for a gather with `mode="fill"`, which must not wrap or clamp silently.

    Ids from the host are checked here. Ids on a device cannot be read without a transfer, so a
    negative one is moved past the end, where the gather yields NaN.
    """
    if not isinstance(ids, jax.Array):
        return jnp.asarray(check_ids(ids, size, what, hint), jnp.int32)
    if jnp.issubdtype(ids.dtype, jnp.integer):
        ids = ids.astype(jnp.int32)  # `size` may not fit in a narrower type
    return jnp.where(ids < 0, size, ids)
