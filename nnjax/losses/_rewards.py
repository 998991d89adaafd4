"""Group relative policy optimization (Shao et al., 2024)."""

from typing import Any

import jax
import jax.numpy as jnp

from nnjax._checks import check_number
from nnjax._tree import Params
from nnjax.errors import InputError
from nnjax.losses._arrays import require_same_shape
from nnjax.losses._reference import reference_of
from nnjax.losses.tokens import LossFn, for_model, grouped_log_probabilities, masked_mean


def group_advantages(rewards: jax.Array) -> jax.Array:
    """GRPO's advantages: how far each reward lies above its group's mean.

    Args:
        rewards: [prompts, group].

    Returns:
        [prompts, group], in standard deviations of the group.

    >>> group_advantages(jnp.array([[0.0, 1.0, 2.0], [5.0, 5.0, 5.0]])).round().tolist()
    [[-1.0, 0.0, 1.0], [0.0, 0.0, 0.0]]
    """
    if rewards.ndim != 2 or rewards.shape[1] < 2:
        raise InputError(
            f"rewards must be [prompts, group], with a group of 2 or more; got {[*rewards.shape]}."
        )
    rewards = rewards - rewards[:, :1]  # so that equal ones give 0 exactly, however large they are
    spread = jnp.std(rewards, axis=1, keepdims=True, ddof=1)
    return (rewards - jnp.mean(rewards, axis=1, keepdims=True)) / (spread + 1e-4)


def grpo(
    scores: jax.Array,
    advantages: jax.Array,
    mask: Any,
    *,
    old_scores: jax.Array | None = None,
    reference_scores: jax.Array | None = None,
    beta: float = 0.0,
    clip: float = 0.2,
) -> jax.Array:
    """The clipped surrogate, as a mean over each answer's tokens and then over the answers.

    Args:
        scores: [..., time], each token's log-probability.
        advantages: [...], one for each answer.
        mask: True at the answers' tokens.
        old_scores: those of the model that drew the answers, if it has been updated since.
        reference_scores: those of a reference model.
        beta: the weight of an estimate of the KL divergence from the reference.
        clip: how far a token's probability may move from its old one, as a share, and still gain.

    Returns:
        A scalar.

    >>> float(grpo(jnp.zeros((2, 3)), jnp.array([1.0, 3.0]), jnp.ones((2, 3), bool)))
    -2.0
    """
    require_same_shape("scores", scores, "mask", mask)
    require_same_shape("advantages", advantages, "the scores' rows", scores[..., 0])
    old = jax.lax.stop_gradient(scores if old_scores is None else old_scores)
    ratios = jnp.exp(jnp.where(mask, scores - old, 0))
    advantages = advantages[..., None]
    gains = jnp.minimum(ratios * advantages, ratios.clip(1 - clip, 1 + clip) * advantages)
    loss = -jnp.mean(masked_mean(gains, mask, axis=-1))
    if not beta:
        return loss
    if reference_scores is None:
        raise InputError("beta weighs the divergence from reference_scores. Give those too.")
    return loss + beta * _divergence(scores, reference_scores, mask, ratios)


def reward_loss(model: Any, *, beta: float = 0.0, temperature: float = 1.0) -> LossFn:
    """Group relative policy optimization (GRPO), on the batches of `training.Rollouts`.

    A batch has `tokens` [prompts, group, time], drawn by this very model and padded on the right; a
    `mask` that is True at the answers; and `rewards` [prompts, group]. Dropout is off.

    Args:
        model: a language model.
        beta: the weight of the KL divergence from a reference; see `with_reference`.
        temperature: that at which the answers were drawn.

    Returns:
        A `loss_fn(params, batch, key)`. Its gradient is that of `grpo`, whose own value is near 0
        whatever the model does. So its value is what the run lowers: `beta * kl - reward`. Those
        two and `length` are the metrics.

    >>> from nnjax.models import Decoder
    >>> model = Decoder.llama(vocab=16, width=16, depth=1, heads=2, context=8)
    >>> tokens = jnp.array([[[1, 2], [1, 3]]])  # one prompt, and two answers
    >>> batch = {"tokens": tokens, "mask": tokens > 1, "rewards": jnp.array([[1.0, 0.0]])}
    >>> float(jax.jit(reward_loss(model))(model.init(jax.random.key(0)), batch)[0])
    -0.5
    """
    check_number("beta", beta, at_least=0)
    check_number("temperature", temperature, above=0)

    def loss_fn(
        params: Params, batch: Any, key: jax.Array | None = None
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        tokens = batch["tokens"]
        mask = batch["mask"]
        rewards = batch["rewards"]
        scores = grouped_log_probabilities(model, params, tokens, temperature)
        reference = None
        metrics = {"reward": jnp.mean(rewards), "length": jnp.mean(mask.sum(axis=2))}
        if beta:
            reference = grouped_log_probabilities(*reference_of(model, params), tokens, temperature)
            metrics["kl"] = _divergence(scores, reference, mask)
        advantages = group_advantages(rewards)
        surrogate = grpo(scores, advantages, mask, reference_scores=reference, beta=beta)
        value = jax.lax.stop_gradient(beta * metrics.get("kl", 0) - metrics["reward"])
        return value + (surrogate - jax.lax.stop_gradient(surrogate)), metrics

    return for_model(loss_fn, model)


def _divergence(
    scores: jax.Array, reference_scores: jax.Array, mask: Any, ratios: Any = 1
) -> jax.Array:
    """An estimate of KL(model, reference) from the drawn tokens alone, which is never negative.

    Weighted by the `ratios` of new probabilities to old, its gradient is unbiased too.
    """
    gaps = jnp.where(mask, reference_scores - scores, 0)
    return jnp.mean(masked_mean(ratios * (jnp.expm1(gaps) - gaps), mask, axis=-1))
