"""One new query a row against a cache (Flash-Decoding: Dao et al., 2023).

One query makes too few programs to fill a GPU, so a row's keys are split among up to `rows` of
them, each reading `columns` keys at a time. The heads of a group share each read. Nothing past a
row's length is read.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels import flash
from pallas_kernels.launch import Launch, Tiles, power_of_two
from pallas_kernels.spmd import BATCH, SHARED, Arrays, batchwise
from pallas_kernels.triton._backend import (
    SMALLEST_FACTOR,
    Ref,
    call,
    dot,
    load,
    loop,
    positions,
    store,
    tile,
)


def tilings(dim: int, dtype: Any) -> list[Tiles]:
    """For heads of `dim` features."""
    keys = 16384 // (power_of_two(dim, 64) * jnp.dtype(dtype).itemsize)
    return [Tiles(16, keys), Tiles(4, keys, stages=3), Tiles(64, keys)]


def decode_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array, layer: jax.Array, launch: Launch
) -> jax.Array:
    """q [batch, heads, dim] against one layer of k and v [layers, batch, capacity, kv_heads, dim].

    The kernel picks the layer itself, because slicing it out would copy it.
    """
    operands = ((q, lengths), BATCH), ((k, v), (None, *BATCH)), (layer.reshape(1), SHARED)
    return batchwise(partial(_split_and_join, launch), *operands, out=[BATCH])[0]


def _split_and_join(launch: Launch, rows: Arrays, cache: Arrays, layer: jax.Array) -> Arrays:
    (q, lengths), (_, batch, capacity, kv_heads, dim) = rows, cache[0].shape
    splits = min(launch.tiles.rows, pl.cdiv(capacity, launch.tiles.columns))
    grouped = q.reshape(batch, kv_heads, -1, dim)
    parts = jax.ShapeDtypeStruct((splits, *grouped.shape), jnp.float32)
    log_totals = jax.ShapeDtypeStruct(parts.shape[:-1], jnp.float32)
    run = call(_decode_attention, launch, (kv_heads, splits, batch), parts, log_totals)
    outs, logs = run(grouped, *cache, lengths.clip(0, capacity), layer.clip(0, len(cache[0]) - 1))
    shares = jnp.exp2(logs - logs.max(axis=0))
    out = jnp.sum(outs * (shares / shares.sum(axis=0))[..., None], axis=0)
    return (out.astype(q.dtype).reshape(q.shape),)


def _decode_attention(
    tiles: Tiles, q: Ref, k: Ref, v: Ref, lengths: Ref, layers: Ref, out: Ref, log_total: Ref
) -> None:
    kv_head, split, row = map(pl.program_id, range(3))
    group, features = (tile(0, power_of_two(size, SMALLEST_FACTOR)) for size in q.shape[2:])
    q_tile, length, layer = load(q, row, kv_head, group, features), lengths[row], layers[0]
    filled = pl.cdiv(length, jnp.int32(tiles.columns))
    share = pl.cdiv(filled, jnp.int32(out.shape[0]))

    def visit(step: jax.Array, carry: Arrays) -> Arrays:
        weighted, peak, total = carry
        keys = tile(split * share + step, tiles.columns)
        real = positions(keys) < length
        at = layer, row, keys, kv_head, features
        scores = dot(q_tile, load(k, *at, where=real[:, None]), (1, 1))
        scores = jnp.where(real[None], scores, -jnp.inf)
        weights, shrink, peak, total = flash.fold_in(scores, q.shape[3] ** -0.5, peak, total)
        added = dot(weights, load(v, *at, where=real[:, None]))
        return weighted * shrink[:, None] + added, peak, total

    zeros = jnp.zeros(group.size, jnp.float32)
    start = jnp.zeros(q_tile.shape, jnp.float32), zeros + flash.LOWEST, zeros
    steps = jnp.minimum(share, filled - split * share)
    out_tile, log_total_tile = flash.normalize(*loop(steps, visit, start))
    store(out, split, row, kv_head, group, features, value=out_tile)
    store(log_total, split, row, kv_head, group, value=log_total_tile)
