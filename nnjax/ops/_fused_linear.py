"""The GPU kernel that `linear` and `linear_gelu` share, fitted to their arguments."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nnjax.ops.precision import factor_dtype, result_dtype


def fused(
    run: Callable[..., jax.Array],
    x: jax.Array,
    kernel: jax.Array,
    bias: Any,
    gate: Any = None,
    *,
    activation: str,
    precision: str,
    transposed: bool = False,
) -> jax.Array:
    """`activation(x @ kernel + bias) * gate`, in the dtype that XLA's implementation gives."""
    kernel = kernel.T if transposed else kernel
    dtype = result_dtype(x, precision, kernel, *([] if bias is None else [bias]))
    factors = factor_dtype(precision, jnp.result_type(x, kernel))
    shape = (*x.shape[:-1], kernel.shape[1])
    dtype = dtype if gate is None else jnp.result_type(dtype, gate)
    rows = jnp.asarray(x.reshape(-1, x.shape[-1]), dtype)
    shift = jnp.broadcast_to(0.0 if bias is None else bias, shape[-1:])
    gates = None if gate is None else jnp.reshape(gate, (-1, shape[-1]))
    return run(rows, jnp.asarray(kernel, dtype), shift, gates, activation, factors).reshape(shape)


def obstacle(
    x: Any, kernel: Any, bias: Any, gate: Any = None, transposed: bool = False, **_: Any
) -> str | None:
    """Why the kernel cannot take these shapes."""
    if len(kernel.shape) != 2 or (bias is not None and jnp.ndim(bias) > 1):
        return "it takes one matrix and one bias for all rows"
    outputs = kernel.shape[0 if transposed else 1]
    if gate is not None and jnp.shape(gate) != (*x.shape[:-1], outputs):
        return "it takes a gate in the shape of the result"
    return None if outputs else "it is empty"
