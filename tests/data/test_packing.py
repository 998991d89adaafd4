from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnjax.data import (
    PackedBatches,
    bucketed_batches,
    consecutive_windows,
    random_batches,
    random_windows,
)
from nnjax.errors import InputError


def numbered(sizes):
    """Each document is its own number, repeated."""
    return [np.full(size, n + 1) for n, size in enumerate(sizes)]


def unpack(batch):
    for tokens, segments in zip(batch["tokens"], batch["segment_ids"], strict=True):
        yield from (tuple(tokens[segments == n]) for n in range(1, segments.max() + 1))


@given(
    st.lists(st.integers(0, 20), min_size=1, max_size=40).filter(any),
    st.sets(st.integers(1, 30), max_size=3),
    st.integers(1, 4),
)
def test_every_document_comes_whole_and_equally_often(sizes, lengths, batch):
    documents = numbered(sizes)
    batches = PackedBatches(documents, lengths=[*lengths, 20], batch=batch)
    once = list(batches.once())
    expected = Counter(tuple(ids) for ids in documents if len(ids))
    assert Counter(ids for b in once for ids in unpack(b)) == expected
    rows = sum(int(b["mask"].any(axis=1).sum()) for b in once)
    cycle = [batches(step) for step in range(rows, 2 * rows)]
    assert Counter(ids for b in cycle for ids in unpack(b)) == dict.fromkeys(expected, batch)
    assert {b["tokens"].shape for b in cycle} <= {(batch, n) for n in (*lengths, 20)}
    assert all((b["mask"] == (b["tokens"] > 0)).all() for b in cycle)
    padding = np.concatenate([b["tokens"].ravel() == 0 for b in cycle]).mean()
    assert batches.padding == pytest.approx(padding)


@pytest.mark.parametrize("lengths", [[256], [64, 128, 256]])
@pytest.mark.parametrize("kind", ["lognormal", "uniform", "two kinds"])
def test_mixed_lengths_leave_under_5_percent_padding(kind, lengths):
    rng = np.random.default_rng(0)
    sizes = {
        "lognormal": rng.lognormal(4, 0.9, 1000).astype(int).clip(1, 256),
        "uniform": rng.integers(5, 200, 1000),
        "two kinds": np.r_[rng.integers(5, 30, 700), rng.integers(150, 257, 100)],
    }[kind]
    batches = PackedBatches(numbered(sizes), lengths=lengths, batch=8)
    assert np.concatenate([batches(n)["tokens"].ravel() == 0 for n in range(100)]).mean() < 0.05


def test_the_order_depends_on_the_seed_and_the_pass_alone():
    def firsts(seed, steps):
        batches = PackedBatches(numbered([4] * 30), lengths=[4], batch=30, seed=seed)
        return [batches(step)["tokens"][:, 0].tolist() for step in steps]

    first, second = firsts(0, [0, 1])
    assert firsts(0, [1]) == [second] != [first] != firsts(1, [0])


@pytest.mark.parametrize(
    "draw",
    [
        lambda **o: {"tokens": random_windows(np.arange(99), context=4, **o)(3)},
        lambda **o: [*consecutive_windows(np.arange(30), context=4, **o)][-1],
        lambda **o: random_batches(x=np.arange(99), **o)(3),
        lambda **o: bucketed_batches(numbered(range(9)), lengths=[4, 8], y=range(9), **o)(3),
        lambda **o: PackedBatches(numbered(range(19)), lengths=[9, 18], **o)(3),
        lambda **o: [*PackedBatches(numbered(range(19)), lengths=[18], **o).once()][-1],
    ],
)
def test_the_processes_shares_make_up_the_batch(draw):
    shares = [draw(batch=6, share=(n, 3)) for n in range(3)]
    for name, whole in draw(batch=6).items():
        assert (np.concatenate([share[name] for share in shares]) == whole).all()
    with pytest.raises(InputError, match="4 processes cannot share a batch of 6"):
        draw(batch=6, share=(0, 4))


@pytest.mark.parametrize(
    ("documents", "masks", "message"),
    [
        ([[1] * 5], None, "Sequence 0 has 5 ids"),
        ([[], []], None, "Every document is empty"),
        ([[1, 2]], [[True]], "as long as the document"),
        (["text"], None, "Document 0 must be a list of ids"),
    ],
)
def test_mistakes_are_named(documents, masks, message):
    with pytest.raises(InputError, match=message):
        PackedBatches(documents, masks=masks, lengths=[4], batch=1)(0)
