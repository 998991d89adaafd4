"""Guesses change how many passes a text takes, and never the text."""

import functools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnjax import TextSession
from nnjax.data import ByteTokenizer, CharTokenizer
from nnjax.decoding.engine import Engine
from nnjax.errors import InputError
from tests.helpers import LLAMA, lively_params, need_compiler, random_params, random_tokens
from tests.parts import mine

MODEL, TOKENIZER = replace(LLAMA, depth=1, context=40), CharTokenizer("abcdefghijklmnopq")
SOURCE = MODEL, lively_params(MODEL), TOKENIZER
OTHER = replace(MODEL, context=24)
DRAFTS = {
    "lookup": "lookup",
    "itself": SOURCE,
    "other": (OTHER, random_params(OTHER, 1), TOKENIZER),
}


@functools.cache
def session(draft=None):
    need_compiler()
    return TextSession(SOURCE, "cpu", implementation="native", draft=DRAFTS.get(draft))


@pytest.fixture
def checks(monkeypatch):
    """For each pass that checked guesses, those guesses."""
    seen, decode = [], Engine.decode
    monkeypatch.setattr(
        Engine, "decode", lambda *x: seen.extend(x[-1].guesses.values()) or decode(*x)
    )
    return seen


@pytest.mark.parametrize("draft", DRAFTS)
@settings(max_examples=25)
@given(
    prompt=st.lists(st.integers(0, 3), min_size=1, max_size=38),
    options=st.fixed_dictionaries(
        {
            "max_tokens": st.integers(1, 50),
            "seed": st.integers(0, 9),
            "temperature": st.sampled_from([0, 0.5, 1]),
            "repetition_penalty": st.sampled_from([1, 1.5]),
            "end_ids": st.lists(st.integers(0, 16), max_size=1),
            "stop": st.sampled_from([None, "ab"]),
        }
    ),
)
def test_the_text_and_its_scores_are_the_same(draft, prompt, options):
    options |= {"log_probabilities": True, "stride": 20}
    plain, guessed = (session(each).complete(prompt, **options) for each in (None, draft))
    assert (guessed.ids, guessed.text, guessed.reason) == (plain.ids, plain.text, plain.reason)
    assert guessed.log_probabilities == pytest.approx(plain.log_probabilities, abs=1e-5)


def test_rows_of_a_batch_accept_their_own_guesses_in_xla_too(backend, checks):
    prompts, options = [[1, 2] * 3, [3], [5, 6, 5]], {"max_tokens": 30, "temperature": 0}
    expected = TextSession(SOURCE, backend).complete(prompts, seed=0, **options)
    assert (
        TextSession(SOURCE, backend, draft="lookup").complete(prompts, seed=0, **options)
        == expected
    )
    assert checks


def test_a_draft_that_is_right_gives_five_tokens_a_pass_also_when_sampling(checks):
    ids = session("itself").complete([1], max_tokens=5, seed=4).ids
    assert checks == [ids[:4]]


def test_guessing_pauses_while_it_loses(checks):
    model = replace(MODEL, context=600)
    guesser = TextSession((model, random_params(model), TOKENIZER), draft="lookup")
    guesser.complete(random_tokens(290).tolist(), max_tokens=300, temperature=50, seed=0)
    assert 3 <= len(checks) <= 16  # of about 200 chances


def test_what_cannot_speculate_is_refused():
    with pytest.raises(InputError, match="another tokenizer"):
        TextSession(SOURCE, draft=(*SOURCE[:2], CharTokenizer("ABCDEFGHIJKLMNOPQ")))
    with pytest.raises(InputError, match="cannot rewind"):
        TextSession((mine.hybrid(), random_params(mine.hybrid()), ByteTokenizer()), draft="lookup")
