"""The indices of each row's `k` largest entries, without sorting the row.

A program holds `columns` entries in registers and takes out their largest `k` times. The winners
of all tiles then meet in another round, until one tile is left.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.launch import Launch, Tiles, power_of_two
from pallas_kernels.program import Ref, loop, tile
from pallas_kernels.spmd import BATCH, Arrays, batchwise
from pallas_kernels.triton._backend import call, load, positions, store

_TAKEN, _NAN = -(2**31), 2**31 - 1  # ranks below and above those of all numbers


def top_k(x: jax.Array, k: int, launch: Launch) -> jax.Array:
    """For x [rows, width] and `k` up to half a tile: int32 [rows, k], best first.

    Among equals the lowest index comes first, and NaN comes before any number.
    """

    def rounds(x: jax.Array) -> Arrays:
        ranks, indices = x, None
        while indices is None or ranks.shape[1] > k:
            size = min(launch.tiles.columns, power_of_two(ranks.shape[1]))
            winners = jax.ShapeDtypeStruct((len(x), pl.cdiv(ranks.shape[1], size), k), jnp.int32)
            run = call(_top_k, launch, (winners.shape[1], len(x)), winners, winners, size=size)
            ranks, places = (array.reshape(len(x), -1) for array in run(ranks))
            indices = places if indices is None else jnp.take_along_axis(indices, places, axis=1)
        return (indices,)

    return batchwise(rounds, (jax.lax.stop_gradient(x), BATCH), out=[BATCH])[0]


def _top_k(tiles: Tiles, x: Ref, best_ranks: Ref, best_places: Ref, *, size: int) -> None:
    part, row = pl.program_id(0), pl.program_id(1)
    entries, slots = tile(part, size), tile(0, power_of_two(best_ranks.shape[2]))
    places = positions(entries)
    ranks = jnp.where(places < x.shape[1], _rank(load(x, row, entries)), _TAKEN)

    def take(slot: jax.Array, carry: Arrays) -> Arrays:
        ranks, taken_ranks, taken_places = carry
        best = ranks.max()
        place = jnp.where(ranks == best, places, _NAN).min()
        here = positions(slots) == slot
        taken = jnp.where(here, best, taken_ranks), jnp.where(here, place, taken_places)
        return jnp.where(places == place, _TAKEN, ranks), *taken

    empty = jnp.zeros(slots.size, jnp.int32)
    _, *taken = loop(best_ranks.shape[2], take, (ranks, empty, empty))
    for ref, value in zip((best_ranks, best_places), taken, strict=True):
        store(ref, row, part, slots, value=value)


def _rank(x: jax.Array) -> jax.Array:
    """Integers in the order of the floats, which leaves room below minus infinity."""
    if x.dtype == jnp.int32:
        return x
    bits = jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
    magnitude = bits & _NAN
    return jnp.where(magnitude > 0x7F800000, _NAN, jnp.where(bits < 0, -magnitude, magnitude))
