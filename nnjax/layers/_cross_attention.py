"""Attention from one sequence to another."""

from dataclasses import KW_ONLY, dataclass

import jax
import jax.numpy as jnp

from nnjax import ops
from nnjax._tree import Params
from nnjax.layers._linear import Linear
from nnjax.layers.probes import NO_PROBE, Probe
from nnjax.ops.choice import Requested, inherit

Memory = tuple[jax.Array, jax.Array]  # keys and values, each [batch, source, heads, dim]


@dataclass(frozen=True)
class CrossAttention:
    """Queries from `x`, keys and values from a source, which `remember` projects once."""

    width: int
    heads: int
    _: KW_ONLY
    precision: str = "f32"
    implementation: Requested = "auto"

    def init(self, key: jax.Array) -> Params:
        query, key_value, out = jax.random.split(key, 3)
        return {
            "query": self._linear(1).init(query),
            "key_value": self._linear(2).init(key_value),
            "out": self._linear(1).init(out),
        }

    def remember(self, params: Params, source: jax.Array) -> Memory:
        """The keys and values of source [batch, time, width]."""
        keys, values = jnp.split(self._linear(2).apply(params["key_value"], source), 2, axis=-1)
        return self._heads(keys), self._heads(values)

    def apply(
        self,
        params: Params,
        x: jax.Array,
        memory: Memory,
        *,
        key: jax.Array | None = None,
        mask: jax.Array | None = None,
        probe: Probe = NO_PROBE,
    ) -> jax.Array:
        """Mix the source into x [batch, time, width]. `mask` is False at the source's padding."""
        heads = ops.attention(
            self._queries(params, x),
            *memory,
            key_mask=mask,
            implementation=inherit(self.implementation),
            on_weights=probe.hook("weights"),
        )
        return self._linear(1).apply(params["out"], probe("heads", heads).reshape(x.shape))

    def weights(
        self, params: Params, x: jax.Array, memory: Memory, *, mask: jax.Array | None = None
    ) -> jax.Array:
        """Where `apply` looks: [batch, heads, time, source]."""
        q = self._queries(params, x)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, memory[0]) * q.shape[-1] ** -0.5
        return ops.softmax(scores, None if mask is None else mask[:, None, None])

    def _queries(self, params: Params, x: jax.Array) -> jax.Array:
        return self._heads(self._linear(1).apply(params["query"], x))

    def _heads(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:2], self.heads, -1)

    def _linear(self, parts: int) -> Linear:
        return Linear(
            self.width,
            parts * self.width,
            precision=self.precision,
            implementation=self.implementation,
        )
