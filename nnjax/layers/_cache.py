"""The keys and values of the tokens that a decoder has already read."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVCache:
    """Each row's real tokens, packed from slot 0, so that a token's slot is its position.

    For a model whose blocks are a list, `keys` and `values` are lists too, of one layer each.
    """

    keys: Any  # [layers, batch, capacity, kv_heads, dim]
    values: Any  # the same shape
    lengths: jax.Array  # [batch], the filled slots of each row
    rows: jax.Array | None = None  # [batch], if the batch is only these rows of a larger cache

    @property
    def capacity(self) -> int:
        """The most tokens that a row holds."""
        return jax.tree.leaves(self.keys)[0].shape[2]

    def write(self, layer: jax.Array | int, slots: jax.Array, k: jax.Array, v: jax.Array) -> Self:
        """Store k, v [batch, time, kv_heads, dim] at slots [batch, time].

        A slot past the capacity is dropped: `dynamic_update_slice` would shift it onto real ones.
        """
        rows = jnp.arange(slots.shape[0]) if self.rows is None else self.rows
        at = (layer, rows[:, None], slots)
        return replace(
            self,
            keys=self.keys.at[at].set(k.astype(self.keys.dtype), mode="drop"),
            values=self.values.at[at].set(v.astype(self.values.dtype), mode="drop"),
        )
