"""Which keys each query sees, in memory linear in the lengths, and which tiles that leaves."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import intervals
from pallas_kernels.pairwise import Scoring

HIDDEN = -(2**31)  # the id of a key that no query sees
Carry = TypeVar("Carry")


def across(x: jax.Array, like: jax.Array, axis: int = -2) -> jax.Array:
    """Repeat a value for each row (or with `axis=-1`, each column) over a tile."""
    kept = [*range(like.ndim - 2), like.ndim + axis]
    return jax.lax.broadcast_in_dim(x, like.shape, kept)


class Visibility(NamedTuple):
    """Query `i` sees key `j` if `j <= last[i]` and, where there are ids, their ids are equal.

    That covers causal masks, caches, padding and packed sequences. All three are int32, and
    `last` may have one row for the whole batch.
    """

    last: Any  # [batch, queries], below the number of keys
    query_ids: Any = None  # [batch, queries]
    key_ids: Any = None  # [batch, keys]

    def shows(self, keys: jax.Array) -> jax.Array:
        """The mask, where each field has been spread to the shape of `keys`, each entry's key."""
        visible = keys <= self.last
        return visible if self.key_ids is None else visible & (self.query_ids == self.key_ids)

    def whole(self, keys: int, start: jax.Array | int = 0) -> jax.Array:
        """The mask [batch or 1, queries, keys], for consecutive keys from `start`."""
        batch = (self.last if self.key_ids is None else self.key_ids).shape[0]
        shape = (batch, self.last.shape[1], keys)
        index = start + jax.lax.broadcasted_iota(jnp.int32, shape, 2)
        fields = zip(self, (-2, -2, -1), strict=True)
        spread = Visibility(*(across(x, index, axis) for x, axis in fields if x is not None))
        return spread.shows(index)


def visible_pairs(seen: Visibility, scoring: Scoring, keys: int) -> jax.Array:
    """All the masks together: [batch or 1, heads or 1, queries, keys]."""
    visible = seen.whole(keys)[:, None]
    return visible & scoring.mask() if scoring.mask else visible


class Walk(NamedTuple):
    """The tiles that one row or column of tiles must visit, listed in the table that `plan` made.

    The list starts with the `clean` tiles, which hide nothing and need no mask.
    """

    clean: Any
    steps: Any
    tile: Callable[[jax.Array], jax.Array]  # the one to visit at a step

    @classmethod
    def read(cls, walks: Any, row: jax.Array | int, held: jax.Array) -> Self:
        """From the table, or from a kernel's reference to it."""
        return cls(
            walks[row, held, 0], walks[row, held, 1], lambda step: walks[row, held, 2 + step]
        )

    @classmethod
    def straight(cls, steps: int) -> Self:
        """Over consecutive tiles, with no mask."""
        return cls(steps, steps, lambda step: step)

    @property
    def stretches(self) -> list[tuple[Any, Any, bool]]:
        """The first step, the end and whether to mask, for each stretch that may have a step."""
        both = (0, self.clean, False), (self.clean, self.steps, True)
        return [(a, b, masked) for a, b, masked in both if not (isinstance(b, int) and a == b)]

    def fold(self, visit: Callable[..., Carry], carry: Any) -> Carry:
        """Apply `visit(step, carry, masked)` at each step."""
        for start, stop, masked in self.stretches:
            body = partial(visit, masked=masked)
            carry = jax.lax.fori_loop(jnp.int32(start), jnp.int32(stop), body, carry)
        return carry


class Route(NamedTuple):
    """What one pass over the tiles needs. Every array has a row for each of the batch."""

    seen: Visibility  # lengthened to whole tiles
    walks: jax.Array  # [batch, held tiles, 2 + walked tiles]: each held tile's `Walk`


def plan(
    seen: Visibility,
    scoring: Scoring,
    batch: int,
    keys: int,
    tile: tuple[int, int],
    *,
    by_key: bool = False,
    together: bool = False,
) -> Route:
    """The route for tiles of (held, walked) positions: queries and keys, or `by_key` the reverse.

    Only each tile's extremes are compared, so a walk may hold a tile that turns out hidden, but
    never misses one. A mask that is known while tracing is planned then, and costs no launches.
    With `together`, every row gets the same walks, which cover those of all.
    """
    xp: Any = jnp if scoring.mask or any(isinstance(x, jax.Array) for x in seen) else np
    queries_each, keys_each = tile[::-1] if by_key else tile

    def pad(x: Any, length: int, size: int) -> Any:
        """With copies of the last entry, which add no tile to a walk."""
        if x is None:
            return None
        missing = length + -length % size - x.shape[1]
        if not missing:
            return x
        return xp.concatenate([x, xp.broadcast_to(x[:, -1:], (len(x), missing))], axis=1)

    def extremes(x: Any, size: int, axis: int) -> tuple[Any, Any]:
        tiles = x.reshape(len(x), -1, size)
        return xp.expand_dims(tiles.min(-1), axis), xp.expand_dims(tiles.max(-1), axis)

    last, query_ids = (pad(x, seen.last.shape[1], queries_each) for x in seen[:2])
    if scoring.score:  # which could overflow for the queries past the end, so they see nothing
        last = xp.where(np.arange(last.shape[1]) < seen.last.shape[1], last, np.int32(-1))
    seen = Visibility(last, query_ids, pad(seen.key_ids, keys, keys_each))
    starts = xp.arange(0, keys, keys_each, dtype=np.int32)
    nearest, furthest = extremes(seen.last, queries_each, 2)
    needed, clean = starts <= furthest, starts + keys_each - 1 <= nearest  # [batch, query, key]
    if seen.key_ids is not None:
        query_low, query_high = extremes(seen.query_ids, queries_each, 2)
        key_low, key_high = extremes(seen.key_ids, keys_each, 1)
        needed = needed & (key_low <= query_high) & (query_low <= key_high)
        clean = clean & (key_high <= query_low) & (query_high <= key_low)
    if scoring.mask:
        some, every = intervals.bounds(scoring.mask, queries_each, keys_each)
        within = np.s_[:, : needed.shape[1], : needed.shape[2]]
        needed, clean = needed & some[within], clean & every[within]
    if together:
        needed = needed.any(0, keepdims=True)
        clean = clean.all(0, keepdims=True)
    if by_key:
        needed, clean = needed.swapaxes(1, 2), clean.swapaxes(1, 2)

    order = xp.argsort(xp.where(clean, 0, xp.where(needed, 1, 2)), axis=-1, stable=True)
    counts = xp.stack([clean.sum(-1), needed.sum(-1)], axis=-1)
    route = Route(seen, xp.concatenate([counts, order], axis=-1).astype(np.int32))
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (batch, *x.shape[1:])), route)
