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


def shares(logits, seen=(), **settings):
    rows = np.tile(np.float32(logits), (20_000, 1))
    seen = np.isin(np.arange(len(logits)), seen)
    tokens = draw(rows, jax.random.key(0), Sampling(**settings), seen=seen)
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
        (HALVES, {"min_p": 0.3}, [2 / 3, 1 / 3, 0, 0]),
        (HALVES, {"min_p": 0.3, "top_k": 3}, [2 / 3, 1 / 3, 0, 0]),
        (HALVES, {"min_p": 1}, [1, 0, 0, 0]),
        ([-1, -1.5], {"temperature": 0, "repetition_penalty": 2, "seen": [0, 0, 0]}, [0, 1]),
        ([-1, -2], {"repetition_penalty": 2, "seen": [0, 0, 0]}, [0.5, 0.5]),
        ([4, 2], {"repetition_penalty": 2, "seen": [0]}, [0.5, 0.5]),
        ([0, -np.inf, 0], {"temperature": 1e30}, [0.5, 0, 0.5]),
    ],
)
def test_edge_settings(backend, logits, settings, expected):
    seen = shares(logits, **settings)
    assert_close(seen, np.array(expected), 0.015)
    assert (seen > 0).tolist() == [share > 0 for share in expected]
    assert_close(reference.token_probabilities(logits, **settings), np.array(expected))


SETTINGS = st.fixed_dictionaries(
    {
        "temperature": st.floats(0.3, 3),
        "top_k": st.integers(0, 8),
        "top_p": st.floats(0.05, 1) | st.just(1.0),
        "min_p": st.floats(0, 0.9),
        "repetition_penalty": st.floats(0.5, 3),
        "seen": st.lists(st.integers(0, 6), min_size=1),
    }
)


@given(st.integers(0, 999), SETTINGS)
def test_draws_follow_the_host_sampler(backend, seed, settings):
    logits = normal(7, seed=seed)
    expected = reference.token_probabilities(logits, **settings)
    assert_close(shares(logits, **settings), expected, 0.015)


@given(st.integers(0, 999), SETTINGS)
def test_the_host_sampler_follows_transformers(seed, settings):
    torch, rules = pytest.importorskip("torch"), pytest.importorskip("transformers")
    chain = rules.LogitsProcessorList(
        [
            rules.RepetitionPenaltyLogitsProcessor(settings["repetition_penalty"]),
            rules.TemperatureLogitsWarper(settings["temperature"]),
            rules.TopKLogitsWarper(settings["top_k"] or 7),
            rules.TopPLogitsWarper(settings["top_p"]),
            rules.MinPLogitsWarper(settings["min_p"]),
        ]
    )
    logits = normal(1, 7, seed=seed)
    expected = chain(torch.tensor([settings["seen"]]), torch.tensor(logits)).softmax(-1)
    assert_close(reference.token_probabilities(logits[0], **settings), expected[0].numpy())


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": np.nan},
        {"top_k": -1},
        {"top_k": 0.5},
        {"top_p": 1.1},
        {"min_p": -0.1},
        {"repetition_penalty": 0},
    ],
)
def test_impossible_settings_are_refused(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Sampling(**settings)


@pytest.mark.parametrize("form", ["auto", "pallas_interpret"])
def test_a_few_of_a_large_vocabulary_are_drawn_as_if_it_were_sorted(backend, form):
    logits = np.round(normal(40, 300), 1)  # with ties
    draw = jax.jit(partial(sample, implementation=form))
    for top_k in (1, 5, 64):
        best = np.argsort(-logits, kind="stable")[:, :top_k]
        sampling, key = Sampling(0.8, top_k, 0.9), jax.random.key(top_k)
        ranks = sample(np.take_along_axis(logits, best, 1), key, sampling)
        assert draw(logits, key, sampling).tolist() == best[np.arange(40), ranks].tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 65, "temperature": 1e30},
        {"top_k": 200, "temperature": 9},
        {"top_k": 100, "top_p": 0.7},
        {"top_p": 0.9, "temperature": 2},
        {"top_p": 0.8, "min_p": 0.2},
        {"top_p": 0},
        {"top_k": 10**6, "min_p": 0.1},
    ],
)
def test_a_large_vocabulary_is_cut_where_the_host_sampler_cuts_it(backend, settings):
    logits = np.round(normal(300) * 2) / 2  # with many ties, and zeros of both signs
    logits[7] = -np.inf
    seen, expected = shares(logits, **settings), reference.token_probabilities(logits, **settings)
    assert (seen > 0).tolist() == (expected > 0).tolist()
    assert_close(seen, expected, 0.01)
