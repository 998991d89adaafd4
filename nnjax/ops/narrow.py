"""A weight stored in fewer bits for an accelerator, whose products read it as it lies."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Narrow:
    """Stands in for a float32 matrix in `ops.linear`, or for a table in `ops.embed`.

    int8 has one scale for each output, so that the scales multiply the product and no wide copy of
    the matrix is ever made. A table's outputs are its rows, as when it is also the head.
    """

    values: Any  # in the weight's own shape, as bfloat16 or int8
    scales: Any  # for int8, in float32, with an axis of 1 for the inputs; else None
    precision: str = field(metadata={"static": True})  # of the factors; the sums are float32
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def T(self) -> Self:
        return jax.tree.map(jnp.transpose, self)

    def rows(self, ids: jax.Array) -> jax.Array:
        """Of a table. An id past the last gives NaN."""
        values, scales = jax.tree.map(
            lambda x: jnp.take(x, ids, axis=0, mode="clip"), (self.values, self.scales)
        )
        found = values.astype(jnp.float32) * (1 if scales is None else scales)
        return jnp.where(ids[..., None] < len(self.values), found, jnp.nan)


@partial(jax.jit, static_argnums=(1, 2, 3))
def narrowed(weight: jax.Array, weight_format: str, is_table: bool, precision: str) -> Narrow:
    """Round a weight, or a stack of them. int8 maps each output's largest magnitude to 127."""
    if weight_format == "bf16":
        return Narrow(weight.astype(jnp.bfloat16), None, precision)
    largest = jnp.abs(weight).max(axis=-1 if is_table else -2, keepdims=True)
    scales = jnp.maximum(largest / 127, 1e-30)
    return Narrow(jnp.rint(weight / scales).astype(jnp.int8), scales, precision)
