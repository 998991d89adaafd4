import jax
import numpy as np
import pytest

from nnjax import losses
from nnjax.errors import InputError
from tests import oracles
from tests.helpers import GPT2, assert_close, normal, random_params, random_tokens

LOGITS, LABELS = normal(2, 4, 8), random_tokens(2, 4, vocab=8)
ANSWER = np.array([[False, False, True, True], [False, True, True, True]])


def test_the_labels_of_a_prompt_do_not_matter(backend):
    expected = oracles.cross_entropy(oracles.wide(LOGITS), LABELS)[ANSWER].mean()
    for other in (0, 5, -100, 999):
        labels = np.where(ANSWER, LABELS, other)
        assert_close(losses.cross_entropy(LOGITS, labels, mask=ANSWER), expected)
        assert_close(jax.jit(losses.cross_entropy)(LOGITS, labels, mask=ANSWER), expected)


def test_ignoring_a_label_is_explicit(backend):
    labels = np.where(ANSWER, LABELS, -100)
    with pytest.raises(InputError, match=r"Label -100 .* ignore_label"):
        losses.cross_entropy(LOGITS, labels)
    expected = oracles.cross_entropy(oracles.wide(LOGITS), LABELS)[ANSWER].mean()
    assert_close(losses.cross_entropy(LOGITS, labels, ignore_label=-100), expected)


def test_nothing_counted_costs_nothing(backend):
    loss, grad = jax.value_and_grad(losses.cross_entropy)(LOGITS, LABELS, mask=ANSWER & False)
    assert loss == 0
    assert not grad.any()


def test_binary_cross_entropy_and_squared_error(backend):
    x, targets = normal(9), normal(9, seed=1) ** 2 % 1
    p = 1 / (1 + np.exp(-oracles.wide(x)))
    expected = -np.mean(targets * np.log(p) + (1 - targets) * np.log(1 - p))
    assert_close(losses.binary_cross_entropy(x, targets), expected)
    assert_close(losses.binary_cross_entropy(np.float32([500, -500]), np.float32([0, 0])), 250)
    assert_close(losses.squared_error(x, targets), np.mean((x - targets) ** 2))


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(InputError, match=r"\(3,\) and \(3, 1\)"):
        losses.squared_error(normal(3), normal(3, 1))


def test_next_token_loss_shifts_the_labels_and_counts_them(backend):
    params, tokens = random_params(GPT2), random_tokens(2, 4)
    each = oracles.cross_entropy(oracles.decoder(GPT2, params, tokens[:, :-1]), tokens[:, 1:])
    loss_fn = jax.jit(losses.next_token_loss(GPT2))
    assert_close(loss_fn(params, tokens), (each.mean(), {"weight": 6}))
    masked = loss_fn(params, {"tokens": tokens, "mask": ANSWER})
    assert_close(masked, (each[ANSWER[:, 1:]].mean(), {"weight": 5}))
