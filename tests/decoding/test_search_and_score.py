import itertools
from dataclasses import replace

import numpy as np
import pytest

from nnjax import TextSession
from nnjax.data import CharTokenizer
from nnjax.decoding import beam_search, log_probabilities
from nnjax.errors import InputError
from tests import oracles
from tests.helpers import GPT2, LLAMA, assert_close, lively_params, random_params, random_tokens


def scores(model, params, ids):
    ids = np.array(ids)
    return -oracles.cross_entropy(oracles.decoder(model, params, ids[None, :-1])[0], ids[1:])


@pytest.mark.core
def test_a_beam_wide_enough_finds_what_enumeration_does(backend):
    model = replace(GPT2, vocab=3)
    params = random_params(model)
    found = beam_search(model, params, [2, 0], beams=9, max_tokens=3, backend=backend)
    every = map(list, itertools.product(range(3), repeat=3))
    every = [(new, scores(model, params, [2, 0, *new])[1:].mean()) for new in every]
    assert_close(found, sorted(every, key=lambda pair: -pair[1])[:9])


@pytest.mark.parametrize("length", [1, 2, 13, 14, 31])
def test_each_token_is_scored_once_with_half_a_context_or_more(backend, length):
    params, ids = lively_params(LLAMA), random_tokens(length)
    starts = [max((n - 1) // 6 - 1, 0) * 6 for n in range(length)]
    expected = [scores(LLAMA, params, ids[starts[n] : n + 1])[-1] for n in range(1, length)]
    assert_close(log_probabilities(LLAMA, params, ids, backend=backend), np.array(expected))


def test_a_session_scores_and_searches_text(backend):
    params, tokenizer = lively_params(LLAMA), CharTokenizer("abcdefghijklmnopq")
    session = TextSession((LLAMA, params, tokenizer), backend)
    expected = np.exp(-scores(LLAMA, params, tokenizer.encode("fading")).mean())
    assert session.perplexity("fading") == pytest.approx(expected, 1e-4)
    ((text, _),) = session.beam_search("ab", beams=1, max_tokens=11)
    assert text == tokenizer.decode(oracles.greedy(LLAMA, params, [0, 1], 11))
    with pytest.raises(InputError, match="two tokens"):
        session.perplexity("a")
    with pytest.raises(InputError, match="within the context of 12"):
        session.beam_search("ab", max_tokens=12)
