from dataclasses import replace

import numpy as np
import pytest

from nnjax.data import ByteTokenizer, CharTokenizer
from nnjax.decoding import generate, stream, stream_text
from nnjax.errors import InputError, NonFiniteError
from nnjax.telemetry import Counts
from tests import oracles
from tests.helpers import GPT2, LLAMA, compilations, lively_params, random_params, random_tokens


@pytest.mark.core
@pytest.mark.parametrize("family", [GPT2, LLAMA], ids=["gpt2", "llama"])
@pytest.mark.parametrize("length", [1, 7, 8, 9])
def test_greedy_text_equals_a_fresh_pass_over_the_kept_window(backend, family, length):
    model = replace(family, context=8, tied_head=False)
    params, ids = lively_params(model), random_tokens(length).tolist()
    new = generate(model, params, ids, max_tokens=20, temperature=0, backend=backend)
    assert new == oracles.greedy(model, params, ids, 20)
    assert len(set(new)) > 3


@pytest.mark.parametrize("stride", [3, 8])
def test_a_stride_drops_that_many_tokens_at_once(backend, stride):
    model = replace(LLAMA, context=8, tied_head=False)
    params, ids = lively_params(model), random_tokens(6).tolist()
    new = generate(model, params, ids, max_tokens=40, temperature=0, stride=stride, backend=backend)
    assert new == oracles.greedy(model, params, ids, 40, stride)
    assert new != oracles.greedy(model, params, ids, 40)


def test_a_seed_repeats_its_sample_whatever_the_length(backend):
    def sample(seed, count=40):
        return generate(
            GPT2, random_params(GPT2), [1], max_tokens=count, seed=seed, backend=backend
        )

    assert sample(1) == sample(1) != sample(2)
    assert sample(1, 17) == sample(1)[:17]
    assert sample(1, 0) == []


def test_new_prompts_and_settings_compile_nothing(backend):
    model = replace(GPT2, context=100)
    params = random_params(model)
    with compilations() as count:
        generate(model, params, [1, 2], max_tokens=2, backend=backend)
        assert (first := count()) > 0
        for n in range(1, 41):
            settings = {"temperature": n % 3 and n / 20, "top_k": n % 5, "top_p": n / 40, "seed": n}
            generate(model, params, [1] * n, max_tokens=n % 7, backend=backend, **settings)
        assert count() == first


def test_tokens_return_in_runs(backend):
    model, counts = replace(GPT2, context=100), Counts()
    options = {"max_tokens": 90, "backend": backend, "counts": counts}
    assert list(map(len, stream(model, random_params(model), [1] * 5, **options))) == [32, 32, 26]
    assert counts.syncs == counts.readbacks == 3


@pytest.mark.parametrize("alphabet", ["abcdefghijklmnopq", "abcdefghijklmnop\n"])
def test_an_empty_prompt_starts(backend, alphabet):
    options = {"max_tokens": 9, "backend": backend}
    pieces = stream_text(GPT2, random_params(GPT2), CharTokenizer(alphabet), "", **options)
    assert len("".join(pieces)) == 9


def test_bad_prompts_and_bad_weights_are_reported():
    params = random_params(GPT2)
    for prompt, message in (([], "one or more ids"), ([17], "id 17"), ([[1]], "shape")):
        with pytest.raises(InputError, match=message):
            generate(GPT2, params, prompt)
    with pytest.raises(InputError, match="has 256 tokens and the model 17"):
        stream_text(GPT2, params, ByteTokenizer(), "a")
    params["final_norm"]["scale"][0] = np.nan
    with pytest.raises(NonFiniteError):
        generate(GPT2, params, [1])
