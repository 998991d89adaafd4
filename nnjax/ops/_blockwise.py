"""Long attention in XLA, a tile of scores at a time, so that memory grows with the length.

It is the kernels' algorithm with XLA's loops, and skips the tiles that the whole batch hides.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.export
import jax.numpy as jnp

from nnjax.ops.common import wide_dtype
from pallas_kernels import flash
from pallas_kernels.launch import Tiles
from pallas_kernels.pairwise import KEY, QUERY, Pairwise, Scoring
from pallas_kernels.spmd import Arrays
from pallas_kernels.target import current_target
from pallas_kernels.visibility import Route, Visibility, Walk, across

_TILE, _GPU_TILE = 256, 1024
_TILED_FROM = 1024**2  # scores for each head; from here causal tiles are also faster on a CPU
_DOUBLED_FROM = 4096  # tokens; larger tiles then cost a CPU less, unless a mask would skip more
_MOST_GPU_SCORES = 2**26  # in all; a GPU waits at each turn of a loop, so small work stays whole


def tile_size(q: tuple[int, ...], keys: int, sparse: bool) -> int | None:
    """The side of a tile for queries of shape `q`, or None where all scores at once are better."""
    batch, queries, heads, _ = q
    if any(map(jax.export.is_symbolic_dim, (batch, queries, keys))):
        return None
    if min(queries, keys) < _TILE or queries * keys < _TILED_FROM:
        return None
    if not current_target().is_gpu:
        return _TILE if sparse or min(queries, keys) < _DOUBLED_FROM else 2 * _TILE
    if batch * heads * queries * keys <= _MOST_GPU_SCORES:
        return None
    return _GPU_TILE if min(queries, keys) > _GPU_TILE else _GPU_TILE // 2


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, seen: Visibility, scoring: Scoring, size: int
) -> jax.Array:
    """As `ops.attention`, in tiles of `size` queries by `size` keys."""
    dtype = jnp.result_type(q, k, v) if current_target().is_gpu else wide_dtype(q)

    def pad(x: jax.Array) -> jax.Array:
        return jnp.pad(x.astype(dtype), ((0, 0), (0, -x.shape[1] % size), (0, 0), (0, 0)))

    passes = flash.Passes(partial(forward, size), partial(backward, size))
    qkv = pad(q), pad(k), pad(v)
    out = flash.attend(passes, Tiles(size, size), qkv, seen, scoring, together=True)
    return out[:, : q.shape[1]].astype(q.dtype)


def to_scores(
    products: jax.Array, score: Pairwise | None, visible: jax.Array, heads: int
) -> jax.Array:
    """Products [batch, kv_heads, group * queries, keys] through the function and the mask.

    `visible` is [batch or 1, heads or 1, queries, keys]. Hidden scores are -inf.
    """
    batch, kv_heads, _, keys = products.shape
    if score or visible.shape[1] != 1:
        scores = products.reshape(batch, heads, -1, keys)
        scores = rescore(score, scores, visible) if score else scores
        return jnp.where(visible, scores, -jnp.inf).reshape(products.shape)
    # Adding the mask, rather than selecting by it, leaves the backward pass nothing to do.
    return products + jnp.tile(jnp.where(visible, 0.0, -jnp.inf), (1, 1, heads // kv_heads, 1))


def rescore(score: Pairwise, scores: jax.Array, visible: jax.Array) -> jax.Array:
    """The function may be NaN at hidden pairs, and the `where` keeps that out of the gradient."""
    return jnp.broadcast_to(score(jnp.where(visible, scores, 0)), scores.shape)


def forward(
    size: int, q: jax.Array, k: jax.Array, v: jax.Array, scoring: Scoring, route: Route
) -> Arrays:
    """As in `flash.Passes`, with one walk for the whole batch."""
    qs, ks, vs = (_cut(x, size, k.shape[2]) for x in (q, k, v))
    scores_of = partial(_scores, size, q.shape[2], route.seen)

    def for_queries(i: jax.Array) -> Arrays:
        walk = Walk.read(route.walks, 0, i)

        def visit(step: jax.Array, carry: Arrays) -> Arrays:
            weighted, peak, total = carry
            j = walk.tile(step)
            scores = scores_of(i, j, _dot("qd,kd->qk", qs[i], ks[j]), scoring)
            weights, shrink, peak, total = flash.fold_in(
                scores, scoring.remaining_scale, peak, total
            )
            added = _dot("qk,kd->qd", weights, vs[j])
            return weighted * across(shrink, weighted) + added, peak, total

        zeros = jnp.zeros_like(qs[0], wide_dtype(q))
        start = zeros, zeros[..., 0] + flash.LOWEST, zeros[..., 0]
        return flash.normalize(*jax.lax.fori_loop(0, walk.steps, visit, start))

    outs, log_totals = jax.lax.map(for_queries, jnp.arange(len(qs)))
    log_total = _join(log_totals[..., None], size)[..., 0].swapaxes(1, 2)
    return _join(outs, size).astype(q.dtype), log_total


def over_cache(
    q: jax.Array,
    read: Callable[[jax.Array], Arrays],
    size: int,
    filled: jax.Array,
    capacity: int,
    seen: Visibility,
    scoring: Scoring,
) -> jax.Array:
    """The forward pass of a few queries, over the first `filled` of `capacity` keys.

    `read(start)` gives `size` keys and their values, each [batch, size, kv_heads, dim].
    """
    queries, heads = q.shape[1:3]
    kv_heads = jax.eval_shape(read, 0)[0].shape[2]
    qs = _cut(q, queries, kv_heads)[0].astype(wide_dtype(q))

    def visit(step: jax.Array, carry: Arrays) -> Arrays:
        weighted, peak, total = carry
        start = jnp.minimum(step * size, capacity - size)  # the last tile may overlap
        k, v = (x.swapaxes(1, 2).astype(qs.dtype) for x in read(start))
        here = scoring.map(lambda x: _part(x, start, size, KEY))
        unread = start + jnp.arange(size) >= step * size
        visible = seen.whole(size, start)[:, None] & unread
        scores = _scored(_dot("qd,kd->qk", qs, k), here, visible, heads)
        weights, shrink, peak, total = flash.fold_in(scores, scoring.remaining_scale, peak, total)
        return weighted * across(shrink, weighted) + _dot("qk,kd->qd", weights, v), peak, total

    zeros = jnp.zeros_like(qs)
    start = zeros, zeros[..., 0] + flash.LOWEST, zeros[..., 0]
    blocks = (filled + size - 1) // size
    out, _ = flash.normalize(*jax.lax.fori_loop(0, blocks, visit, start))
    return _join(out[None], queries).astype(q.dtype)


def backward(size: int, *inputs: Any) -> tuple[Any, ...]:
    """As in `flash.Passes`. It also sums the gradients of a score function's arrays."""
    q, k, v, scoring, (route, _), dout, *by_query = inputs
    kv_heads = k.shape[2]
    scores_of = partial(_scores, size, q.shape[2], route.seen)
    qs, ks, vs, douts = (_cut(x, size, kv_heads) for x in (q, k, v, dout))
    log_totals, deltas = (_cut(x.swapaxes(1, 2)[..., None], size, kv_heads) for x in by_query)
    operands = scoring.score.operands if scoring.score and scoring.score.learned else ()
    learned = {n: x for n, x in enumerate(operands) if jnp.issubdtype(x.dtype, jnp.floating)}

    def using(floats: dict[int, Any], others: Scoring) -> Scoring:
        if not (floats and others.score):
            return others
        new = tuple(floats.get(n, x) for n, x in enumerate(others.score.operands))
        return replace(others, score=replace(others.score, operands=new))

    def for_queries(sums: Any, i: jax.Array) -> tuple[Any, jax.Array]:
        walk = Walk.read(route.walks, 0, i)
        # The gradients of k and v are summed transposed: XLA's fast CPU product cannot transpose
        # its left factor, and these two are far smaller than a tile of scores.
        q_transposed, dout_transposed = qs[i].swapaxes(2, 3), douts[i].swapaxes(2, 3)

        def visit(step: jax.Array, carry: Any) -> Any:
            dq, dk, dv, dlearned = carry
            j = walk.tile(step)
            scores, pull_back = jax.vjp(
                lambda products, floats: scores_of(i, j, products, using(floats, scoring)),
                _dot("qd,kd->qk", qs[i], ks[j]),
                learned,
            )
            weights = flash.recompute(scores, scoring.remaining_scale, log_totals[i])
            dscores = weights * (_dot("qd,kd->qk", douts[i], vs[j]) - deltas[i])
            dproducts, dfloats = pull_back(dscores)
            dq += _dot("qk,kd->qd", dproducts, ks[j])
            dk = _add_at(dk, j, _dot("dq,qk->dk", q_transposed, dproducts.astype(q.dtype)))
            dv = _add_at(dv, j, _dot("dq,qk->dk", dout_transposed, weights.astype(q.dtype)))
            return dq, dk, dv, jax.tree.map(jnp.add, dlearned, dfloats)

        start = jnp.zeros_like(qs[0], wide_dtype(q)), *sums
        dq, *sums = jax.lax.fori_loop(0, walk.steps, visit, start)
        return tuple(sums), dq

    zeros = jnp.zeros_like(ks.swapaxes(3, 4), wide_dtype(q))
    start = zeros, zeros, {n: jnp.zeros_like(x, wide_dtype(x)) for n, x in learned.items()}
    (dk, dv, dlearned), dq = jax.lax.scan(for_queries, start, jnp.arange(len(qs)))
    scale = scoring.remaining_scale
    gradients = dq * scale, dk.swapaxes(3, 4) * scale, dv.swapaxes(3, 4)
    dlearned = {n: x.astype(learned[n].dtype) for n, x in dlearned.items()}
    dscoring = using(dlearned, scoring.map(lambda _: None))
    return *(_join(x, size).astype(q.dtype) for x in gradients), dscoring


