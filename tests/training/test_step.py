import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnjax
from nnjax.errors import InputError
from nnjax.losses import next_token_loss
from nnjax.training import init_state, make_optimizer
from tests.helpers import GPT2, assert_close, assert_identical, normal, random_params, random_tokens

W = {"w": normal(3)}
ROWS = {"x": normal(4, 3), "y": normal(4)}


def regression(params, batch, key):
    return jnp.mean((batch["x"] @ params["w"] - batch["y"]) ** 2)


def gradient(w, x, y):
    x = x.astype(np.float64)
    return 2 * x.T @ (x @ w - y) / len(y)


def one_step(loss_fn, params, batch, optimizer=None, model_state=None, **options):
    optimizer = optimizer or optax.sgd(1.0)
    state = init_state(params, optimizer, jax.random.key(0), model_state)
    return nnjax.make_step(loss_fn, optimizer, **options)(params, state, batch)


@pytest.mark.core
@pytest.mark.parametrize("clip_norm", [None, 0.01, 1e6])
def test_a_step_follows_the_clipped_gradient(backend, clip_norm):
    params, state, metrics = one_step(regression, W, ROWS, clip_norm=clip_norm)
    slope = gradient(W["w"], **ROWS)
    norm = np.linalg.norm(slope)
    assert_close(params["w"], W["w"] - slope * min(1, (clip_norm or norm) / norm), 1e-5)
    assert_close(metrics["grad_norm"], norm)
    assert int(state.step) == 1


@pytest.mark.core
def test_micro_batches_of_1_9_and_0_tokens_give_the_joined_update(backend):
    batch = {"tokens": random_tokens(3, 10), "mask": np.arange(10) <= np.array([[1], [9], [0]])}
    whole, parts = (
        one_step(next_token_loss(GPT2), random_params(GPT2), batch, accumulate=count)
        for count in (1, 3)
    )
    assert_close((parts[0], parts[2]), (whole[0], whole[2]))
    assert parts[2]["weight"] == 10


def masked_mean(params, batch, key):
    """Careless on purpose: with nothing counted, it is 0 / 0."""
    errors = (batch["x"] @ params["w"] - batch["y"]) ** 2
    return jnp.sum(errors * batch["on"]) / batch["on"].sum(), {"weight": batch["on"].sum()}


@settings(max_examples=10)
@given(st.lists(st.booleans(), min_size=4, max_size=4), st.sampled_from([2, 4]))
def test_accumulation_is_the_mean_over_whatever_rows_count(backend, on, count):
    on = np.array(on)
    params, _, metrics = one_step(masked_mean, W, ROWS | {"on": on}, accumulate=count)
    slope = gradient(W["w"], ROWS["x"][on], ROWS["y"][on]) if on.any() else 0
    assert_close(params["w"], W["w"] - slope)
    assert np.isfinite(metrics["loss"])


def test_each_step_and_micro_batch_has_its_own_key(backend):
    def loss_fn(params, drawn, batch, key):
        return params**2, ({}, jnp.roll(drawn, 1).at[0].set(jax.random.uniform(key)))

    step = nnjax.make_step(loss_fn, optax.sgd(0.1), accumulate=2)
    state = init_state(1.0, optax.sgd(0.1), jax.random.key(0), jnp.zeros(4))
    for _ in range(2):
        _, state, _ = step(1.0, state, np.zeros(2))
    assert len(set(state.model_state.tolist()) - {0}) == 4


def test_a_frozen_leaf_is_bit_identical_under_weight_decay(backend):
    before, optimizer = random_params(GPT2), make_optimizer("adamw", 0.1, weight_decay=0.1)
    frozen = ["tokens", "blocks/*/qkv/kernel"]
    after, _, _ = one_step(
        next_token_loss(GPT2), before, random_tokens(2, 9), optimizer, frozen=frozen
    )
    for pick in (lambda p: p["tokens"], lambda p: p["blocks"]["attention"]["qkv"]["kernel"]):
        assert_identical(pick(after), pick(before))
    same = jax.tree.leaves(jax.tree.map(np.array_equal, after, before))
    assert sum(same) == 2


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.polyak_sgd(),
        optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau()),
        optax.MultiSteps(optax.adam(0.3), 2),
    ],
    ids=["lbfgs", "polyak", "plateau", "multi-steps"],
)
def test_optimizers_that_need_more_than_gradients(backend, optimizer):
    rows = {"x": normal(8, 3), "y": normal(8, 3) @ np.ones(3, np.float32)}
    params, state = W, init_state(W, optimizer, jax.random.key(0))
    step = nnjax.make_step(regression, optimizer)
    for _ in range(200):
        params, state, metrics = step(params, state, rows)
        if metrics["loss"] < 1e-5:
            break
    assert_close(params["w"], np.ones(3), 0.03)


@pytest.mark.parametrize("donate", [False, True])
def test_arguments_are_donated_only_on_request(backend, donate):
    params = jax.tree.map(jnp.array, W)
    one_step(regression, params, ROWS, donate=donate)
    assert params["w"].is_deleted() == (donate and backend != "metal")


@pytest.mark.parametrize(
    ("loss_fn", "options", "message"),
    [
        (lambda p, b, k: b["x"] @ p["w"], {}, r"scalar loss.*\[4\]"),
        (regression, {"accumulate": 3}, "4 rows.*multiple of 3"),
        (regression, {"frozen": ["v"]}, "'v' matches no leaf"),
        (regression, {"clip_norm": 0}, "clip_norm must be"),
        (lambda p, s, b, k: p["w"].sum(), {"model_state": 0.0}, "model_state"),
    ],
)
def test_mistakes_are_named(loss_fn, options, message):
    with pytest.raises(InputError, match=message):
        one_step(loss_fn, W, ROWS, **options)
