import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnjax.algorithms import CRF
from nnjax.errors import InputError

TAGS = 3


def random_crf(seed, time):
    rng, crf = np.random.default_rng(seed), CRF(TAGS)
    crf.transitions = rng.normal(size=crf.transitions.shape)
    return crf, rng.normal(size=(2, time, TAGS))


def every_path(crf, emissions):
    """Each path's probability, by listing them all."""
    scores = {}
    for path in itertools.product(range(TAGS), repeat=len(emissions)):
        moves = itertools.pairwise([TAGS, *path, TAGS])
        scores[path] = sum(crf.transitions[move] for move in moves)
        scores[path] += sum(emissions[time, tag] for time, tag in enumerate(path))
    total = sum(map(np.exp, scores.values()))
    return {path: np.exp(score) / total for path, score in scores.items()}


masks = st.lists(st.lists(st.booleans(), min_size=4, max_size=4), min_size=2, max_size=2)


@given(st.integers(0, 999), masks | st.just([[True, False, False, False], [True] * 4]))
def test_every_answer_equals_enumeration_whatever_the_mask(seed, mask):
    (crf, emissions), mask = random_crf(seed, 4), np.array(mask)
    emissions[~mask] = np.nan
    marginals, best = crf.marginals(emissions, mask), crf.viterbi(emissions, mask)
    for row, real in enumerate(mask):
        paths = every_path(crf, emissions[row, real])
        tags = np.full((len(paths), 4), -1)
        tags[:, real] = list(paths)
        repeated = [row] * len(paths)
        found = np.exp(crf.log_likelihood(emissions[repeated], tags, mask[repeated]))
        np.testing.assert_allclose(found, list(paths.values()))
        assert found.sum() == pytest.approx(1)
        expected = np.einsum("p,ptk->tk", found, tags[..., None] == np.arange(TAGS))
        np.testing.assert_allclose(marginals[row], expected, atol=1e-12)
        assert best[row].tolist() == tags[found.argmax()].tolist()


def test_gradients_equal_finite_differences():
    crf, emissions = random_crf(0, 4)
    tags, mask = [[0, 2, 1, 1], [2, -1, 0, -1]], [[1, 1, 1, 1], [1, 0, 1, 0]]
    loss, *gradients = crf.gradients(emissions, tags, mask)
    assert loss == pytest.approx(-crf.log_likelihood(emissions, tags, mask).mean())
    for array, gradient in zip((emissions, crf.transitions), gradients, strict=True):
        for index in np.ndindex(array.shape):
            array[index] += 1e-7
            slope = (-crf.log_likelihood(emissions, tags, mask).mean() - loss) / 1e-7
            array[index] -= 1e-7
            assert gradient[index] == pytest.approx(slope, abs=1e-5)


def test_a_forbidden_move_is_never_taken_and_large_scores_do_not_overflow():
    crf, emissions = random_crf(0, 300)
    crf.transitions[0, 0] = -np.inf
    emissions[..., 0] += 1e4
    best = crf.viterbi(emissions)
    assert not ((best[:, 1:] == 0) & (best[:, :-1] == 0)).any()
    assert all(np.isfinite(part).all() for part in crf.gradients(emissions, best))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda crf: crf.viterbi(np.zeros((2, 3))), "Expected emissions"),
        (lambda crf: crf.viterbi(np.full((1, 2, 3), np.nan)), "NaN"),
        (lambda crf: crf.marginals(np.full((1, 2, 3), -np.inf)), "Every path of row 0"),
        (lambda crf: crf.log_likelihood(np.zeros((1, 2, 3)), [[0, 3]]), "Tag 3"),
        (lambda crf: crf.gradients(np.zeros((1, 2, 3)), [0, 1]), "tags must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call(CRF(TAGS))
