"""LayerNorm and RMSNorm, of `x` or of `x + residual`. A program holds `rows` whole vectors."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.launch import Launch
from pallas_kernels.program import COLUMNS, ROWS, Program, Ref, View, loop, tile
from pallas_kernels.spmd import BATCH, SHARED, Arrays
from pallas_kernels.visibility import across

_BACKWARD_PROGRAMS = 512  # enough to fill a GPU; each writes one partial sum of dscale and dbias


class _Settings(NamedTuple):
    epsilon: float
    center: bool
    rows: int  # before they were fitted, as is `width`
    width: int


@partial(jax.custom_vjp, nondiff_argnums=(4, 5, 6))
def norm(
    x: jax.Array,
    residual: jax.Array | None,
    scale: jax.Array,
    bias: jax.Array | None,
    epsilon: float,
    center: bool,
    launch: Launch,
) -> Arrays:
    """Normalize x [rows, width], about its mean if `center`; then scale and shift by [width].

    Returns that, and with a `residual` also the sum that was normalized.
    """

    def forward(terms: Any, affine: Any) -> Arrays:
        settings = _Settings(epsilon, center, *terms[0].shape)
        terms, affine = _fit(launch, terms, affine)
        y = jax.ShapeDtypeStruct(terms[0].shape, jnp.result_type(*jax.tree.leaves(terms)))
        grid = (pl.cdiv(settings.rows, launch.tiles.rows),)
        outs = launch.call(_norm, grid, *[y] * results, settings=settings)(*terms, *affine)
        return tuple(out[: settings.rows, : settings.width] for out in outs)

    results = 1 if residual is None else 2
    operands = ((x, residual), BATCH), ((scale, bias), SHARED)
    return launch.batchwise(forward, *operands, out=[BATCH] * results)


def _forward(x: jax.Array, residual: Any, scale: jax.Array, bias: Any, *static: Any) -> Any:
    outs = norm(x, residual, scale, bias, *static)
    dtypes = jax.tree.map(lambda term: term[:, :0], (x, residual))  # empty, so neither is kept
    return outs, (x if residual is None else outs[1], scale, bias, dtypes)


def _backward(epsilon: float, center: bool, launch: Launch, saved: Any, douts: Arrays) -> Any:
    x, scale, bias, dtypes = saved
    learned = jax.tree.leaves((scale, bias))

    def backward(by_row: Arrays, scale: jax.Array) -> Arrays:
        settings = _Settings(epsilon, center, *by_row[0].shape)
        inputs = _fit(launch, by_row, scale)
        programs = min(pl.cdiv(settings.rows, launch.tiles.rows), _BACKWARD_PROGRAMS)
        sums = [jax.ShapeDtypeStruct((programs, len(inputs[1])), jnp.float32)] * len(learned)
        run = launch.call(_norm_backward, (programs,), inputs[0][0], *sums, settings=settings)
        dx, *parts = run(*inputs)
        totals = [part.sum(axis=0)[: settings.width] for part in parts]
        return dx[: settings.rows, : settings.width], *totals

    operands = ((x, *douts), BATCH), (scale, SHARED)
    dx, dscale, *dbias = launch.batchwise(
        backward, *operands, out=[BATCH] + [SHARED] * len(learned)
    )
    dterms = jax.tree.map(lambda term: dx.astype(term.dtype), dtypes)
    return *dterms, dscale.astype(scale.dtype), dbias[0].astype(bias.dtype) if dbias else None


norm.defvjp(_forward, _backward)


def _fit(launch: Launch, *arrays: Any) -> Any:
    sizes = launch.tiles.rows, launch.tiles.columns
    return jax.tree.map(lambda x: launch.program.fit(x, *sizes[-x.ndim :]), arrays)


def _norm(program: Program, *refs: Ref, settings: _Settings) -> None:
    x, residual, scale, bias, y, *total = refs
    at = program.own_rows(program.index[0]), tile(0, program.tiles.columns)
    vectors = _load(program, x, at)
    if residual is not None:  # rounded, as the sum that the backward pass and the next layer read
        vectors = (vectors + _load(program, residual, at)).astype(y.dtype).astype(jnp.float32)
        program.store(View(total[0], *at), vectors)
    unit, _ = _standardize(program, vectors, settings)
    out = unit * _by_feature(program, scale, unit)
    program.store(View(y, *at), out if bias is None else out + _by_feature(program, bias, unit))


def _norm_backward(
    program: Program, by_row: Any, scale: Ref, dx: Ref, *partial_sums: Ref, settings: _Settings
) -> None:
    x, dy, *dtotal = by_row
    (number,) = program.index
    programs = partial_sums[0].shape[0]
    tiles = program.tiles
    columns = tile(0, tiles.columns)

    def visit(step: jax.Array, sums: Arrays) -> Arrays:
        at = tile(number + step * programs, tiles.rows), columns
        unit, inverse_rms = _standardize(program, _load(program, x, at), settings)
        dy_tile = _load(program, dy, at)
        # First, so that `dy_tile` need not stay in registers. A row past the end is all zeros, and
        # so NaN if epsilon is 0.
        real = program.iota(unit.shape, ROWS) + at[0].start < settings.rows
        real_unit = jnp.where(real, unit, 0) if settings.rows % tiles.rows else unit
        sums = tuple(map(jnp.add, sums, (dy_tile * real_unit, dy_tile)))  # dscale and dbias
        dunit = dy_tile * _by_feature(program, scale, unit)
        dx_tile = dunit - unit * _mean(dunit * unit, settings)
        if settings.center:
            dx_tile -= _mean(dunit, settings)
        dx_tile *= inverse_rms
        program.store(View(dx, *at), dx_tile + _load(program, dtotal[0], at) if dtotal else dx_tile)
        return sums

    steps = pl.cdiv(pl.cdiv(settings.rows, tiles.rows) - number, jnp.int32(programs))
    zeros = (program.full((tiles.rows, tiles.columns), 0),) * len(partial_sums)
    for ref, total in zip(partial_sums, loop(steps, visit, zeros), strict=True):
        if tiles.rows == 1:  # Mosaic finds no layout for a sum over one row
            program.store(View(ref, tile(number, 1), columns), total)
        else:
            program.store(View(ref, number, columns), total.sum(axis=0))


def _standardize(program: Program, vectors: jax.Array, settings: _Settings) -> Arrays:
    if settings.center:
        vectors -= _mean(vectors, settings)
        if settings.width < vectors.shape[1]:
            vectors = jnp.where(program.iota(vectors.shape, COLUMNS) < settings.width, vectors, 0)
    squares = jnp.sum(vectors * vectors, axis=1) * (1 / settings.width)
    inverse_rms = across(jax.lax.rsqrt(squares + settings.epsilon), vectors)
    return vectors * inverse_rms, inverse_rms


def _mean(vectors: jax.Array, settings: _Settings) -> jax.Array:
    return across(vectors.sum(axis=1) * (1 / settings.width), vectors)


def _load(program: Program, ref: Ref, at: Any) -> jax.Array:
    return program.load(View(ref, *at)).astype(jnp.float32)


def _by_feature(program: Program, ref: Ref, like: jax.Array) -> jax.Array:
    vector = program.vector(View(ref, tile(0, like.shape[1])), COLUMNS)
    return across(vector.astype(jnp.float32), like, COLUMNS)
