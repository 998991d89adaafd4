from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnjax import reference
from nnjax.decoding import Sampling, sample
from nnjax.errors import InputError
from tests.helpers import assert_close, normal

HALVES = np.log([0.5, 0.25, 0.125, 0.125])
draw = jax.jit(sample)


def shares(logits, **settings):
    rows = np.tile(np.float32(logits), (20_000, 1))
    tokens = draw(rows, jax.random.key(0), Sampling(**settings))
    return np.bincount(tokens, minlength=len(logits)) / len(rows)


@pytest.mark.core
@pytest.mark.parametrize(
    ("logits", "settings", "expected"),
    [
        ([1, 1.001, 0], {"temperature": 0}, [0, 1, 0]),
        ([1, 1.001, 0], {"temperature": 1e-40}, [0, 1, 0]),
        ([1, 1.001, 0], {"temperature": 1e-29}, [0, 1, 0]),
        ([5, 5, 1], {"temperature": 0}, [1, 0, 0]),
        ([5, 5, 1], {"top_k": 1}, [1, 0, 0]),
        (HALVES, {"top_k": 0}, [0.5, 0.25, 0.125, 0.125]),
        (HALVES, {"top_k": 10**12}, [0.5, 0.25, 0.125, 0.125]),
        (HALVES, {"top_p": 0.6}, [2 / 3, 1 / 3, 0, 0]),
        (HALVES, {"top_p": 0}, [1, 0, 0, 0]),
        (HALVES, {"top_p": 1e-8}, [1, 0, 0, 0]),
        ([0, -np.inf, 0], {"temperature": 1e30}, [0.5, 0, 0.5]),
    ],
)
def test_edge_settings(backend, logits, settings, expected):
    seen = shares(logits, **settings)
    assert_close(seen, np.array(expected), 0.015)
    assert (seen > 0).tolist() == [share > 0 for share in expected]


@given(st.integers(0, 999), st.floats(0.3, 3), st.integers(0, 8), st.floats(0.05, 1))
def test_draws_follow_the_filtered_distribution(backend, seed, temperature, top_k, top_p):
    logits = normal(7, seed=seed)
    ranking = np.argsort(-logits)[: top_k or None]
    expected = np.zeros(7)
    for token, p in zip(ranking, reference.softmax(logits[ranking] / temperature)[0], strict=True):
        expected[token] = p if expected.sum() < top_p else 0
    seen = shares(logits, temperature=temperature, top_k=top_k, top_p=top_p)
    assert_close(seen, expected / expected.sum(), 0.015)


@pytest.mark.parametrize(
    "settings",
    [{"temperature": -1}, {"temperature": np.nan}, {"top_k": -1}, {"top_k": 0.5}, {"top_p": 1.1}],
)
def test_impossible_settings_are_refused(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Sampling(**settings)


@pytest.mark.parametrize("form", ["auto", "pallas_interpret"])
def test_a_large_vocabulary_is_drawn_alike_with_and_without_a_sort(backend, form):
    logits = np.round(normal(40, 300), 1)  # with ties
    draw = jax.jit(partial(sample, implementation=form))
    for top_k in (1, 5, 64, 65, 0):
        # The same draw among only the best, which are too few to be anything but sorted.
        best = np.argsort(-logits, kind="stable")[:, : top_k or 256]
        logits_kept = np.where(top_k or (np.arange(300) == best[..., None]).any(1), logits, -np.inf)
        sampling, key = Sampling(0.8, top_k, 0.9), jax.random.key(top_k)
        ranks = sample(np.take_along_axis(logits, best, 1), key, sampling)
        assert draw(logits_kept, key, sampling).tolist() == best[np.arange(40), ranks].tolist()
