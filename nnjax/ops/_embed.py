"""Table lookup."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nnjax.ops._common import indices


def embed(table: jax.Array, ids: ArrayLike) -> jax.Array:
    """The rows of table [size, width] at `ids`.

    An id outside the table raises if it comes from the host, and gives NaN on a device.

    >>> embed(jnp.eye(3), [2, 0]).tolist()
    [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    return jnp.take(table, indices(ids, table.shape[0], "Token id"), axis=0, mode="fill")
