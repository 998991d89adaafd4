"""Long attention on a CPU, forward and backward, in one fused native kernel each way."""

import math
from typing import Any

import jax
import jax.export
import jax.numpy as jnp

from nnjax._cores import choose_tiles
from nnjax.errors import BackendError
from nnjax.native.library import FLASH_TILE, LARGEST_FLASH_HEAD, library
from nnjax.ops import _blockwise
from nnjax.ops._native_mask import compile_mask
from nnjax.ops._portable import native_or_twin
from nnjax.runtime.model_axis import model_axis_size
from pallas_kernels import flash
from pallas_kernels.launch import Tiles
from pallas_kernels.pairwise import Scoring
from pallas_kernels.spmd import BATCH, Arrays, batch_or_shared, batchwise, on_any_mesh
from pallas_kernels.visibility import Route, Visibility, plan

_SHORTEST = 4096  # tokens; with fewer, a first run would not earn back the build of the kernels


def obstacle(
    q: jax.Array, k: jax.Array, v: jax.Array, seen: Visibility, scoring: Scoring
) -> str | None:
    """Why XLA should take this call. The library is built only when nothing else is in the way."""
    lengths = q.shape[1], k.shape[1]
    if any(map(jax.export.is_symbolic_dim, q.shape[:1] + lengths)) or min(lengths) < _SHORTEST:
        return "it is short"
    if jax.__version_info__ < (0, 10) or jax.sharding.get_abstract_mesh().manual_axes:
        return "it needs jax 0.10, and no shard_map"
    if model_axis_size() > 1:
        return "it cannot be split over a model axis"
    if jax.config.values["jax_enable_x64"] or q.shape[3] > LARGEST_FLASH_HEAD or scoring.score:
        return f"it takes 32 bits, heads up to {LARGEST_FLASH_HEAD}, and no score function"
    try:
        jax.eval_shape(
            lambda seen, scoring: compile_mask(seen, scoring, lengths[1]).steps, seen, scoring
        )
        library()
    except (NotImplementedError, BackendError) as error:
        return str(error)
    return None


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, seen: Visibility, scoring: Scoring
) -> jax.Array:
    """As `ops.attention`, in float32."""
    return on_any_mesh(_attention, q, k, v, seen, scoring)


def _attention(
    q: jax.Array, k: jax.Array, v: jax.Array, seen: Visibility, scoring: Scoring
) -> jax.Array:
    def pad(x: jax.Array) -> jax.Array:
        missing = (0, -x.shape[1] % FLASH_TILE), (0, 0), (0, -x.shape[3] % library().panel)
        return jnp.pad(x.astype(jnp.float32), ((0, 0), *missing))

    passes = flash.Passes(
        native_or_twin(_forward, _forward_in_xla), native_or_twin(_backward, _backward_in_xla)
    )
    out = flash.attend(
        passes, Tiles(FLASH_TILE, FLASH_TILE), list(map(pad, (q, k, v))), seen, scoring
    )
    return out[:, : q.shape[1], :, : q.shape[3]].astype(q.dtype)


def _forward(*inputs: Any) -> Arrays:
    out, log_total = _run(library().flash_forward, 2, *inputs)
    return out.swapaxes(1, 2), log_total


def _backward(*inputs: Any) -> Arrays:
    q, k, v, scoring, (route, _), dout, *by_query = inputs
    dq, *dkv = _run(
        library().flash_backward, 3, q, k, v, scoring, route, dout.swapaxes(1, 2), *by_query
    )
    shared = (x.reshape(len(x), k.shape[2], -1, *x.shape[2:]).sum(axis=2) for x in dkv)
    return tuple(x.swapaxes(1, 2) for x in (dq, *shared))


def _run(kernel: Any, results: int, *inputs: Any) -> Arrays:
    q, k, v, scoring, route, *rest = inputs

    def on_a_share(qkv: Arrays, scoring: Scoring, route: Route, *rest: jax.Array) -> Arrays:
        (batch, _, queries, _), keys = qkv[0].shape, qkv[1].shape[2]
        mask = compile_mask(route.seen, scoring, keys)
        arrays = *qkv, route.walks, *mask.operands(batch, queries, keys), *rest
        return kernel(*arrays, steps=mask.steps, scale=scoring.scale, tiles=choose_tiles())

    by_head = tuple(x.swapaxes(1, 2) for x in (q, k, v))
    trees = ((tree, batch_or_shared(len(q))) for tree in (by_head, scoring, route, *rest))
    return batchwise(on_a_share, *trees, out=[BATCH] * results)


def _forward_in_xla(*inputs: Any) -> Arrays:
    q, k, v, scoring, route = inputs
    size, route = _for_xla(q, k, scoring, route)
    return _blockwise.forward(size, q, k, v, scoring, route)


def _backward_in_xla(*inputs: Any) -> Arrays:
    q, k, v, scoring, (route, _), *rest = inputs
    size, route = _for_xla(q, k, scoring, route)
    return _blockwise.backward(size, q, k, v, scoring, (route, None), *rest)[:3]


def _for_xla(q: Any, k: Any, scoring: Scoring, route: Route) -> tuple[int, Route]:
    """XLA wants larger tiles, and one walk for the whole batch."""
    size = math.gcd(q.shape[1], k.shape[1], 4 * FLASH_TILE)
    return size, plan(route.seen, scoring, len(k), k.shape[1], (size, size), together=True)
