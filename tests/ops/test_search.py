import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnjax import algorithms, ops
from nnjax.errors import InputError

on_device = jax.jit(ops.search, static_argnums=2)


def sorted_by_hand(queries, items, k):
    scores = (queries @ items.T).tolist()
    order = [sorted(range(len(items)), key=lambda n: (-row[n], n))[:k] for row in scores]
    return np.take_along_axis(np.array(scores), np.array(order), 1).tolist(), order


def with_ties(seed):
    rng = np.random.default_rng(seed)
    return (rng.integers(1, 4, (rows, 3)).astype(np.float32) for rows in (5, 20))


@given(st.integers(0, 999), st.sampled_from([1, 4, 20]))
def test_host_and_device_equal_a_full_sort(backend, seed, k):
    queries, items = with_ties(seed)
    for search in (algorithms.search, on_device):
        found = tuple(x.tolist() for x in search(queries, items, k))
        assert found == sorted_by_hand(queries, items, k)


@pytest.mark.parametrize("home", [algorithms, ops])
def test_many_queries_go_a_block_at_a_time(backend, home, monkeypatch):
    monkeypatch.setattr(home._search, "_MOST_SCORES", 40)
    queries, items = with_ties(0)
    found = tuple(x.tolist() for x in home.search(queries, items, 3))
    assert found == sorted_by_hand(queries, items, 3)
    with pytest.raises(InputError, match="k must be"):
        home.search(queries, items, 21)
    with pytest.raises(InputError, match="Expected queries"):
        home.search(queries[0], items, 1)
