import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnjax
from nnjax.errors import NonFiniteError
from nnjax.telemetry import check
from tests.helpers import LLAMA, needs_telemetry, random_params, random_tokens

pytestmark = pytest.mark.core
X = np.array([0.0, 1.0, 2.0], np.float32)


def masked_then_wrong(x):
    weights = jax.nn.softmax(jnp.where(x > 0, x, -jnp.inf))
    harmless = jnp.where(x > 0, jnp.log(x), 0)
    return harmless + jnp.log(weights) * x  # here


def only_in_the_gradient(x):
    def norm(x):
        return jnp.sqrt(jnp.sum(x[:1] ** 2))  # here

    return jax.grad(norm)(x)


def late_in_a_scan(x):
    def grow(carry, factor):
        return jax.lax.cond(factor > 0, lambda c: jnp.exp(c), lambda c: c, carry), carry  # here

    return jax.lax.scan(grow, x, jnp.arange(9.0))[0]


def inside_jaxs_own_function(x):
    jax.nn.log_softmax(x)
    return jax.nn.log_softmax(jnp.where(x > 5, x, -jnp.inf))  # here


def in_a_loop_of_unknown_length(x):
    return jax.lax.while_loop(lambda x: x[1] < 1e30, lambda x: x * x * 9, x * 1e5)  # here


@needs_telemetry
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (masked_then_wrong, "log gave infinity"),
        (only_in_the_gradient, "div gave infinity"),
        (late_in_a_scan, "exp gave infinity"),
        (inside_jaxs_own_function, "sub (in log_softmax) gave NaN"),
        (in_a_loop_of_unknown_length, "while gave infinity"),
    ],
)
def test_the_origin_is_the_one_that_reaches_a_result(function, words):
    x = jnp.asarray(X) * 1
    with check(nans=True) as diagnosis:
        jax.jit(function, donate_argnums=0)(x)
    [finding] = diagnosis.findings
    assert finding.message.startswith(words)
    assert finding.source.code.endswith("# here")


@needs_telemetry
def test_an_infinity_that_was_meant_is_passed_over_and_nothing_is_printed_twice(capsys):
    @jax.jit
    def step(best, x):
        jax.debug.print("once")
        return jnp.minimum(best, jnp.where(x > 1, x, jnp.inf))

    with check(nans=True) as diagnosis:
        best = step(jnp.full(3, jnp.inf), X)
        assert not diagnosis.findings
        jnp.sqrt(-best)
        jnp.sqrt(-best - 1)
    jax.effects_barrier()
    assert capsys.readouterr().out == "once\n"
    assert [each.source.code for each in diagnosis.findings] == ["jnp.sqrt(-best)"]


@needs_telemetry
def test_a_nan_in_the_data_names_its_argument():
    with check(nans=True) as diagnosis:
        jax.jit(lambda w, batch: w * batch["x"])(X, {"x": X * np.nan})
    assert diagnosis.findings[0].message.startswith("NaN came in with batch['x']")


def test_fit_says_where_from_a_step_between_logging_points():
    def loss_fn(params, batch, key):
        return jnp.mean(jnp.log(params["w"]) * batch)

    line = loss_fn.__code__.co_firstlineno + 1
    batches = iter([np.ones(2, np.float32)] * 20)
    with pytest.raises(NonFiniteError) as caught:
        nnjax.fit(loss_fn, {"w": 2.0}, optax.sgd(0.5), batches, steps=20, accumulate=2)
    assert re.search(
        rf"at step 6\. First, log gave NaN, at \S*test_non_finite.py:{line}\. Keep",
        str(caught.value),
    )


def test_fit_names_an_id_outside_the_vocabulary_and_a_part_that_overflows():
    loss_fn, params = nnjax.losses.next_token_loss(LLAMA), random_params(LLAMA)
    tokens = random_tokens(2, 9)
    with pytest.raises(NonFiniteError, match=r"gather.* gave NaN.*out of range"):
        nnjax.fit(loss_fn, params, optax.sgd(1), [tokens + 9], steps=1)
    for name in ("gate", "up"):
        params["blocks"]["feed_forward"][name]["kernel"][1] *= 1e25
    with pytest.raises(NonFiniteError, match=r"gave infinity, under .*feed_forward.*learning rate"):
        nnjax.fit(loss_fn, params, optax.sgd(1), [tokens], steps=1)
