"""One new query a row against a cache (Flash-Decoding: Dao et al., 2023).

One query makes too few programs to fill a GPU, so a row's keys are split among up to `rows` of
them, each reading `columns` keys at a time. The heads of a group share each read. No tile is read
past a row's length or before its window.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.attention import FEATURES, weigh_values
from pallas_kernels.launch import Launch
from pallas_kernels.pairwise import KEY, QUERY, Scoring
from pallas_kernels.program import Fold, Named, Program, Ref, View, tile
from pallas_kernels.spmd import BATCH, SHARED, Arrays, batch_or_shared
from pallas_kernels.visibility import Walk
from pallas_kernels.walker import Walker, by_name, operand_views

_HEADS = 64  # a group is fitted to a multiple of this, the rows of a product


def decode_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    spans: jax.Array,
    layer: jax.Array,
    scoring: Scoring,
    launch: Launch,
) -> jax.Array:
    """q [batch, heads, dim] against one layer of k and v [layers, batch, capacity, kv_heads, dim].

    `spans` [batch, 2] has each row's first key that `scoring` may leave visible, and its length.
    The kernel picks the layer itself, because slicing it out would copy it.
    """

    def in_groups(x: jax.Array) -> jax.Array:
        """A group's heads are a tile's rows, so they take the place of the queries."""
        return x if x.shape[1] == 1 else x.reshape(len(x), k.shape[3], -1, *x.shape[3:])

    inputs = ((q, spans), BATCH), ((k, v), (None, *BATCH)), (layer.reshape(1), SHARED)
    functions = scoring.map(in_groups), batch_or_shared(len(q))
    return launch.batchwise(partial(_split_and_join, launch), *inputs, functions, out=[BATCH])[0]


def _split_and_join(
    launch: Launch, rows: Arrays, cache: Arrays, layer: jax.Array, scoring: Scoring
) -> Arrays:
    q, spans = rows
    layers, batch, capacity, kv_heads, dim = cache[0].shape
    fit, columns = launch.program.fit, launch.tiles.columns
    spans, layer = spans.clip(0, capacity), layer.clip(0, layers - 1)

    def fit_cache(x: jax.Array) -> jax.Array:
        return fit(x, 1, 1, columns, 1, FEATURES)

    def fit_operand(x: jax.Array) -> jax.Array:
        sizes = {QUERY: _HEADS, KEY: columns}
        return fit(x, *(sizes.get(axis, 1) if size > 1 else 1 for axis, size in enumerate(x.shape)))

    if jax.eval_shape(fit_cache, cache[0]).shape != cache[0].shape:  # then copy just the one layer
        cache = tuple(fit_cache(x[layer]) for x in cache)
        layer = jnp.zeros_like(layer)
    grouped = q.reshape(batch, kv_heads, -1, dim).astype(cache[0].dtype)
    grouped = fit(grouped, 1, 1, _HEADS, FEATURES)
    scoring, *operands = by_name(scoring.map(fit_operand))

    splits = min(launch.tiles.rows, pl.cdiv(capacity, columns))
    group, features = q.shape[1] // kv_heads, grouped.shape[3]
    kept = group + group % 2  # 128 threads store two rows of 64 features at a time
    parts = jax.ShapeDtypeStruct((splits, batch, kv_heads, kept, features), jnp.float32)
    log_totals = jax.ShapeDtypeStruct((splits, *grouped.shape[:-1]), jnp.float32)
    grid = kv_heads, splits, batch
    run = launch.call(_decode_attention, grid, parts, log_totals, scoring=scoring)
    k, v = map(launch.program.by_heads, cache)
    outs, logs = run(grouped, k, v, spans[:, 0], spans[:, 1] - 1, layer, operands)

    outs, logs = outs[..., :group, :dim], logs[..., :group]
    shares = jnp.exp2(logs - logs.max(axis=0))
    out = jnp.sum(outs * (shares / shares.sum(axis=0))[..., None], axis=0)
    return (out.astype(q.dtype).reshape(q.shape),)


def _decode_attention(program: Program, *refs: Ref, scoring: Scoring) -> None:
    q, k, v, firsts, lasts, layers, (of_heads, of_keys), out, log_total = refs
    kv_head, split, row = program.index
    group, features = map(program.whole, q.shape[2:])
    size = jnp.int32(program.tiles.columns)
    length = lasts[row] + 1
    layer = layers[0]

    # This program's share of the row's tiles. Only the row's last one can be partly filled.
    first = jax.lax.div(firsts[row], size)
    end = pl.cdiv(length, size)
    share = pl.cdiv(end - first, jnp.int32(out.shape[0]))
    first += split * share
    steps = jnp.clip(end - first, 0, share)
    clean = 0 if scoring.mask else jnp.clip(jax.lax.div(length, size) - first, 0, steps)
    walk = Walk(clean, steps, lambda step: first + step)

    def first_key(step: jax.Array) -> jax.Array:
        return walk.tile(step) * size

    def walked(step: jax.Array) -> dict[str, View]:
        keys = tile(walk.tile(step), program.tiles.columns)
        at = layer, row, keys, *program.head(kv_head, q.shape[3])
        operands = operand_views(of_keys, (row, kv_head, keys))
        return {"k": View(k, *at), "v": View(v, *at)} | operands

    def compute(held: Named, fold: Fold) -> Arrays:
        def take(visit: Any, tiles: Named, step: jax.Array, carry: Any, masked: bool) -> Any:
            if masked:  # past the length a cache may hold NaN, which a weight of 0 would not hide
                tiles = tiles | {"v": program.first_rows(tiles["v"], length - first_key(step))}
            return visit(tiles, step, carry, masked)

        def fold_filled(visit: Any, carry: Any) -> Any:
            return fold(partial(take, visit), carry)

        return weigh_values(Walker(program, held, fold_filled, scoring, first_key))

    at = row, kv_head, group
    held = {"q": View(q, *at, features), "last": View(lasts, row)} | operand_views(of_heads, at)
    kept = program.whole(out.shape[3])
    results = View(out, split, row, kv_head, kept, features), View(log_total, split, *at)
    program.pipeline(compute, walk, held, walked, results)
