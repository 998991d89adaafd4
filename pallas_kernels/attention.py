"""Attention that never stores its scores.

A program holds a tile of `rows` queries and walks over tiles of `columns` keys. For the keys'
gradients the roles swap, so no two programs write to one place and results repeat exactly.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import flash
from pallas_kernels.launch import Launch
from pallas_kernels.pairwise import Scoring
from pallas_kernels.program import ROWS, Fold, Named, Program, Ref, View, tile
from pallas_kernels.spmd import Arrays
from pallas_kernels.visibility import Route, Visibility, Walk, across
from pallas_kernels.walker import Step, Walker, by_name, operand_views

FEATURES = 64  # a head is fitted to a multiple of this
_WIDEST_FOR_BOTH = 128  # past this, the registers hold the gradient of only k or v
_MATRICES = ("q", "k", "v", "dout")  # [batch, time, heads, dim]; the rest are vectors over time


class _Pass(NamedTuple):
    """What is fixed about one kernel."""

    compute: Callable[[Walker], Arrays]
    scoring: Scoring  # with names for operands
    by_key: bool
    group: int  # of query heads that share their keys
    dim: int
    results: tuple[str, ...]  # each named after the input whose shape it has


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, seen: Visibility, scoring: Scoring, launch: Launch
) -> jax.Array:
    """q [batch, queries, heads, dim] against k and v [batch, keys, kv_heads, dim]."""
    batch, queries, _, dim = q.shape
    qkv = [launch.program.fit(x, 1, launch.tiles.largest, 1, FEATURES) for x in (q, k, v)]
    passes = flash.Passes(partial(_forward, launch), partial(_backward, launch.backward))
    passes = passes.sharded(batch, launch.batchwise)
    out = flash.attend(passes, launch.tiles, qkv, seen, scoring)
    return out[:, :queries, :, :dim]


def weigh_values(walker: Walker) -> Arrays:
    """The forward pass: the output and `log_total`."""
    program, scale = walker.program, walker.scoring.remaining_scale

    def visit(step: Step, carry: Arrays) -> Arrays:
        weighted, peak, total = carry
        (products,) = program.multiply(step.all_pairs("q", "k"))
        weights, shrink, peak, total = flash.fold_in(step.scores(products), scale, peak, total)
        (weighted,) = program.multiply((weighted * across(shrink, weighted), weights, step["v"]))
        return weighted, peak, total

    zeros = walker.zeros()
    start = zeros, *(program.full(zeros.shape[:1], value) for value in (flash.LOWEST, 0))
    return flash.normalize(*walker.fold(visit, start))


def _dq(walker: Walker) -> Arrays:
    program, scoring = walker.program, walker.scoring
    log_total, delta = (program.vector(walker.held[name], ROWS) for name in ("log_total", "delta"))

    def visit(step: Step, dq: jax.Array) -> jax.Array:
        products, dweights = program.multiply(step.all_pairs("q", "k"), step.all_pairs("dout", "v"))
        scores, pull_back = step.scores(products, slope=True)
        weights = flash.recompute(scores, scoring.remaining_scale, across(log_total, scores))
        dscores = weights * (dweights - across(delta, scores))
        return program.multiply((dq, pull_back(dscores), step["k"]))[0]

    return (walker.fold(visit, walker.zeros()) * scoring.scale,)


def _dkv(walker: Walker, *, dk: bool, dv: bool) -> Arrays:
    """Scores are [keys, queries] here, since only a left factor can stay in registers."""
    program, scoring = walker.program, walker.scoring

    def visit(step: Step, totals: Arrays) -> Arrays:
        (products,) = program.multiply(step.all_pairs("k", "q"))
        scores, pull_back = step.scores(products, slope=True)
        weights = flash.recompute(scores, scoring.remaining_scale, step.spread("log_total", scores))
        into_dv = [(totals[-1], weights, step["dout"])] if dv else []
        if not dk:
            return program.multiply(*into_dv)
        dweights, *dv_total = program.multiply(step.all_pairs("v", "dout"), *into_dv)
        dscores = weights * (dweights - step.spread("delta", scores))
        return *program.multiply((totals[0], pull_back(dscores), step["q"])), *dv_total

    first, *rest = walker.fold(visit, (walker.zeros(),) * (dk + dv))
    return first * scoring.scale if dk else first, *rest


def _forward(
    launch: Launch, q: jax.Array, k: jax.Array, v: jax.Array, scoring: Scoring, route: Route
) -> Arrays:
    batch, queries, heads, _ = q.shape
    log_total = jax.ShapeDtypeStruct((batch, heads, queries), jnp.float32)
    inputs = {"q": q}, {"k": k, "v": v}, scoring
    return _run("attention", weigh_values, launch, route, inputs, {"q": q, "log_total": log_total})


def _backward(launch: Launch, *arguments: Any) -> Arrays:
    q, k, v, scoring, (by_query, by_key), dout, log_total, delta = arguments
    of_queries = {"q": q, "dout": dout, "log_total": log_total, "delta": delta}
    inputs = of_queries, {"k": k, "v": v}, scoring
    (dq,) = _run("attention_dq", _dq, launch, by_query, inputs, {"q": q})

    def for_keys(**outputs: jax.Array) -> Arrays:
        compute = partial(_dkv, dk="k" in outputs, dv="v" in outputs)
        return _run("attention_dkv", compute, launch, by_key, inputs, outputs)

    if q.shape[3] <= _WIDEST_FOR_BOTH and not launch.tiles.apart:
        return dq, *for_keys(k=k, v=v)
    return dq, *for_keys(k=k), *for_keys(v=v)


def _run(
    name: str,
    compute: Callable[[Walker], Arrays],
    launch: Launch,
    route: Route,
    inputs: tuple[Named, Named, Scoring],
    outputs: Named,
) -> Arrays:
    """A program for each tile of positions, head and row of the first output."""
    of_queries, of_keys, scoring = inputs
    scoring, *operands = by_name(scoring)
    masks = {name: x for name, x in route.seen._asdict().items() if x is not None}
    key_ids = {"key_ids": masks.pop("key_ids")} if "key_ids" in masks else {}
    batch, _, heads, dim = of_queries["q"].shape
    kv_heads = of_keys["k"].shape[2]
    fixed = _Pass(compute, scoring, "q" not in outputs, heads // kv_heads, dim, tuple(outputs))

    def kernel(program: Program, *refs: Any) -> None:
        _walk(fixed, program, *refs)

    def by_heads(arrays: Named) -> Named:
        return {n: launch.program.by_heads(x) if n in _MATRICES else x for n, x in arrays.items()}

    kernel.__name__ = name
    grid = route.walks.shape[1], kv_heads if fixed.by_key else heads, batch
    run = launch.call(kernel, grid, *by_heads(outputs).values())
    arrays = by_heads(of_queries) | masks, by_heads(of_keys) | key_ids
    results = run(route.walks, arrays, operands)
    return tuple(y.reshape(x.shape) for y, x in zip(results, outputs.values(), strict=True))


def _walk(
    fixed: _Pass,
    program: Program,
    walks: Ref,
    arrays: tuple[Named, Named],
    operands: tuple[Named, Named],
    *outputs: Ref,
) -> None:
    index, head, row = program.index
    by_key = fixed.by_key
    group = jnp.int32(fixed.group)
    if not by_key:  # the last queries start first, since under a causal mask they have most to do
        index = walks.shape[1] - 1 - index
    own = program.own_rows(index)
    walk = Walk.read(walks, row, index)

    def view(name: str, ref: Ref, head: jax.Array, span: Any) -> View:
        if name in _MATRICES:
            return View(ref, row, span, *program.head(head, fixed.dim))
        return View(ref, row, span) if name in Visibility._fields else View(ref, row, head, span)

    def side(of_keys: bool, head: jax.Array, span: Any) -> dict[str, View]:
        views = {name: view(name, ref, head, span) for name, ref in arrays[of_keys].items()}
        return views | operand_views(operands[of_keys], (row, head, span))

    def keys(step: jax.Array) -> dict[str, View]:
        return side(True, jax.lax.div(head, group), tile(walk.tile(step), program.tiles.columns))

    def queries(step: jax.Array) -> dict[str, View]:
        """Each tile is visited once for each head that shares the held keys."""
        span = tile(walk.tile(jax.lax.div(step, group)), program.tiles.columns)
        return side(False, head * group + jax.lax.rem(step, group), span)

    def first_key(step: jax.Array) -> Any:
        return own.start if by_key else walk.tile(step) * program.tiles.columns

    def start(held: Named, fold: Fold) -> Arrays:
        return fixed.compute(Walker(program, held, fold, fixed.scoring, first_key, by_key))

    steps = walk._replace(clean=walk.clean * group, steps=walk.steps * group) if by_key else walk
    results = [view(name, ref, head, own) for name, ref in zip(fixed.results, outputs, strict=True)]
    program.pipeline(start, steps, side(by_key, head, own), queries if by_key else keys, results)
