"""The pure functions: sampling and scoring under JAX's transformations."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nnjax.decoding import Sampling, generate, sample_sequences, token_log_probabilities
from nnjax.errors import InputError
from nnjax.models import LoRA
from tests import oracles
from tests.helpers import LLAMA, assert_close, lively_params, random_params, random_tokens

MODEL, KEY = replace(LLAMA, depth=1, context=16), jax.random.key(3)
PARAMS, PROMPTS = lively_params(MODEL), random_tokens(3, 5)
MASK = np.array([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [1, 0, 0, 0, 0]], bool)
RULES = {"temperature": 1.5, "top_p": 0.9, "repetition_penalty": 1.3}
sampled = partial(sample_sequences, MODEL, max_tokens=9, mask=MASK, end_ids=[4])


@pytest.mark.core
def test_each_row_is_what_generate_draws_up_to_its_end_token():
    found = jax.device_get(jax.jit(sampled)(PARAMS, PROMPTS, KEY, sampling=Sampling(**RULES)))
    for n, seed in enumerate(jax.random.bits(KEY, [3], "u4").tolist()):
        prompt = PROMPTS[n, MASK[n]].tolist()
        new = generate(MODEL, PARAMS, prompt, max_tokens=9, seed=seed, **RULES)
        new = new[: new.index(4) + 1] if 4 in new else new
        assert found.tokens[n, found.mask[n]].tolist() == prompt + new
        assert found.tokens[n, found.drawn[n]].tolist() == new
    assert found.drawn.sum(axis=1).min() < 9 == found.drawn.sum(axis=1).max()


def test_vmap_gives_a_group_of_samples_for_each_prompt():
    keys, one = jax.random.split(KEY, 3), jax.jit(partial(sampled, PARAMS, PROMPTS))
    groups = jax.jit(jax.vmap(one))(keys)
    assert groups.tokens.tolist() == [one(key).tokens.tolist() for key in keys]
    assert groups.tokens[0].tolist() != groups.tokens[1].tolist()


def expected_scores(params, temperature=1):
    scores = np.zeros(PROMPTS.shape)
    for n in range(2):  # the last row has one token
        ids = PROMPTS[n, MASK[n]]
        logits = oracles.decoder(MODEL, params, ids[None, :-1])[0] / temperature
        scores[n, np.flatnonzero(MASK[n])[1:]] = -oracles.cross_entropy(logits, ids[1:])
    return scores


def test_scores_and_their_gradient_are_those_of_float64():
    def score(params):
        return token_log_probabilities(MODEL, params, PROMPTS, mask=MASK, temperature=2.0)

    assert_close(jax.jit(score)(PARAMS), expected_scores(PARAMS, 2))
    gradient, direction = (
        jax.jit(jax.grad(lambda p: score(p).sum()))(PARAMS),
        random_params(MODEL, 1),
    )

    def moved(step):
        params = jax.tree.map(lambda x, d: np.float64(x) + step * np.float64(d), PARAMS, direction)
        return expected_scores(params, 2).sum()

    slope = sum(map(np.vdot, jax.tree.leaves(gradient), jax.tree.leaves(direction)))
    assert slope == pytest.approx((moved(1e-6) - moved(-1e-6)) / 2e-6, 1e-3)


def test_a_policy_gradient_through_both_teaches_an_adapter_a_token():
    model = LoRA(MODEL, rank=4)
    params = model.init(KEY) | {"base": random_params(MODEL)}

    def loss(adapter, key):
        own = params | {"lora": adapter}
        text = sample_sequences(model, own, np.ones((64, 1), int), key, max_tokens=4)
        reward = jnp.mean(text.tokens == 7, axis=1, where=text.drawn)
        scores = token_log_probabilities(model, own, text.tokens, mask=text.mask)
        return -jnp.mean(
            (reward - reward.mean()) * (scores * text.drawn).sum(axis=1)
        ), reward.mean()

    step, adapter, rewards = jax.jit(jax.grad(loss, has_aux=True)), params["lora"], []
    for key in jax.random.split(KEY, 60):
        gradient, reward = jax.device_get(step(adapter, key))
        adapter = jax.tree.map(lambda x, g: np.asarray(x) - 0.02 * np.sign(g), adapter, gradient)
        rewards.append(reward)
    assert np.mean(rewards[-10:]) > 1.5 * np.mean(rewards[:5])


def test_bad_input_is_named():
    with pytest.raises(InputError, match="do not fit in the context of 16"):
        sampled(PARAMS, PROMPTS, KEY, max_tokens=12)
    with pytest.raises(InputError, match=r"ids \[batch, time\]"):
        sampled(PARAMS, [1, 2], KEY)
    with pytest.raises(InputError, match="mask must have the prompts' shape"):
        sampled(PARAMS, PROMPTS[:2], KEY)
    with pytest.raises(InputError, match="a time of 2 or more"):
        token_log_probabilities(MODEL, PARAMS, [[1]])
