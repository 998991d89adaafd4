"""A step of attention over a cache: rotate the new queries and keys, store, and attend.

A token's slot is its position. But a layer with a window keeps a ring of slots, in which each new
token takes the place of one that has long left the window.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nnjax.native.inference import LARGEST_HEAD, library
from nnjax.ops import _blockwise
from nnjax.ops._attention import attention, describe, xla
from nnjax.ops._attention_functions import SoftCap
from nnjax.ops._decode_attention import decode_attention
from nnjax.ops.choice import Candidate, ForGradients, Implementation, Operation, Requested
from nnjax.ops.cpu import heads as cpu_heads
from nnjax.ops.kernel_timings import Work
from nnjax.ops.rope import Angles
from nnjax.ops.scoring import Rules
from nnjax.runtime.model_axis import split_along
from pallas_kernels.pairwise import Scoring
from pallas_kernels.target import current_target
from pallas_kernels.visibility import Visibility

_TILE = 128  # keys
RING_SLACK = 64  # slots beyond the window: so many tokens can be written ahead, or taken back


def ring_slots(window: int) -> int:
    """The size of the ring for a window. The native kernel reads it in blocks of the slack."""
    return (math.ceil(window / RING_SLACK) + 1) * RING_SLACK


class CacheView(NamedTuple):
    """Keys and values [layers, rows, capacity, kv_heads, dim], and the part that a step uses."""

    keys: jax.Array
    values: jax.Array
    layer: jax.Array | int
    rows: jax.Array | None  # [batch], if the batch is not all of them

    def write(self, slots: jax.Array, k: jax.Array, v: jax.Array) -> "CacheView":
        """A slot past the capacity is dropped. `dynamic_update_slice` would shift it."""
        rows = jnp.arange(slots.shape[0]) if self.rows is None else self.rows
        at = (self.layer, rows[:, None], slots)
        return self._replace(
            keys=by_head(self.keys.at[at].set(k.astype(self.keys.dtype), mode="drop")),
            values=by_head(self.values.at[at].set(v.astype(self.values.dtype), mode="drop")),
        )


def by_head(cache: jax.Array) -> jax.Array:
    """Keys or values [..., kv_heads, dim], of which each device of a model axis keeps its own."""
    return split_along(cache, -2, rows=None)


_SPLIT = Operation(
    {
        "plain": Candidate(cpu_heads.split_in_xla),
        "xla": Candidate(cpu_heads.split_in_xla),
        "native_training": ForGradients(cpu_heads.split, cpu_heads.obstacle),
    }
)


def split_and_rotate(
    qkv: jax.Array, heads: int, angles: Angles | None, implementation: Requested = "xla"
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Queries, keys and values from qkv [batch, time, heads + 2 * kv_heads, dim].

    Only `xla` gives the angles a gradient.
    """
    q, k, v = _SPLIT(Work("split_heads"), implementation, qkv, angles, heads=heads)
    # Along a model axis each device has them whole, and then keeps its own heads.
    q, k, v = (split_along(split_along(x, None), 2) for x in (q, k, v))
    return q, k, v


def cached_attention(
    qkv: jax.Array,
    stored: CacheView,
    positions: jax.Array,
    mask: jax.Array | None,
    *,
    angles: Angles | None,
    rules: Rules,
    on_weights: Callable[[jax.Array], jax.Array] | None,
    implementation: Implementation,
) -> tuple[jax.Array, CacheView]:
    """The heads [batch, time, heads, dim], and the cache with the real tokens added."""
    batch, time, _, dim = qkv.shape
    capacity, kv_heads = stored.keys.shape[2:4]
    is_ring = rules.window is not None and capacity == ring_slots(rules.window)
    last = positions if mask is None else jnp.where(mask, positions, -1)
    cap = rules.score_fn.cap if type(rules.score_fn) is SoftCap else 0
    ordinary = on_weights is None and rules.mask_fn is None and (cap or rules.score_fn is None)
    readable = qkv.dtype == jnp.float32 and stored.keys.dtype in (jnp.float32, jnp.bfloat16)
    fits = dim <= LARGEST_HEAD and readable
    if implementation.name == "native" and ordinary and fits:  # one CPU kernel does it all
        heads, keys, values = library().attention(
            qkv,
            angles,
            last,
            stored.layer,
            stored.keys,
            stored.values,
            stored.rows,
            tiles=implementation.threads,
            scale=rules.scale,
            window=rules.window,
            cap=cap,
            ring=is_ring,
        )
        return heads, stored._replace(keys=keys, values=values)

    q, k, v = split_and_rotate(qkv, qkv.shape[2] - 2 * kv_heads, angles)
    if is_ring:
        heads, stored = _over_ring(q, k, v, stored, last, rules, on_weights, implementation)
        return heads.astype(qkv.dtype), stored
    stored = stored.write(jnp.where(last < 0, capacity, last), k, v)
    if on_weights is None and _tiles_pay(q, capacity, implementation):
        seen, scoring = describe(q, stored.keys[0], True, rules, query_positions=positions)
        return _over_filled_tiles(q, stored, last.max() + 1, seen, scoring), stored

    k, v, layer, rows = stored
    if current_target().platform != "cpu":  # or the whole cache would be widened to match
        q = q.astype(k.dtype)
    if rows is not None:
        k = k[layer, rows][None]
        v = v[layer, rows][None]
        layer = 0
    if time == 1 and on_weights is None:
        lengths = jnp.broadcast_to(positions[:, 0] + 1, batch)
        heads = decode_attention(
            q, k, v, lengths, layer=layer, implementation=implementation, **vars(rules)
        )
    else:
        heads = attention(
            q,
            k[layer],
            v[layer],
            causal=True,
            implementation=implementation,
            query_positions=positions,
            on_weights=on_weights,
            **vars(rules),
        )
    return heads.astype(qkv.dtype), stored


