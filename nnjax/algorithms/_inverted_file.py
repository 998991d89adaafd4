"""Approximate search by inner product, in an inverted file (Sivic and Zisserman, 2003)."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnjax._checks import check_int, check_search
from nnjax.errors import InputError

_ROUNDS, _SAMPLE_PER_LIST = 10, 64  # of k-means
_MOST_SCORES = 2**24  # in memory at once


class InvertedFile:
    """Items [m, dim] sorted into `lists` by their nearest centre. A search reads only a few lists.

    The centres come from k-means on directions, so it suits items of equal length.

    >>> index = InvertedFile([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]], lists=2)
    >>> index.search([[0.0, 1.0]], 1, probes=2)[1].tolist()
    [[2]]
    """

    def __init__(self, items: ArrayLike, *, lists: int, seed: int = 0) -> None:
        vectors = np.asarray(items, np.float32)
        if vectors.ndim != 2 or not np.isfinite(vectors).all():
            raise InputError(f"items must be finite, and [m, dim]; got {list(vectors.shape)}.")
        check_int("lists", lists, high=len(vectors))
        order = np.random.default_rng(seed).permutation(len(vectors))
        sample = vectors[order[: lists * _SAMPLE_PER_LIST]]
        self.centres = _unit(sample[:lists])
        for _ in range(_ROUNDS):
            sums = np.zeros_like(self.centres)
            np.add.at(sums, self._nearest(sample), sample)
            self.centres = np.where(sums.any(axis=1, keepdims=True), _unit(sums), self.centres)
        homes = self._nearest(vectors)
        self.members = [np.flatnonzero(homes == number) for number in range(lists)]
        self._lists = [vectors[members] for members in self.members]

    def search(
        self, queries: ArrayLike, k: int, *, probes: int = 1
    ) -> tuple[NDArray, NDArray[np.int32]]:
        """As `algorithms.search`, among the `probes` lists whose centres score best.

        If those hold fewer than `k` items, the rest of a row is -inf, with the index -1.
        """
        asked = np.asarray(queries, np.float32)
        check_search(asked.shape, (sum(map(len, self.members)), self.centres.shape[1]), k)
        check_int("probes", probes, high=len(self.members))
        if not np.isfinite(asked).all():
            raise InputError("A query holds NaN or infinity. Mend it.")
        chosen = np.argsort(-(asked @ self.centres.T), axis=1, kind="stable")[:, :probes]
        best = np.full((len(asked), k), -np.inf, np.float32)
        indices = np.full(best.shape, -1, np.int32)
        for number in np.unique(chosen):  # each list is read once, for all the queries that want it
            rows = np.flatnonzero((chosen == number).any(axis=1))
            members = self.members[number]
            found = asked[rows] @ self._lists[number].T
            improves = found.max(axis=1, initial=-np.inf) > best[rows].min(axis=1)
            rows = rows[improves]
            scores = np.hstack([best[rows], found[improves]])
            names = np.hstack([indices[rows], np.broadcast_to(members, (len(rows), len(members)))])
            top = np.argpartition(-scores, k - 1, axis=1)[:, :k]
            best[rows] = np.take_along_axis(scores, top, 1)
            indices[rows] = np.take_along_axis(names, top, 1)
        order = np.lexsort((indices, -best))
        return np.take_along_axis(best, order, 1), np.take_along_axis(indices, order, 1)

    def _nearest(self, vectors: NDArray) -> NDArray[np.intp]:
        step = max(_MOST_SCORES // len(self.centres), 1)
        parts = (vectors[at : at + step] @ self.centres.T for at in range(0, len(vectors), step))
        return np.concatenate([scores.argmax(axis=1) for scores in parts])


def _unit(vectors: NDArray) -> NDArray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
