"""Choosing the next token, on the device."""

from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp

from nnjax import ops
from nnjax._checks import check_int, check_number
from nnjax.errors import InputError
from nnjax.ops.choice import Requested

CHAT_TEMPERATURE = 0.8  # for a person who chats with a model that names none
_FEW = 64


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class Sampling:
    """How to choose a token. It is a pytree of numbers, so other values need no new compilation.

    Attributes:
        temperature: divides the logits; 0 always takes the best token.
        top_k: keep the k best tokens; 0 keeps all.
        top_p: of those, keep the fewest best whose probability reaches p; the best always stays.
        min_p: of those, keep the ones at least this fraction as likely as the best.
        repetition_penalty: first of all, divides the positive logit of a token that has been
            seen, or multiplies its negative one, once however often it was seen.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, at_least=0, at_most=1e30)
        check_int("top_k", self.top_k, low=0)
        check_number("top_p", self.top_p, at_least=0, at_most=1)
        check_number("min_p", self.min_p, at_least=0, at_most=1)
        check_number("repetition_penalty", self.repetition_penalty, at_least=1e-6, at_most=1e6)
        # One type for each field, whatever was passed, keeps to one compiled program.
        top_k = min(int(self.top_k), 2**31 - 1)
        floats = {name: float(value) for name, value in vars(self).items() if name != "top_k"}
        vars(self).update(floats, top_k=top_k)

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return tuple(vars(self).values()), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: tuple[Any, ...]) -> Self:
        sampling = object.__new__(cls)  # tracers cannot be checked, and were checked as numbers
        vars(sampling).update(zip((field.name for field in fields(cls)), leaves, strict=True))
        return sampling


def published_sampling(tokenizer: Any, otherwise: Sampling) -> Sampling:
    """What a model's `generation_config.json` asks for. A value that makes no sense is left out."""
    settings = getattr(tokenizer, "generation", {})
    for name in (field.name for field in fields(Sampling) if field.name in settings):
        with suppress(InputError):
            otherwise = replace(otherwise, **{name: settings[name]})
    return replace(otherwise, temperature=0) if settings.get("do_sample") is False else otherwise


def sample(
    logits: jax.Array,
    key: jax.Array,
    sampling: Sampling,
    *,
    seen: jax.Array | None = None,
    implementation: Requested = "auto",
) -> jax.Array:
    """Draw a token for each row of logits. Among equals the lowest id ranks first.

    A large vocabulary is never sorted: a few best tokens are found by `ops.top_k`, and more by a
    search for the cut.

    Args:
        logits: [..., vocab].
        key: a random key.
        sampling: the rules, such as the temperature.
        seen: [..., vocab], True at the tokens that the repetition penalty applies to.
        implementation: for `ops.top_k`.

    Returns:
        Ids [...].

    >>> int(sample(jnp.array([5.0, 5.0, 1.0]), jax.random.key(0), Sampling(top_k=1)))
    0
    """
    logits = logits.astype(jnp.float32)
    if seen is not None:
        logits = penalise(logits, seen, sampling.repetition_penalty)
    uniform = jax.random.uniform(key, (*logits.shape[:-1], 1))
    return choose(logits, uniform, sampling, implementation)


def penalise(logits: jax.Array, seen: jax.Array, penalty: Any) -> jax.Array:
    """The repetition penalty."""
    return jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)