def _over_ring(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    stored: CacheView,
    positions: jax.Array,
    rules: Rules,
    on_weights: Callable[[jax.Array], jax.Array] | None,
    implementation: Implementation,
) -> tuple[jax.Array, CacheView]:
    """`positions` [batch, time] are -1 at padding."""
    size, real = stored.keys.shape[2], positions >= 0
    rows = jnp.arange(len(q)) if stored.rows is None else stored.rows
    is_kept = real & (positions > positions.max(axis=1, keepdims=True) - size)
    written = stored.write(jnp.where(is_kept, positions % size, size), k, v)
    if current_target().platform != "cpu":
        q = q.astype(stored.keys.dtype)

    if q.shape[1] == 1 and on_weights is None:  # read where it lies
        keys, values, layer, _ = written
        if stored.rows is not None:
            keys = keys[layer, rows][None]
            values = values[layer, rows][None]
            layer = 0
        by_slot = _by_slot(rules, positions[:, 0].clip(0), size)
        filled = jnp.clip(positions[:, 0] + 1, 1, size)
        options: dict[str, Any] = {"layer": layer, "implementation": implementation} | vars(by_slot)
        return decode_attention(q, keys, values, filled, **options), written

    # Many tokens could overwrite what the first of them sees, so they follow a copy of its window.
    first = jnp.where(real, positions, 2**30).min(axis=1, keepdims=True)
    before = first + jnp.arange(-(rules.window or 0), 0)  # [batch, window]
    k, v = (
        jnp.concatenate([old[stored.layer, rows[:, None], before % size], new.astype(old.dtype)], 1)
        for old, new in ((stored.keys, k), (stored.values, v))
    )
    heads = attention(
        q,
        k,
        v,
        causal=True,
        key_mask=jnp.hstack([(before >= 0) & real.any(axis=1, keepdims=True), real]),
        implementation=implementation,
        positions=(positions, jnp.hstack([before, positions])),
        on_weights=on_weights,
        **vars(rules),
    )
    return heads, written


def _by_slot(rules: Rules, positions: jax.Array, size: int) -> Rules:
    """The same rules for a ring's slots, where each row's one query is at `positions` [batch]."""

    def indices(batch: jax.Array, slot: jax.Array) -> tuple[jax.Array, jax.Array]:
        query = positions[batch]
        return query, query - (query - slot) % size

    def mask_fn(batch: jax.Array, head: jax.Array, _: Any, slot: jax.Array) -> jax.Array:
        query, key = indices(batch, slot)
        near = query - key < (rules.window or 0)
        return near & rules.mask_fn(batch, head, query, key) if rules.mask_fn else near

    def score_fn(score: Any, batch: jax.Array, head: jax.Array, _: Any, slot: jax.Array) -> Any:
        assert rules.score_fn
        return rules.score_fn(score, batch, head, *indices(batch, slot))

    return replace(rules, window=None, mask_fn=mask_fn, score_fn=rules.score_fn and score_fn)


def _tiles_pay(q: jax.Array, capacity: int, implementation: Implementation) -> bool:
    """A GPU's kernels stop at a row's length by themselves, and it waits at each turn of a loop."""
    if current_target().is_gpu or any(map(jax.export.is_symbolic_dim, (*q.shape, capacity))):
        return False
    return implementation.name in ("auto", "xla", "native") and capacity > 2 * _TILE


@jax.custom_jvp
def _over_filled_tiles(
    q: jax.Array, stored: CacheView, filled: jax.Array, seen: Visibility, scoring: Scoring
) -> jax.Array:
    """Attention in XLA that reads only the first `filled` slots, where they lie."""
    capacity = stored.keys.shape[2]

    def read(cache: jax.Array, start: jax.Array) -> jax.Array:
        def of_row(row: jax.Array) -> jax.Array:
            at = [jnp.asarray(index, jnp.int32) for index in (stored.layer, row, start, 0, 0)]
            return jax.lax.dynamic_slice(cache, at, (1, 1, _TILE, *cache.shape[3:]))[0, 0]

        return jax.vmap(of_row)(jnp.arange(len(q)) if stored.rows is None else stored.rows)

    def tile(start: jax.Array) -> tuple[jax.Array, jax.Array]:
        return read(stored.keys, start), read(stored.values, start)

    return _blockwise.over_cache(q, tile, _TILE, filled, capacity, seen, scoring)


@_over_filled_tiles.defjvp
def _over_filled_tiles_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """A loop of unknown length cannot be run backwards, so derivatives read the whole cache."""

    def whole(q: jax.Array, stored: CacheView, _: Any, *masks: Any) -> jax.Array:
        k, v, layer, rows = stored
        at = (layer, slice(None) if rows is None else rows)
        return xla(q, k[at], v[at], *masks)

    return jax.jvp(whole, primals, tangents)
