"""A linear-chain conditional random field (Lafferty et al., 2001), in float64."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnjax._arrays import check_ids
from nnjax._checks import check_int
from nnjax.errors import InputError

Array = NDArray[np.float64]


class CRF:
    """A path of tags scores its `emissions` [batch, time, tags] and its `transitions`.

    `transitions[i, j]` is for tag j after tag i. Its extra last row is for starting, and its extra
    last column for ending. Set an entry to `-inf` to forbid it. Wherever `mask` [batch, time] is
    False, that step is left out and its neighbours are joined.

    >>> crf = CRF(2)
    >>> crf.transitions[0, 0] = -np.inf
    >>> crf.viterbi([[[2, 0], [1, 0], [2, 0]]]).tolist()
    [[0, 1, 0]]
    """

    def __init__(self, tags: int) -> None:
        check_int("tags", tags)
        self.tags = tags
        self.transitions = np.zeros((tags + 1, tags + 1))

    def log_likelihood(
        self, emissions: ArrayLike, tags: ArrayLike, mask: ArrayLike | None = None
    ) -> Array:
        """Each row's log-probability of its `tags` [batch, time]."""
        scores, real = self._steps(emissions, mask)
        path = self._path(tags, real)
        return _path_score(scores, path) - _forward(scores)[:, -1, -1]

    def marginals(self, emissions: ArrayLike, mask: ArrayLike | None = None) -> Array:
        """The probability of each tag at each step, over all paths; zeros at padding."""
        scores, real = self._steps(emissions, mask)
        return (_pair_marginals(scores).sum(axis=2) * real[..., None])[:, :-1, :-1]

    def gradients(
        self, emissions: ArrayLike, tags: ArrayLike, mask: ArrayLike | None = None
    ) -> tuple[float, Array, Array]:
        """The mean of minus `log_likelihood`, and its gradients for emissions and transitions.

        Each is what the model expects less what was seen.
        """
        scores, real = self._steps(emissions, mask)
        path = self._path(tags, real)
        excess = _pair_marginals(scores)
        excess[(*np.indices(real.shape), path[:, :-1], path[:, 1:])] -= 1
        excess *= real[..., None, None] / len(real)
        loss = np.mean(_forward(scores)[:, -1, -1] - _path_score(scores, path))
        return float(loss), excess.sum(axis=2)[:, :-1, :-1], excess.sum(axis=(0, 1))

    def viterbi(self, emissions: ArrayLike, mask: ArrayLike | None = None) -> NDArray[np.int32]:
        """Each row's best path, [batch, time], with -1 at padding."""
        scores, real = self._steps(emissions, mask)
        best = _forward(scores, np.maximum)
        path = np.full((len(real), real.shape[1] + 1), self.tags)
        rows = np.arange(len(real))
        for time in reversed(range(real.shape[1])):
            path[:, time] = np.argmax(best[:, time] + scores[rows, time, :, path[:, time + 1]], 1)
        return np.where(real, path[:, 1:], -1)[:, :-1].astype(np.int32)

    def _steps(self, emissions: ArrayLike, mask: ArrayLike | None) -> tuple[Array, NDArray]:
        """The score of each move [batch, time + 1, from, to], and which steps are real.

        One extra tag stands before the first step and at the last. Padding can only keep its tag.
        """
        emissions = np.asarray(emissions, np.float64)
        real = np.ones(emissions.shape[:2], bool) if mask is None else np.asarray(mask, bool)
        if emissions.ndim != 3 or emissions.shape != (*real.shape, self.tags):
            raise InputError(
                f"Expected emissions [batch, time, {self.tags}] and mask [batch, time]; "
                f"got {list(emissions.shape)} and {list(real.shape)}."
            )
        if not (emissions[real] < np.inf).all():
            raise InputError("An emission is NaN or infinite. Only -inf, which forbids, may be.")
        arrive = np.pad(emissions, [(0, 0), (0, 1), (0, 1)], constant_values=-np.inf)
        arrive[:, -1, -1] = 0
        real = np.pad(real, [(0, 0), (0, 1)], constant_values=True)
        stay = np.where(np.eye(self.tags + 1), 0, -np.inf)
        return np.where(real[..., None, None], self.transitions + arrive[:, :, None], stay), real

    def _path(self, tags: ArrayLike, real: NDArray) -> NDArray:
        """[batch, time + 2]: the extra tag at both ends, and at padding the tag before it."""
        if np.shape(tags) != real[:, :-1].shape:
            raise InputError(
                f"tags must be {list(real[:, :-1].shape)}, got {list(np.shape(tags))}."
            )
        known = check_ids(np.where(real[:, :-1], tags, 0), self.tags, "Tag")
        path = np.pad(known, [(0, 0), (1, 1)], constant_values=self.tags)
        latest = np.where(np.pad(real, [(0, 0), (1, 0)]), np.arange(path.shape[1]), 0)
        return np.take_along_axis(path, np.maximum.accumulate(latest, axis=1), axis=1)


def _path_score(scores: Array, path: NDArray) -> Array:
    return np.sum(scores[(*np.indices(scores.shape[:2]), path[:, :-1], path[:, 1:])], axis=1)


def _forward(scores: Array, join: np.ufunc = np.logaddexp) -> Array:
    """[batch, steps + 1, tag]: the joined score of all ways to reach each tag."""
    totals = np.full((len(scores), scores.shape[1] + 1, scores.shape[2]), -np.inf)
    totals[:, 0, -1] = 0
    for time in range(scores.shape[1]):
        totals[:, time + 1] = join.reduce(totals[:, time, :, None] + scores[:, time], axis=1)
    whole = totals[:, -1, -1]
    if np.isneginf(whole).any():
        raise InputError(f"Every path of row {whole.argmin()} is forbidden; allow one.")
    return totals


def _pair_marginals(scores: Array) -> Array:
    """The probability of each move. The backward pass is the forward pass of the reversed chain."""
    before = _forward(scores)
    after = _forward(scores[:, ::-1].swapaxes(2, 3))[:, ::-1]
    paths = before[:, :-1, :, None] + scores + after[:, 1:, None, :]
    return np.exp(paths - before[:, -1, -1, None, None, None])
