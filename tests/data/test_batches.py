from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnjax.data import WordTokenizer, bucketed_batches, pad, random_batches, skip_grams
from nnjax.errors import InputError

sequences = st.lists(st.lists(st.integers(0, 9), max_size=8), min_size=1, max_size=6)


@given(sequences, st.integers(8, 10))
def test_padding_equals_list_arithmetic(rows, length):
    fills = [[-1] * (length - len(row)) for row in rows]
    for side, parts in (("right", (rows, fills)), ("left", (fills, rows))):
        ids, mask = pad(rows, length, value=-1, side=side)
        assert ids.tolist() == [a + b for a, b in zip(*parts, strict=True)]
        assert (mask == (ids >= 0)).all()


@given(sequences, st.integers(0, 99))
def test_a_row_comes_in_its_shortest_bucket_with_its_columns(rows, step):
    batch = bucketed_batches(rows, lengths=[8, 2, 5], batch=3, index=range(len(rows)))(step)
    for tokens, mask, index in zip(batch["tokens"], batch["mask"], batch["index"], strict=True):
        assert tokens[mask].tolist() == rows[index]
        assert len(tokens) == min(n for n in (2, 5, 8) if n >= len(rows[index]))


def test_a_row_is_as_likely_in_a_full_bucket_as_in_an_empty_one():
    draw = bucketed_batches([[1]] * 4 + [[1, 2]], lengths=[1, 2], batch=2, index=range(5))
    drawn = np.concatenate([draw(step)["index"] for step in range(2000)])
    np.testing.assert_allclose(np.bincount(drawn) / len(drawn), 0.2, atol=0.03)


def test_a_random_batch_depends_on_the_seed_and_the_step_alone():
    def rows(seed, step):
        batch = random_batches(x=np.arange(50), y=-np.arange(50), batch=20, seed=seed)(step)
        assert (batch["x"] == -batch["y"]).all()
        assert len(set(batch["x"])) == 20
        return batch["x"].tolist()

    assert rows(0, 1) == rows(0, 1) != rows(0, 2) != rows(1, 2)


def test_skip_grams_have_the_papers_frequencies():
    sentences, size = [[0, 1, 0, 2, 0], [3, 0, 4]], 200_000
    counts = np.array([4, 1, 1, 1, 1])
    kept, expected = np.minimum(np.sqrt(0.125 / (counts / 8)), 1), Counter()
    for words in sentences:
        for i, j in np.ndindex(len(words), len(words)):
            expected[words[i], words[j]] += (0 < abs(i - j) <= 2) * kept[words[i]] * kept[words[j]]
    batch = skip_grams(sentences, batch=size, window=2, negatives=1, common=0.125)(0)
    found = Counter(zip(batch["words"].tolist(), batch["contexts"][:, 0].tolist(), strict=True))
    assert set(found) == set(+expected)
    for pair, weight in expected.items():
        assert found[pair] / size == pytest.approx(weight / expected.total(), abs=0.004)
    noise = np.bincount(batch["contexts"][:, 1]) / size
    np.testing.assert_allclose(noise, counts**0.75 / np.sum(counts**0.75), atol=0.004)


def test_words_keep_their_accents_and_vowel_signs():
    tokenizer = WordTokenizer.train(["Café, CAFE\u0301!", "हिन्दी x_1"], 99)
    assert tokenizer.words == ("<unk>", "café", "हिन्दी", "x")
    assert tokenizer.encode("tea or café") == [0, 0, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pad([[1], [1, 2, 3]], 2), "Sequence 1 has 3 ids"),
        (lambda: pad(["text"]), "must be a list of ids"),
        (lambda: bucketed_batches([[1, 2, 3]], lengths=[2], batch=1), "longest bucket holds 2"),
        (lambda: bucketed_batches([[1]], lengths=[2], batch=1, y=[1, 2]), "same length"),
        (lambda: random_batches(x=[1, 2], batch=3), "batch must be"),
        (lambda: skip_grams([[1], [2]], batch=1), "a sentence of two"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
