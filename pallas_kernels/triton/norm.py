"""LayerNorm and RMSNorm. A program holds `rows` whole vectors, so each is read once."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.launch import Launch, Tiles, whole_rows
from pallas_kernels.spmd import BATCH, SHARED, Arrays, batchwise
from pallas_kernels.triton._backend import Ref, call, load, loop, positions, store, tile

_BACKWARD_PROGRAMS = 512  # enough to fill a GPU; each writes one partial sum of dscale and dbias


def tilings(width: int, dtype: Any) -> list[Tiles]:
    """For vectors of `width` features."""
    return whole_rows(width)


@partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def norm(
    x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float, center: bool, launch: Launch
) -> jax.Array:
    """Normalize x [rows, width], about its mean if `center`; then scale and shift by [width]."""

    def forward(x: jax.Array, affine: Arrays) -> Arrays:
        grid = (pl.cdiv(len(x), launch.tiles.rows),)
        return call(_norm, launch, grid, x, epsilon=epsilon, center=center)(x, *affine)

    return batchwise(forward, (x, BATCH), ((scale, bias), SHARED), out=[BATCH])[0]


def _forward(x: jax.Array, scale: jax.Array, bias: jax.Array, *static: Any) -> Any:
    return norm(x, scale, bias, *static), (x, scale, bias)


def _backward(epsilon: float, center: bool, launch: Launch, saved: Arrays, dy: jax.Array) -> Arrays:
    x, scale, bias = saved

    def backward(x: jax.Array, dy: jax.Array, scale: jax.Array) -> Arrays:
        programs = min(pl.cdiv(len(x), launch.tiles.rows), _BACKWARD_PROGRAMS)
        sums = jax.ShapeDtypeStruct((programs, x.shape[1]), jnp.float32)
        run = call(
            _norm_backward, launch, (programs,), x, sums, sums, epsilon=epsilon, center=center
        )
        dx, dscale, dbias = run(x, dy, scale)
        return dx, dscale.sum(axis=0), dbias.sum(axis=0)

    operands = (x, BATCH), (dy, BATCH), (scale, SHARED)
    dx, dscale, dbias = batchwise(backward, *operands, out=[BATCH, SHARED, SHARED])
    return dx, dscale.astype(scale.dtype), dbias.astype(bias.dtype)


norm.defvjp(_forward, _backward)


def _norm(tiles: Tiles, x: Ref, scale: Ref, bias: Ref, y: Ref, **form: Any) -> None:
    rows, columns = tile(pl.program_id(0), tiles.rows), tile(0, tiles.columns)
    unit, _ = _standardize(x, rows, columns, **form)
    scale_tile, bias_tile = (load(ref, columns).astype(jnp.float32)[None] for ref in (scale, bias))
    store(y, rows, columns, value=unit * scale_tile + bias_tile)


def _norm_backward(
    tiles: Tiles, x: Ref, dy: Ref, scale: Ref, dx: Ref, dscale: Ref, dbias: Ref, **form: Any
) -> None:
    program, programs, columns = pl.program_id(0), dscale.shape[0], tile(0, tiles.columns)
    scale_tile = load(scale, columns).astype(jnp.float32)[None]

    def visit(step: jax.Array, sums: Arrays) -> Arrays:
        rows = tile(program + step * programs, tiles.rows)
        unit, inverse_rms = _standardize(x, rows, columns, **form)
        dy_tile = load(dy, rows, columns).astype(jnp.float32)
        dunit = dy_tile * scale_tile
        dx_tile = dunit - unit * _mean(dunit * unit, x)
        if form["center"]:
            dx_tile -= _mean(dunit, x)
        store(dx, rows, columns, value=dx_tile * inverse_rms)
        # A row past the end is all zeros, which is NaN once normalized if epsilon is 0.
        unit = jnp.where(positions(rows)[:, None] < x.shape[0], unit, 0)
        return sums[0] + dy_tile * unit, sums[1] + dy_tile

    steps = pl.cdiv(pl.cdiv(x.shape[0], tiles.rows) - program, jnp.int32(programs))
    zeros = jnp.zeros((tiles.rows, tiles.columns), jnp.float32)
    for ref, total in zip((dscale, dbias), loop(steps, visit, (zeros, zeros)), strict=True):
        store(ref, program, columns, value=total.sum(axis=0))


def _standardize(
    x: Ref, rows: pl.Slice, columns: pl.Slice, *, epsilon: float, center: bool
) -> Arrays:
    vectors = load(x, rows, columns).astype(jnp.float32)
    if center:
        vectors = jnp.where(positions(columns)[None] < x.shape[1], vectors - _mean(vectors, x), 0)
    inverse_rms = jax.lax.rsqrt(_mean(vectors * vectors, x) + epsilon)
    return vectors * inverse_rms, inverse_rms


def _mean(vectors: jax.Array, x: Ref) -> jax.Array:
    return vectors.sum(axis=1, keepdims=True) * (1 / x.shape[1])
