"""Documents of mixed length, packed side by side into rows of a few fixed lengths."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnjax._checks import check_int
from nnjax.data._batches import Batch, check_buckets, shuffled
from nnjax.data.share import WHOLE, Share, own_rows
from nnjax.errors import InputError

Row = NDArray[np.intp]  # the documents in it
_GOOD_ENOUGH = 0.02  # a shorter row is cheaper to attend over, so it may waste this share


class PackedBatches:
    """A function from the step to `tokens`, `segment_ids` and `mask`, all [batch, length].

    Each document lies whole in one row, and each row has one of the `lengths`, so a step compiles
    once for each. Segments count from 1, and padding is 0. `mask` is True at the tokens to be
    learned: those of the documents, or of them the ones that `masks` marks. Rows are shuffled
    anew for each pass, and all come equally often. `share` is as in `random_windows`.

    >>> batches = PackedBatches([[7, 8, 9], [4], [5, 6]], lengths=[4], batch=2)
    >>> [b["segment_ids"].tolist() for b in batches.once()], batches.padding
    ([[[1, 1, 1, 2], [1, 1, 0, 0]]], 0.25)
    """

    def __init__(
        self,
        documents: Sequence[Any],
        *,
        lengths: Sequence[int],
        batch: int,
        masks: Sequence[Any] | None = None,
        seed: int = 0,
        share: Share = WHOLE,
    ) -> None:
        check_int("seed", seed, low=0)
        self._own = own_rows(batch, share)
        self._batch = batch
        self._documents, self._masks = documents, masks
        sizes, limits = check_buckets(documents, lengths)
        if not sizes.any():
            raise InputError("Every document is empty. Give some with tokens.")
        if masks is not None and [len(mask) for mask in masks] != sizes.tolist():
            raise InputError("masks must have a mask for each document, as long as the document.")
        self._rows = _pack(sizes, limits)
        self._seed = seed
        self._shuffled = lru_cache(2 * len(limits))(shuffled)
        # A turn for each row, with each length's turns spread evenly among the others'.
        self._turns = spread_evenly([len(rows) for rows in self._rows.values()])
        self._turns[:, 0] = np.take(list(self._rows), self._turns[:, 0])
        self.padding = 1 - int(sizes.sum()) / int(self._turns[:, 0].sum())  # its share of all rows

    def __call__(self, step: int) -> Batch:
        cycle, turn = divmod(step, len(self._turns))
        length, number = self._turns[turn].tolist()
        rows = self._rows[length]
        first = (cycle * len(rows) + number) * self._batch  # in the length's endless line of rows
        places = (divmod(at, len(rows)) for at in range(first, first + self._batch)[self._own])
        chosen = [self._shuffled(len(rows), self._seed, length, epoch)[at] for epoch, at in places]
        return self._fill([rows[n] for n in chosen], length)

    def once(self) -> Iterator[Batch]:
        """Each document exactly once, for evaluation. Empty rows fill a length's last batch."""
        for length, rows in self._rows.items():
            for start in range(0, len(rows), self._batch):
                yield self._fill(rows[start : start + self._batch][self._own], length)

    def _fill(self, rows: list[Row], length: int) -> Batch:
        shape = (self._own.stop - self._own.start, length)
        tokens, segments = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
        mask = np.zeros(shape, bool)
        for n, row in enumerate(rows):
            end = 0
            for segment, number in enumerate(row.tolist(), 1):
                ids = np.asarray(self._documents[number])
                if ids.ndim != 1 or ids.dtype.kind not in "iu":
                    raise InputError(f"Document {number} must be a list of ids, got {ids!r:.60}.")
                at = n, slice(end, end + len(ids))
                end += len(ids)
                tokens[at] = ids
                segments[at] = segment
                mask[at] = True if self._masks is None else self._masks[number]
        return {"tokens": tokens, "segment_ids": segments, "mask": mask}


def spread_evenly(counts: Sequence[int]) -> NDArray[np.intp]:
    """Turns [sum(counts), 2]: whose each is, and which of its own. Each one's lie evenly."""
    numbers = np.concatenate([np.arange(count) for count in counts])
    order = np.argsort((numbers + 0.5) / np.repeat(counts, counts), kind="stable")
    return np.stack([np.repeat(np.arange(len(counts)), counts), numbers], axis=1)[order]


def count_rows(sizes: NDArray[np.intp], length: int) -> int:
    """How many rows of one length documents of these sizes are packed into."""
    return len(_pack(sizes, [length])[length])


def _pack(sizes: NDArray[np.intp], limits: list[int]) -> dict[int, list[Row]]:
    """Rows by their length. Each starts with the longest document left, and is filled greedily.

    It works on the histogram of sizes, so a mix that is found once serves as many rows as it can.
    """
    order = np.argsort(sizes, kind="stable")
    present, starts = np.unique(sizes[order], return_index=True)
    waiting = dict(zip(present.tolist(), np.split(order, starts[1:]), strict=True))
    left = [size for size in waiting if size]  # ascending
    rows: dict[int, list[Row]] = {}

    def mix(room: int) -> tuple[Counter[int], int]:
        taken: Counter[int] = Counter()
        at = len(left)
        while (at := bisect_right(left, room, hi=at) - 1) >= 0:
            size = left[at]
            taken[size] = min(room // size, len(waiting[size]))
            room -= size * taken[size]
        return taken, room

    while left:
        mixes = {limit: mix(limit) for limit in limits if limit >= left[-1]}
        length = min(mixes, key=lambda limit: max(mixes[limit][1] / limit, _GOOD_ENOUGH))
        taken = mixes[length][0]
        repeats = min(len(waiting[size]) // n for size, n in taken.items())
        columns = []
        for size, n in taken.items():
            used, waiting[size] = np.split(waiting[size], [n * repeats])
            columns.append(used.reshape(repeats, n))
            if not len(waiting[size]):
                left.remove(size)
        rows.setdefault(length, []).extend(np.hstack(columns))
    return dict(sorted(rows.items()))
