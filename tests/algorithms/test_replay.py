from collections import deque

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnjax.algorithms import ReplayBuffer, bellman_targets
from nnjax.errors import InputError


@given(st.integers(1, 6), st.lists(st.integers(1, 9), min_size=1, max_size=6))
def test_the_buffer_holds_what_a_deque_would(capacity, sizes):
    buffer, kept, added = ReplayBuffer(capacity), deque(maxlen=capacity), 0
    for size in sizes:
        rows, added = np.arange(added + 1, added + size + 1), added + size
        buffer.add(number=rows, pair=np.stack([rows, -rows], axis=1))
        kept.extend(rows.tolist())
        rows[:] = 0  # as an environment that reuses its arrays does
        drawn = buffer.sample(300)
        assert len(buffer) == len(kept)
        assert set(drawn["number"].tolist()) == set(kept)
        assert (drawn["pair"][:, 1] == -drawn["number"]).all()


def test_a_whole_first_reward_does_not_round_the_later_ones():
    buffer = ReplayBuffer(4)
    buffer.add(reward=[1])
    buffer.add(reward=[0.5])
    assert set(buffer.sample(50)["reward"].tolist()) == {1, 0.5}


def test_a_refused_batch_changes_nothing():
    buffer = ReplayBuffer(4)
    with pytest.raises(InputError, match="empty"):
        buffer.sample(1)
    buffer.add(a=[1], b=[[1, 2]])
    for columns in ({"a": [2]}, {"a": [2], "b": [[1]]}, {"a": [2, 3], "b": [[1, 2]]}, {"a": 2}):
        with pytest.raises(InputError):
            buffer.add(**columns)
    assert (len(buffer), set(buffer.sample(20)["a"].tolist())) == (1, {1})


def test_only_a_terminated_episode_has_no_future():
    values = [[10, 2], [np.nan, np.nan]]
    assert bellman_targets([1, 1], values, [False, True], discount=0.9).tolist() == [10, 1]
    with pytest.raises(InputError, match="Expected rewards"):
        bellman_targets([[1], [1]], values, [False, True], discount=0.9)
