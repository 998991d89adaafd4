"""`gelu(x @ kernel + bias)`, with the bias and the GELU applied before a tile leaves registers.

A program computes `rows` by `columns` outputs. Backward, a second kernel applies the GELU's slope
and sums the bias's gradient in one pass; the two plain products after it are XLA's.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.launch import Launch, Tiles
from pallas_kernels.spmd import BATCH, SHARED, Arrays, batchwise
from pallas_kernels.triton._backend import Ref, call, dot, load, loop, store, tile

_STEP_BYTES = 128  # of each row of `x`, at each step of the sum
# Abramowitz and Stegun's formula 7.1.26, within 1.5e-7 of erf, which Pallas cannot lower.
_ERF_P = 0.3275911
_ERF_A = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def tilings(width: int, dtype: Any) -> list[Tiles]:
    """The same for any number of inputs."""
    backward = Tiles(32, 128)
    return [
        Tiles(128, 128, 8, 2, backward),
        Tiles(128, 128, 8, 4, backward),
        Tiles(128, 256, 8, 3, backward),
    ]


@partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def linear_gelu(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    approximate: bool,
    factors: Any,
    launch: Launch,
) -> jax.Array:
    """For x [rows, inputs] and kernel [inputs, outputs], both rounded to the dtype `factors`."""
    return _forward(x, kernel, bias, approximate, factors, launch, results=1)[0]


def _forward(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    approximate: bool,
    factors: Any,
    launch: Launch,
    results: int = 2,  # the second is the GELU's input, which only the backward pass needs
) -> tuple[jax.Array, Arrays]:
    def forward(rows: jax.Array, weights: Arrays) -> Arrays:
        y = jax.ShapeDtypeStruct((len(rows), kernel.shape[1]), x.dtype)
        run = call(_linear_gelu, launch, _grid(y, launch), *[y] * results, approximate=approximate)
        return run(rows, *weights)

    rows, weights = x.astype(factors), (kernel.astype(factors), bias)
    y, *z = batchwise(forward, (rows, BATCH), (weights, SHARED), out=[BATCH] * results)
    return y, (rows, *weights, *z)


def _backward(
    approximate: bool, factors: Any, launch: Launch, saved: Arrays, dy: jax.Array
) -> Arrays:
    x, kernel, bias, z = saved

    def backward(z: jax.Array, dy: jax.Array) -> Arrays:
        grid = _grid(z, launch.backward)
        dz = jax.ShapeDtypeStruct(z.shape, factors)
        sums = jax.ShapeDtypeStruct((grid[1], z.shape[1]), jnp.float32)
        run = call(_gelu_backward, launch.backward, grid, dz, sums, approximate=approximate)
        dz_share, partial_sums = run(z, dy)
        return dz_share, partial_sums.sum(axis=0)

    dz, dbias = batchwise(backward, (z, BATCH), (dy, BATCH), out=[BATCH, SHARED])
    dx, dkernel = dot(dz, kernel, (1, 1)), dot(x, dz, (0, 0))
    return dx.astype(dy.dtype), dkernel.astype(dy.dtype), dbias.astype(bias.dtype)


linear_gelu.defvjp(_forward, _backward)


def _grid(y: Any, launch: Launch) -> tuple[int, int]:
    # Neighbouring programs share their rows of `x`, and find them in the cache.
    return pl.cdiv(y.shape[1], launch.tiles.columns), pl.cdiv(y.shape[0], launch.tiles.rows)


def _linear_gelu(
    tiles: Tiles, x: Ref, kernel: Ref, bias: Ref, y: Ref, z: Ref = None, *, approximate: bool
) -> None:
    columns, rows = tile(pl.program_id(0), tiles.columns), tile(pl.program_id(1), tiles.rows)
    size = _STEP_BYTES // x.dtype.itemsize

    def add(step: jax.Array, total: jax.Array) -> jax.Array:
        return total + dot(load(x, rows, tile(step, size)), load(kernel, tile(step, size), columns))

    zeros = jnp.zeros((tiles.rows, tiles.columns), jnp.float32)
    z_tile = loop(pl.cdiv(x.shape[1], size), add, zeros)
    z_tile += load(bias, columns).astype(jnp.float32)[None]
    if z is not None:
        store(z, rows, columns, value=z_tile)
    store(y, rows, columns, value=z_tile * _gate(z_tile, approximate)[0])


def _gelu_backward(tiles: Tiles, z: Ref, dy: Ref, dz: Ref, sums: Ref, *, approximate: bool) -> None:
    columns, rows = tile(pl.program_id(0), tiles.columns), tile(pl.program_id(1), tiles.rows)
    z_tile, dy_tile = (load(ref, rows, columns).astype(jnp.float32) for ref in (z, dy))
    gate, slope = _gate(z_tile, approximate)
    dz_tile = dy_tile * (gate + z_tile * slope)
    store(dz, rows, columns, value=dz_tile)
    store(sums, pl.program_id(1), columns, value=dz_tile.sum(axis=0))


def _gate(z: jax.Array, approximate: bool) -> Arrays:
    """The normal distribution function, or its tanh form, and its slope."""
    if approximate:  # (1 + tanh(u)) / 2 is the logistic function of 2u
        scale, cubic = 2 * math.sqrt(2 / math.pi), 0.044715
        gate = 1 / (1 + jnp.exp(-scale * z * (1 + cubic * z * z)))
        return gate, gate * (1 - gate) * scale * (1 + 3 * cubic * z * z)
    t, bell = 1 / (1 + _ERF_P * math.sqrt(0.5) * jnp.abs(z)), jnp.exp(-0.5 * z * z)
    series = jnp.zeros_like(z)
    for coefficient in reversed(_ERF_A):
        series = (series + coefficient) * t
    tail = 0.5 * series * bell
    return jnp.where(z < 0, tail, 1 - tail), bell * (2 * math.pi) ** -0.5