def _cut(x: jax.Array, size: int, kv_heads: int) -> jax.Array:
    """[batch, time, heads, dim] to [tiles, batch, kv_heads, group * size, dim]."""
    batch, time, heads, dim = x.shape
    tiles = x.reshape(batch, time // size, size, heads, dim).transpose(1, 0, 3, 2, 4)
    return tiles.reshape(time // size, batch, kv_heads, -1, dim)


def _join(tiles: jax.Array, size: int) -> jax.Array:
    count, batch, *_, dim = tiles.shape
    x = tiles.reshape(count, batch, -1, size, dim).transpose(1, 0, 3, 2, 4)
    return x.reshape(batch, count * size, -1, dim)


def _scores(
    size: int,
    heads: int,
    seen: Visibility,
    i: jax.Array,
    j: jax.Array,
    products: jax.Array,
    scoring: Scoring,
) -> jax.Array:
    """Of tile `i` of the queries and `j` of the keys, before `scoring.remaining_scale`."""
    here = scoring.map(lambda x: _part(_part(x, i * size, size, QUERY), j * size, size, KEY))
    tiles = zip(seen, (i, i, j), strict=True)
    seen = Visibility(*(_part(x, tile * size, size, 1) for x, tile in tiles))
    return _scored(products, here, seen.whole(size, j * size)[:, None], heads)


def _scored(products: jax.Array, here: Scoring, visible: jax.Array, heads: int) -> jax.Array:
    visible = visible & here.mask() if here.mask else visible
    return to_scores(products * here.scale if here.score else products, here.score, visible, heads)


def _part(x: jax.Array, start: jax.Array, size: int, axis: int) -> jax.Array:
    varies = x is not None and x.shape[axis] > 1
    return jax.lax.dynamic_slice_in_dim(x, start, size, axis) if varies else x


def _dot(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    spec = "bh" + spec.replace(",", ",bh").replace("->", "->bh")
    return jnp.einsum(spec, a.astype(b.dtype), b, preferred_element_type=wide_dtype(b))


def _add_at(tiles: jax.Array, j: jax.Array, tile: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(tiles, tiles[j] + tile, j, 0)
