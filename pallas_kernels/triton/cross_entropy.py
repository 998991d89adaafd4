"""Cross entropy that stores no softmax: one read forward, and one read and one write backward.

The backward pass needs only each row's peak and total. A tile is `rows` by `columns` logits.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.launch import Launch, Tiles, whole_rows
from pallas_kernels.spmd import BATCH, Arrays, batchwise
from pallas_kernels.triton._backend import Ref, call, load, positions, store, tile
from pallas_kernels.triton.softmax import peak_and_total


def tilings(classes: int, dtype: Any) -> list[Tiles]:
    """For rows of `classes` logits."""
    return whole_rows(min(classes, 4096))


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def cross_entropy(logits: jax.Array, labels: jax.Array, launch: Launch) -> jax.Array:
    """The float32 loss of each row of logits [rows, classes]. A label past the end gives NaN."""
    return _forward(logits, labels, launch)[0]


def _forward(logits: jax.Array, labels: jax.Array, launch: Launch) -> tuple[jax.Array, Arrays]:
    def forward(logits: jax.Array) -> Arrays:
        column = jax.ShapeDtypeStruct((len(logits),), jnp.float32)
        grid = (pl.cdiv(len(logits), launch.tiles.rows),)
        return call(_cross_entropy, launch, grid, column, column)(logits)

    peak, total = batchwise(forward, (logits, BATCH), out=[BATCH] * 2)
    picked = jnp.take_along_axis(logits, labels[:, None], axis=1, mode="fill")[:, 0]
    return jnp.log(total) + (peak - picked), (logits, labels, peak, total)


def _backward(launch: Launch, saved: Arrays, dloss: jax.Array) -> tuple[jax.Array, None]:
    def backward(inputs: Arrays) -> Arrays:
        rows, classes = inputs[0].shape
        grid = pl.cdiv(classes, launch.tiles.columns), pl.cdiv(rows, launch.tiles.rows)
        return call(_cross_entropy_backward, launch, grid, inputs[0])(*inputs)

    return batchwise(backward, ((*saved, dloss), BATCH), out=[BATCH])[0], None


cross_entropy.defvjp(_forward, _backward)


def _cross_entropy(tiles: Tiles, logits: Ref, peak: Ref, total: Ref) -> None:
    rows = tile(pl.program_id(0), tiles.rows)

    def read(step: Any) -> jax.Array:
        return load(logits, rows, tile(step, tiles.columns), fill=-jnp.inf).astype(jnp.float32)

    results = peak_and_total(read, pl.cdiv(logits.shape[1], tiles.columns), tiles.rows)
    for ref, result in zip((peak, total), results, strict=True):
        store(ref, rows, value=result[:, 0])


def _cross_entropy_backward(tiles: Tiles, logits: Ref, *refs: Ref) -> None:
    *by_row, dlogits = refs
    columns, rows = tile(pl.program_id(0), tiles.columns), tile(pl.program_id(1), tiles.rows)
    label, peak, total, dloss = (load(ref, rows)[:, None] for ref in by_row)
    weights = jnp.exp(load(logits, rows, columns).astype(jnp.float32) - peak) * (dloss / total)
    store(
        dlogits,
        rows,
        columns,
        value=weights - jnp.where(positions(columns)[None] == label, dloss, 0),
    )
