"""Masked softmax. A row that fits a tile's `columns` is read once, and a longer one twice."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.launch import Launch, Tiles, whole_rows
from pallas_kernels.spmd import BATCH, SHARED, Arrays, batchwise
from pallas_kernels.triton._backend import Ref, call, load, loop, store, tile

_LOWEST = float(jnp.finfo(jnp.float32).min)


def tilings(width: int, dtype: Any) -> list[Tiles]:
    """For rows of `width` entries."""
    return whole_rows(width if width <= 16384 else 4096)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def softmax(x: jax.Array, mask: jax.Array | None, launch: Launch) -> jax.Array:
    """Over the last of two or more axes. Any other axis of `mask` may be 1, and is not copied."""
    axes = BATCH if mask is not None and len(mask) == len(x) else SHARED
    return batchwise(partial(_run, _softmax, launch), (x, BATCH), (mask, axes), out=[BATCH])[0]


def _forward(x: jax.Array, mask: jax.Array | None, launch: Launch) -> tuple[jax.Array, jax.Array]:
    y = softmax(x, mask, launch)
    return y, y


def _backward(launch: Launch, y: jax.Array, dy: jax.Array) -> tuple[jax.Array, None]:
    run = partial(_run, _softmax_backward, launch)
    return batchwise(run, (y, BATCH), (dy, BATCH), out=[BATCH])[0], None


softmax.defvjp(_forward, _backward)


def _run(kernel: Any, launch: Launch, x: jax.Array, other: jax.Array | None) -> Arrays:
    grid = (pl.cdiv(x.shape[-2], launch.tiles.rows), *x.shape[:-2])
    return call(kernel, launch, grid, x)(x, other)


def peak_and_total(read: Callable[[Any], jax.Array], steps: int, rows: int) -> Arrays:
    """Each row's peak and its sum of `exp(x - peak)`, [rows, 1], in one pass over its tiles."""

    def visit(step: jax.Array, carry: Arrays) -> Arrays:
        (peak, total), x = carry, read(step)
        new_peak = jnp.maximum(peak, x.max(axis=1, keepdims=True))
        added = jnp.exp(x - new_peak).sum(axis=1, keepdims=True)
        return new_peak, total * jnp.exp(peak - new_peak) + added

    zeros = jnp.zeros((rows, 1), jnp.float32)
    return loop(steps, visit, (zeros + _LOWEST, zeros))


def _softmax(tiles: Tiles, x: Ref, mask: Ref | None, y: Ref) -> None:
    rows, steps = _rows(tiles, x), pl.cdiv(x.shape[-1], tiles.columns)

    def read(step: Any) -> jax.Array:
        columns = tile(step, tiles.columns)
        entries = load(x, *rows, columns, fill=-jnp.inf).astype(jnp.float32)
        if mask is None:
            return entries
        at = (
            row if size > 1 else jnp.int32(0) for row, size in zip(rows, mask.shape, strict=False)
        )
        return jnp.where(load(mask, *at, columns), entries, -jnp.inf)

    # With one step, the compiler merges the two reads and the two exponentials.
    peak, total = peak_and_total(read, steps, tiles.rows)
    inverse = 1 / jnp.where(total == 0, 1, total)

    def write(step: Any, _: None) -> None:
        store(y, *rows, tile(step, tiles.columns), value=jnp.exp(read(step) - peak) * inverse)

    loop(steps, write, None)


def _softmax_backward(tiles: Tiles, y: Ref, dy: Ref, dx: Ref) -> None:
    rows, steps = _rows(tiles, y), pl.cdiv(y.shape[-1], tiles.columns)

    def read(step: Any) -> Arrays:
        return tuple(
            load(ref, *rows, tile(step, tiles.columns)).astype(jnp.float32) for ref in (y, dy)
        )

    def add(step: Any, total: jax.Array) -> jax.Array:
        return total + jnp.multiply(*read(step)).sum(axis=1, keepdims=True)

    expected = loop(steps, add, jnp.zeros((tiles.rows, 1), jnp.float32))

    def write(step: Any, _: None) -> None:
        y_tile, dy_tile = read(step)
        store(dx, *rows, tile(step, tiles.columns), value=y_tile * (dy_tile - expected))

    loop(steps, write, None)


def _rows(tiles: Tiles, x: Ref) -> tuple[Any, ...]:
    """This program's index into every axis but the last."""
    rows, *outer = map(pl.program_id, range(len(x.shape) - 1))
    return *outer, tile(rows, tiles.rows)