def choose(
    logits: jax.Array, uniform: jax.Array, sampling: Sampling, implementation: Requested
) -> jax.Array:
    """The token that a `uniform` number [..., 1] picks from logits [..., vocab].

    A field of `sampling` is one number, or [..., 1] with one for each row. There are up to four
    ways to pick, and only those that some row needs are run.
    """
    vocab = logits.shape[-1]
    top_k = sampling.top_k
    top_p = sampling.top_p

    def weigh(logits: jax.Array) -> jax.Array:
        return jnp.exp((logits - logits.max(axis=-1, keepdims=True)) / sampling.temperature)

    def draw(weights: jax.Array, kept: Any = True) -> jax.Array:
        return _draw(jnp.where(kept & (weights >= sampling.min_p), weights, 0), uniform)

    def best() -> jax.Array:
        return jnp.argmax(logits, axis=-1, keepdims=True).astype(jnp.int32)

    def unranked() -> jax.Array:
        return draw(weigh(logits))

    def ranked(count: int, implementation: Requested) -> jax.Array:
        top, order = ops.top_k(logits, count, implementation=implementation)
        weights = jnp.where((top_k == 0) | (jnp.arange(count) < top_k), weigh(top), 0)
        totals = jnp.cumsum(weights, axis=-1)
        last = jnp.sum(totals < top_p * totals[..., -1:], axis=-1, keepdims=True)
        return jnp.take_along_axis(order, draw(weights, jnp.arange(count) <= last), axis=-1)

    def cut() -> jax.Array:
        weights = weigh(logits)
        every = jnp.ones_like(logits)
        weights *= jax.lax.cond(
            jnp.any(top_k > 0),
            lambda: (top_k == 0) | _best_until(logits, every, top_k),
            lambda: every > 0,
        )
        kept = _best_until(logits, weights, top_p * weights.sum(axis=-1, keepdims=True))
        return draw(weights, kept)

    # The third way serves any rules, and the last a small top_k. A small vocabulary is just sorted.
    ways: list[Any]
    if vocab > 4 * _FEW:
        ways = [best, unranked, cut, partial(ranked, _FEW, implementation)]
    else:
        ways = [best, unranked, partial(ranked, vocab, "plain")]
    greedy = sampling.temperature < 1e-30  # smaller ones vanish in float32
    few = (top_k > 0) & (top_k <= _FEW)
    way = jnp.select([greedy, (top_k == 0) & (top_p == 1), few], [0, 1, len(ways) - 1], 2)
    if way.size == 1:
        return jax.lax.switch(way.reshape(()), ways)[..., 0]
    token = zeros = jnp.zeros(uniform.shape, jnp.int32)
    for n, pick in enumerate(ways):
        token = jnp.where(way == n, jax.lax.cond(jnp.any(way == n), pick, lambda: zeros), token)
    return token[..., 0]


def _best_until(logits: jax.Array, mass: jax.Array, target: Any) -> jax.Array:
    """True at the fewest best tokens whose mass reaches `target`; the best one's mass is 1.

    The lowest logit that is kept is found bit by bit, which takes 32 sums where a sort takes ten
    times as long.
    """
    bits = jnp.where(logits == 0, 0, logits).view(jnp.uint32)
    sign = jnp.uint32(1 << 31)
    ranks = jnp.where(bits >= sign, ~bits, bits | sign)
    target = jnp.maximum(target, 1)

    def mass_of(chosen: jax.Array) -> jax.Array:
        return jnp.sum(jnp.where(chosen, mass, 0), axis=-1, keepdims=True)

    def try_bit(n: jax.Array, floor: jax.Array) -> jax.Array:
        higher = floor | sign >> n.astype(jnp.uint32)
        return jnp.where(mass_of(ranks >= higher) >= target, higher, floor)

    floor = jax.lax.fori_loop(0, 32, try_bit, jnp.zeros_like(ranks[..., :1]))
    level = ranks == floor
    missing = target - mass_of(ranks > floor)
    equals_before = jnp.cumsum(level, axis=-1, dtype=jnp.int32) - 1
    return (ranks > floor) | (level & (equals_before * mass < missing))


def _draw(weights: jax.Array, uniform: jax.Array) -> jax.Array:
    """The first entry whose running total passes a uniform share of the whole: [..., 1]."""
    # Summed in parallel, the totals may wobble, so an entry with no weight is ruled out by name.
    totals = jnp.where(weights > 0, jnp.cumsum(weights, axis=-1), -1)
    whole = totals.max(axis=-1, keepdims=True)
    passed = totals >= whole * uniform
    return jnp.argmax(passed, axis=-1, keepdims=True).astype(jnp.int32)
