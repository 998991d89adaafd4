"""What every tiled attention shares: the arithmetic of FlashAttention-2 (Dao, 2023).

The forward pass keeps, for each query, the running peak and total of its softmax, and saves only
their log. The backward pass recomputes each tile of weights from that. Exponentials are taken in
base 2, which a GPU has an instruction for.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.launch import Tiles
from pallas_kernels.spmd import BATCH, batchwise
from pallas_kernels.visibility import Route, Visibility, across, plan

LOG2_E = math.log2(math.e)
LOWEST = -1e30  # a peak before any key; finite, so that a query with no keys makes no NaN


class Passes(NamedTuple):
    """An implementation. `log_total` and `delta` are [batch, heads, queries].

    forward: (q, k, v, route) -> (out, log_total)
    backward: (q, k, v, routes, dout, log_total, delta) -> (dq, dk, dv)
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any]

    def sharded(self) -> "Passes":
        """For kernels, which XLA cannot split over a batch unaided."""

        def wrap(function: Callable[..., Any], results: int) -> Callable[..., Any]:
            return lambda *inputs: batchwise(
                function, *((tree, BATCH) for tree in inputs), out=[BATCH] * results
            )

        return Passes(wrap(self.forward, 2), wrap(self.backward, 3))


def attend(
    passes: Passes, tiles: Tiles, q: jax.Array, k: jax.Array, v: jax.Array, seen: Visibility
) -> jax.Array:
    """Differentiable attention for q [batch, queries, heads, dim], from its two passes.

    The backward pass gets two routes: one by query for `dq`, and one by key for `dk` and `dv`.
    """

    def route(tiles: Tiles, by_key: bool = False) -> Route:
        return plan(seen, len(q), k.shape[1], (tiles.rows, tiles.columns), by_key=by_key)

    backward = tiles.backward or tiles
    return _attend(passes, q, k, v, route(tiles), (route(backward), route(backward, by_key=True)))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    passes: Passes, q: jax.Array, k: jax.Array, v: jax.Array, route: Route, routes: Any
) -> jax.Array:
    return passes.forward(q, k, v, route)[0]


def _forward(
    passes: Passes, q: jax.Array, k: jax.Array, v: jax.Array, route: Route, routes: Any
) -> tuple[jax.Array, Any]:
    out, log_total = passes.forward(q, k, v, route)
    return out, ((q, k, v, routes), out, log_total)


def _backward(passes: Passes, saved: Any, dout: jax.Array) -> Any:
    inputs, out, log_total = saved
    # The softmax's gradient needs each query's sum of weight * dweight, which is also out . dout.
    delta = jnp.sum(out.astype(log_total.dtype) * dout, axis=-1).swapaxes(1, 2)
    return *passes.backward(*inputs, dout, log_total, delta), None, None


_attend.defvjp(_forward, _backward)


def fold_in(
    scores: jax.Array, scale: float, peak: jax.Array, total: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Add scores [..., queries, keys] to a running softmax of `scores * scale`.

    Returns their weights, the factor by which earlier weights shrink, and the new peak and total.
    """
    new_peak = jnp.maximum(peak, scores.max(axis=-1) * (scale * LOG2_E))
    weights, shrink = recompute(scores, scale, across(new_peak, scores)), jnp.exp2(peak - new_peak)
    return weights, shrink, new_peak, total * shrink + weights.sum(axis=-1)


def normalize(
    weighted: jax.Array, peak: jax.Array, total: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The output and `log_total`, from the weighted sum of the values."""
    total = jnp.maximum(total, -1 / LOWEST)  # with no keys, the output is 0
    return weighted * across(1 / total, weighted), peak + jnp.log(total) * LOG2_E


def recompute(scores: jax.Array, scale: float, log_total: jax.Array) -> jax.Array:
    """The softmax's weights."""
    return jnp.exp2(scores * (scale * LOG2_E) - log_total)
