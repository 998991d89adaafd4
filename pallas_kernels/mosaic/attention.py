"""Attention for Hopper, after FlashAttention-3 (Shah et al., 2024), in bfloat16 and float16.

The arithmetic is that of the Triton kernels, and the gradients likewise repeat exactly. Lengths
that are not whole tiles, and heads that are not a multiple of 64, are padded by a copy.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import flash
from pallas_kernels.launch import Launch, Tiles
from pallas_kernels.mosaic._pipeline import (
    BY_COLUMN,
    BY_ROW,
    COMPUTING,
    ROWS,
    TILE,
    Ref,
    Refs,
    Warpgroup,
    multiply,
    run,
)
from pallas_kernels.spmd import Arrays
from pallas_kernels.visibility import Route, Visibility, across

_HELD = COMPUTING * ROWS


def tilings(dim: int, dtype: Any) -> list[Tiles]:
    """For heads of `dim` features. Registers limit the columns, and shared memory the stages."""
    if dim <= 64:
        options = [(128, 3, 64, 3), (128, 2, 64, 2), (64, 4, 64, 4)]
    elif dim <= 128:
        options = [(128, 2, 64, 2), (64, 4, 64, 4)]
    else:
        options = [(64, 2, 64, 2 if dim <= 192 else 1)]
    return [Tiles(_HELD, a, 12, b, Tiles(_HELD, c, 12, d)) for a, b, c, d in options]


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, seen: Visibility, launch: Launch
) -> jax.Array:
    """q [batch, queries, heads, dim] against k and v [batch, keys, kv_heads, dim]."""
    _, queries, _, dim = q.shape

    def pad(x: jax.Array) -> jax.Array:
        return jnp.pad(x, ((0, 0), (0, -x.shape[1] % _HELD), (0, 0), (0, -dim % 64)))

    scale = dim**-0.5
    passes = flash.Passes(
        partial(_forward, launch, scale), partial(_backward, launch.backward, scale)
    )
    if not launch.interpret:  # the simulator runs in host callbacks, which cannot be split
        passes = passes.sharded()
    return flash.attend(passes, launch.tiles, pad(q), pad(k), pad(v), seen)[:, :queries, :, :dim]


def _forward(
    launch: Launch, scale: float, q: jax.Array, k: jax.Array, v: jax.Array, route: Route
) -> Arrays:
    batch, queries, heads, _ = q.shape
    outputs = [q, jax.ShapeDtypeStruct((batch, heads, queries), jnp.float32)]
    sides = _sides(route, {"q": q}, {"k": k, "v": v})
    return run(_attention, launch, route.walks, *sides, outputs, reverse=True, scale=scale)


def _backward(launch: Launch, scale: float, *inputs: Any) -> Arrays:
    q, k, v, (by_query, by_key), dout, log_total, delta = inputs
    arrays = {"q": q, "dout": dout, "log_total": log_total, "delta": delta}, {"k": k, "v": v}
    sides = _sides(by_query, *arrays)
    (dq,) = run(_attention_dq, launch, by_query.walks, *sides, [q], reverse=True, scale=scale)
    sides = _sides(by_key, *arrays)[::-1]
    for_keys = partial(run, _attention_dkv, launch, by_key.walks, *sides, scale=scale)
    if q.shape[3] <= 128:
        return dq, *for_keys([k, v])
    return dq, *for_keys([k], dv=False), *for_keys([v], dk=False)  # the registers hold only one


def _sides(route: Route, of_queries: Refs, of_keys: Refs) -> tuple[Refs, Refs]:
    """The arrays along the queries and those along the keys, each with its part of the mask."""
    mask = {name: x[:, None] for name, x in route.seen._asdict().items() if x is not None}
    key_ids = {"key_ids": mask.pop("key_ids")} if "key_ids" in mask else {}
    return of_queries | mask, of_keys | key_ids


def _attention(warpgroup: Warpgroup, *, scale: float) -> Arrays:
    def visit(tiles: Refs, start: jax.Array, carry: Arrays, masked: bool) -> Arrays:
        weighted, peak, total = carry
        (scores,) = multiply(_all_pairs(tiles["q"], tiles["k"]))
        if masked:
            scores = _hide(scores, warpgroup, tiles, start)
        weights, shrink, peak, total = flash.fold_in(scores, scale, peak, total)
        return *multiply((weighted * across(shrink, weighted), weights, tiles["v"])), peak, total

    start = _zeros(warpgroup), _full((ROWS,), flash.LOWEST), _full((ROWS,), 0)
    return flash.normalize(*warpgroup.fold(visit, start))


def _attention_dq(warpgroup: Warpgroup, *, scale: float) -> Arrays:
    log_total, delta = (_by_row(warpgroup, name) for name in ("log_total", "delta"))

    def visit(tiles: Refs, start: jax.Array, dq: jax.Array, masked: bool) -> jax.Array:
        scores, dweights = multiply(
            _all_pairs(tiles["q"], tiles["k"]), _all_pairs(tiles["dout"], tiles["v"])
        )
        if masked:
            scores = _hide(scores, warpgroup, tiles, start)
        weights = flash.recompute(scores, scale, across(log_total, scores))
        return multiply((dq, weights * (dweights - across(delta, scores)), tiles["k"]))[0]

    return (warpgroup.fold(visit, _zeros(warpgroup)) * scale,)


def _attention_dkv(
    warpgroup: Warpgroup, *, scale: float, dk: bool = True, dv: bool = True
) -> Arrays:
    """Scores are [keys, queries] here: `wgmma` takes only its left factor from registers."""

    def visit(tiles: Refs, start: jax.Array, totals: Arrays, masked: bool) -> Arrays:
        q, dout = tiles["q"], tiles["dout"]
        (scores,) = multiply(_all_pairs(tiles["k"], q))
        if masked:
            scores = _hide(scores, warpgroup, tiles, start, by_key=True)
        weights = flash.recompute(scores, scale, across(_by_column(tiles["log_total"]), scores, -1))
        into_dv = [(totals[-1], weights, dout)] if dv else []
        if not dk:
            return multiply(*into_dv)
        dweights, *dv_total = multiply(_all_pairs(tiles["v"], dout), *into_dv)
        dscores = weights * (dweights - across(_by_column(tiles["delta"]), scores, -1))
        return *multiply((totals[0], dscores, q)), *dv_total

    first, *rest = warpgroup.fold(visit, (_zeros(warpgroup),) * (dk + dv))
    return first * scale if dk else first, *rest


def _all_pairs(held: Ref, walked: Ref) -> tuple[jax.Array, Ref, Ref]:
    """`held @ walked.T`, as a term for `multiply`."""
    return _full((ROWS, walked.shape[0]), 0), held, walked.transpose((1, 0))


def _hide(
    scores: jax.Array, warpgroup: Warpgroup, tiles: Refs, start: jax.Array, by_key: bool = False
) -> jax.Array:
    vectors = {
        name: _by_row(warpgroup, name) for name in Visibility._fields if name in warpgroup.held
    }
    vectors |= {name: _by_column(tiles[name]) for name in Visibility._fields if name in tiles}
    keys = plgpu.broadcasted_iota(jnp.int32, scores.shape, 0 if by_key else 1, layout=TILE)
    visible = Visibility(**vectors).mask(keys + (warpgroup.start if by_key else start), by_key)
    return jnp.where(visible, scores, -jnp.inf)


def _by_row(warpgroup: Warpgroup, name: str) -> jax.Array:
    return plgpu.load(warpgroup.own(warpgroup.held[name]), layout=BY_ROW, optimized=False)


def _by_column(ref: Ref) -> jax.Array:
    return plgpu.load(ref, layout=BY_COLUMN)


def _zeros(warpgroup: Warpgroup) -> jax.Array:
    """For a sum in the shape of the held matrices."""
    return _full(next(iter(warpgroup.scratch.buffers.values())).shape[1:], 0)


def _full(shape: tuple[int, ...], value: float) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), TILE if shape[1:] else BY_ROW)
