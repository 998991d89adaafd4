"""Attention in one fused kernel each way, which never stores the scores."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from nnjax.native.training import FLASH_TILE, LARGEST_FLASH_HEAD, Shape, library
from nnjax.ops import _blockwise
from nnjax.ops.cpu import fitness, portable
from nnjax.ops.cpu.mask import compile_mask
from pallas_kernels import flash
from pallas_kernels.pairwise import Scoring
from pallas_kernels.spmd import BATCH, Arrays, batch_or_shared, batchwise, on_any_mesh
from pallas_kernels.visibility import Route, Visibility, plan

_SHORTEST = 4096  # tokens; a shorter call that is not differentiated would not earn back the build


def obstacle(
    q: jax.Array, k: jax.Array, v: jax.Array, seen: Visibility, scoring: Scoring
) -> str | None:
    """Why XLA should take this call, even if it is differentiated."""
    if reason := fitness.obstacle(q.size * k.shape[1]):
        return reason
    if jax.config.values["jax_enable_x64"] or q.shape[3] > LARGEST_FLASH_HEAD or scoring.score:
        return f"it takes 32 bits, heads up to {LARGEST_FLASH_HEAD}, and no score function"
    try:
        jax.eval_shape(
            lambda seen, scoring: compile_mask(seen, scoring, k.shape[1]).steps, seen, scoring
        )
    except NotImplementedError as error:
        return str(error)
    return None


def obstacle_forwards(q: jax.Array, k: jax.Array, *others: Any) -> str | None:
    """The same for any call. The library is built only when nothing else is in the way."""
    if not all(isinstance(x.shape[1], int) and x.shape[1] >= _SHORTEST for x in (q, k)):
        return "it is short"
    return obstacle(q, k, *others) or fitness.unbuilt()


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, seen: Visibility, scoring: Scoring
) -> jax.Array:
    """As `ops.attention`, in float32."""

    def planned(
        q: jax.Array, k: jax.Array, v: jax.Array, seen: Visibility, scoring: Scoring
    ) -> Any:
        scoring = flash.fill_tiles(scoring, FLASH_TILE)
        route = plan(seen, scoring, len(k), k.shape[1], (FLASH_TILE, FLASH_TILE))
        qkv = tuple(x.astype(jnp.float32) for x in (q, k, v))
        return _attention(qkv, scoring, route).astype(q.dtype)

    return on_any_mesh(planned, q, k, v, seen, scoring)


@jax.custom_vjp
def _attention(qkv: Arrays, scoring: Scoring, route: Route) -> jax.Array:
    return _attend(qkv, scoring, route)[0]


def _forward(*inputs: Any) -> Any:
    out, log_total = _attend(*inputs)
    return out, (inputs, out, log_total)


def _backward(saved: Any, dout: jax.Array) -> Any:
    inputs, out, log_total = saved
    return _pull_back(*inputs, out, dout, log_total), None, None


_attention.defvjp(_forward, _backward)


def _in_tiles(length: int) -> int:
    return length + -length % FLASH_TILE


def _forward_shapes(qkv: Arrays, *_: Any) -> list[Shape]:
    batch, queries, heads, _dim = qkv[0].shape
    return [qkv[0].shape, (batch, heads, _in_tiles(queries))]


def _backward_shapes(qkv: Arrays, *_: Any) -> list[Shape]:
    return [x.shape for x in qkv]


def _run(
    kernel: str, shapes: list[Shape], qkv: Arrays, scoring: Scoring, route: Route, *rest: Any
) -> Arrays:
    queries, keys = (_in_tiles(x.shape[1]) for x in qkv[:2])
    mask = compile_mask(route.seen, scoring, keys)
    arrays = *qkv, route.walks, *mask.operands(len(qkv[0]), queries, keys), *rest
    return library().run(
        kernel, arrays, shapes, steps=mask.steps.ravel(), scale=float(scoring.scale)
    )


def _forward_natively(qkv: Arrays, *others: Any) -> Arrays:
    return _run("flash_forward", _forward_shapes(qkv), qkv, *others)


def _backward_natively(qkv: Arrays, *others: Any) -> Arrays:
    """The kernel gives a `dk` and a `dv` for each head of the queries."""
    q, k, _ = qkv
    each_head = (*k.shape[:2], *q.shape[2:])
    dq, *dkv = _run("flash_backward", [q.shape, each_head, each_head], qkv, *others)
    return dq, *(x.reshape(*k.shape[:3], -1, k.shape[3]).sum(axis=3) for x in dkv)


def _on_each_share(function: Callable[..., Arrays], results: int, *inputs: Any) -> Arrays:
    axes = batch_or_shared(len(inputs[0][0]))
    return batchwise(function, *((tree, axes) for tree in inputs), out=[BATCH] * results)


def _forward_in_xla(qkv: Arrays, scoring: Scoring, route: Route) -> Arrays:
    q, k, v = map(_padded, qkv)
    size, route = _for_xla(q, k, scoring, route)
    out, log_total = _blockwise.forward(size, q, k, v, scoring, route)
    return out[:, : qkv[0].shape[1]], log_total


def _backward_in_xla(qkv: Arrays, scoring: Scoring, route: Route, *saved: jax.Array) -> Arrays:
    q, k, v, out, dout = map(_padded, (*qkv, *saved[:2]))
    size, route = _for_xla(q, k, scoring, route)
    delta = jnp.sum(out * dout, axis=-1).swapaxes(1, 2)
    gradients = _blockwise.backward(size, q, k, v, scoring, (route, None), dout, saved[2], delta)
    return tuple(dx[:, : x.shape[1]] for dx, x in zip(gradients, qkv, strict=False))


def _padded(x: jax.Array) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % FLASH_TILE), (0, 0), (0, 0)))


def _for_xla(q: Any, k: Any, scoring: Scoring, route: Route) -> tuple[int, Route]:
    """XLA wants larger tiles, and one walk for the whole batch."""
    size = math.gcd(q.shape[1], k.shape[1], 4 * FLASH_TILE)
    return size, plan(route.seen, scoring, len(k), k.shape[1], (size, size), together=True)


_attend = portable.Portable(
    _forward_shapes,
    _forward_natively,
    _forward_in_xla,
    partial(_on_each_share, _forward_natively, 2),
)
_pull_back = portable.Portable(
    _backward_shapes,
    _backward_natively,
    _backward_in_xla,
    partial(_on_each_share, _backward_natively, 3),
)
