"""Softmax under a mask."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from nnjax.ops.choice import Candidate, Operation, Requested
from nnjax.ops.common import by_rows, widen


def softmax(
    x: jax.Array, mask: jax.Array | None = None, *, implementation: Requested = "auto"
) -> jax.Array:
    """Probabilities over the last axis.

    Args:
        x: scores [..., n].
        mask: False at the entries that get no probability. A row with nothing visible gives zeros,
            and zero gradients.
        implementation: see `nnjax.ops`.

    Returns:
        [..., n].

    >>> softmax(jnp.zeros(3), jnp.array([True, False, True])).tolist()
    [0.5, 0.0, 0.5]
    """
    return SOFTMAX(by_rows("softmax", x), implementation, x, mask)


def _masked(function: Callable[..., jax.Array], x: jax.Array, mask: jax.Array | None) -> jax.Array:
    scores = widen(x) if mask is None else jnp.where(mask, widen(x), -jnp.inf)
    return function(scores).astype(x.dtype)


def _plain(x: jax.Array) -> jax.Array:
    peak = jnp.max(x, axis=-1, keepdims=True, initial=jnp.finfo(x.dtype).min)
    weights = jnp.exp(x - jax.lax.stop_gradient(peak))
    total = jnp.sum(weights, axis=-1, keepdims=True)
    return weights * (1 / jnp.where(total == 0, 1, total))


@jax.custom_jvp
def _xla(x: jax.Array) -> jax.Array:
    return _plain(x)


@_xla.defjvp
def _xla_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    # The backward pass keeps only the probabilities, which attention stores anyway.
    y = _xla(*primals)
    (dx,) = tangents
    return y, y * (dx - jnp.sum(y * dx, axis=-1, keepdims=True))


SOFTMAX = Operation(
    {
        "plain": Candidate(partial(_masked, _plain)),
        "xla": Candidate(partial(_masked, _xla)),
    }
)
