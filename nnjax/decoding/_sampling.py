"""Choosing the next token, on the device."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp

from nnjax import ops
from nnjax._checks import check_int, check_number

_FEW = 64


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class Sampling:
    """How to choose a token. It is a pytree of numbers, so other values need no new compilation.

    Attributes:
        temperature: divides the logits; 0 always takes the best token.
        top_k: keep the k best tokens; 0 keeps all.
        top_p: of those, keep the fewest best whose probability reaches p; the best always stays.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, at_least=0, at_most=1e30)
        check_int("top_k", self.top_k, low=0)
        check_number("top_p", self.top_p, at_least=0, at_most=1)
        # One type for each field, whatever was passed, keeps to one compiled program.
        top_k = min(int(self.top_k), 2**31 - 1)
        vars(self).update(temperature=float(self.temperature), top_k=top_k, top_p=float(self.top_p))

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return (self.temperature, self.top_k, self.top_p), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: tuple[Any, ...]) -> Self:
        sampling = object.__new__(cls)  # tracers cannot be checked, and were checked as numbers
        vars(sampling).update(zip(("temperature", "top_k", "top_p"), leaves, strict=True))
        return sampling


def sample(
    logits: jax.Array, key: jax.Array, sampling: Sampling, *, implementation: str = "auto"
) -> jax.Array:
    """Draw a token for each row of logits [..., vocab]. Among equals the lowest id ranks first.

    When few tokens are kept, `ops.top_k` finds them with `implementation`, and nothing is sorted.

    >>> int(sample(jnp.array([5.0, 5.0, 1.0]), jax.random.key(0), Sampling(top_k=1)))
    0
    """
    greedy = sampling.temperature < 1e-30  # smaller ones vanish in float32
    top_k, temperature = (
        jnp.where(greedy, 1, sampling.top_k),
        jnp.where(greedy, 1, sampling.temperature),
    )

    def among(count: int, form: str) -> jax.Array:
        ranked, order = ops.top_k(logits, count, implementation=form)
        ranked = ranked.astype(jnp.float32)
        weights = jnp.exp((ranked - ranked[..., :1]) / temperature)
        weights = jnp.where((top_k == 0) | (jnp.arange(count) < top_k), weights, 0)
        return _draw(weights, order, key, sampling.top_p)

    among_all = partial(among, logits.shape[-1], "plain")
    if logits.shape[-1] <= 4 * _FEW:
        return among_all()
    few = (top_k > 0) & (top_k <= _FEW)
    return jax.lax.cond(few, partial(among, _FEW, implementation), among_all)


def _draw(weights: jax.Array, order: jax.Array, key: jax.Array, top_p: float) -> jax.Array:
    # The kept tokens are a prefix of the ranking, so one running total serves both top-p and
    # the draw, which lands in the first token whose total passes a uniform share of the kept.
    totals = jnp.cumsum(weights, axis=-1)
    last = jnp.sum(totals < top_p * totals[..., -1:], axis=-1, keepdims=True)
    kept = jnp.take_along_axis(totals, last, axis=-1)
    drawn = jnp.sum(totals < kept * jax.random.uniform(key, kept.shape), axis=-1, keepdims=True)
    return jnp.take_along_axis(order, jnp.minimum(drawn, last), axis=-1)[..., 0]
