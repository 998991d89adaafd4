"""The host's half of Q-learning (Mnih et al., 2015): remembered steps, and their targets."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnjax._arrays import as_columns
from nnjax._checks import check_int, check_number
from nnjax.errors import InputError


class ReplayBuffer:
    """The last `capacity` rows of some named arrays.

    >>> buffer = ReplayBuffer(2)
    >>> buffer.add(action=[0, 1, 1], reward=[1.0, 2.0, 3.0])
    >>> len(buffer), sorted(set(buffer.sample(50)["reward"].tolist()))
    (2, [2.0, 3.0])
    """

    def __init__(self, capacity: int, *, seed: int = 0) -> None:
        check_int("capacity", capacity)
        check_int("seed", seed, low=0)
        self.capacity = capacity
        self._added = 0
        self._rng = np.random.default_rng(seed)
        self._columns: dict[str, NDArray] = {}

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    def add(self, **columns: ArrayLike) -> None:
        """Copy in a batch of rows. The first batch fixes the names and each row's shape."""
        new, count = as_columns(columns)
        if not self._columns:
            for name, x in new.items():
                self._columns[name] = np.zeros((self.capacity, *x.shape[1:]), x.dtype)
        held = {name: list(x.shape[1:]) for name, x in self._columns.items()}
        given = {name: list(x.shape[1:]) for name, x in new.items()}
        if held != given:
            raise InputError(f"This buffer's rows are {held}, and these are {given}.")
        self._added += count
        places = np.arange(self._added - min(count, self.capacity), self._added) % self.capacity
        for name, x in new.items():
            column = self._columns[name]
            if not np.can_cast(x.dtype, column.dtype, "same_kind"):
                # A first reward of 1 must not turn a later 0.5 into 0.
                column = self._columns[name] = column.astype(np.result_type(column, x))
            column[places] = x[count - len(places) :]

    def sample(self, batch: int) -> dict[str, NDArray]:
        """Rows drawn uniformly, with replacement."""
        check_int("batch", batch)
        if not len(self):
            raise InputError("The buffer is empty; add rows before sampling.")
        rows = self._rng.integers(len(self), size=batch)
        return {name: column[rows] for name, column in self._columns.items()}


def bellman_targets(
    rewards: ArrayLike, next_values: ArrayLike, terminated: ArrayLike, *, discount: float
) -> NDArray[np.float32]:
    """Q-learning's targets: `reward + discount * max(next_values)`.

    Args:
        rewards: [batch].
        next_values: [batch, actions], each action's value in the next state.
        terminated: [batch], True where the episode ended, so that only the reward counts. One that
            a time limit cut has not terminated: its next state still has a future.
        discount: from 0 to 1.

    Returns:
        The targets [batch].

    >>> bellman_targets([1, 1], [[10, 3], [10, 3]], [False, True], discount=0.9).tolist()
    [10.0, 1.0]
    """
    check_number("discount", discount, at_least=0, at_most=1)
    rewards = np.asarray(rewards)
    values = np.asarray(next_values)
    over = np.asarray(terminated)
    if values.ndim != 2 or not rewards.shape == over.shape == values.shape[:1]:
        raise InputError(
            "Expected rewards [batch], next_values [batch, actions] and terminated [batch]; "
            f"got {list(rewards.shape)}, {list(values.shape)} and {list(over.shape)}."
        )
    return np.asarray(rewards + discount * np.where(over, 0, values.max(axis=1)), np.float32)
