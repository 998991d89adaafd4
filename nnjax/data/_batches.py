"""Batches of examples: random rows, padding, and buckets of like length."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnjax._arrays import as_columns
from nnjax._checks import check_choice, check_int
from nnjax.data.share import WHOLE, Share, own_rows
from nnjax.errors import InputError

Batch = dict[str, NDArray]


def pad(
    sequences: Sequence[ArrayLike],
    length: int | None = None,
    *,
    value: int = 0,
    side: str = "right",
) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
    """Pad lists of ids to one length. Nothing is cut: a longer one is an error.

    Args:
        sequences: a list of ids for each row.
        length: by default the longest's.
        value: the id to pad with.
        side: `right` or `left`.

    Returns:
        Ids [rows, length], and a mask in that shape that is True at the real ones.

    >>> [x.tolist() for x in pad([[7, 8], [9]])]
    [[[7, 8], [9, 0]], [[True, True], [True, False]]]
    """
    check_choice("side", side, ("left", "right"))
    rows = [np.asarray(sequence) for sequence in sequences]
    for n, row in enumerate(rows):
        if row.ndim != 1 or (row.size and row.dtype.kind not in "iu"):
            raise InputError(f"Sequence {n} must be a list of ids, got {sequences[n]!r:.60}.")
    lengths = np.array([len(row) for row in rows], int)
    length = int(lengths.max(initial=0)) if length is None else length
    check_int("length", length, low=0)
    if (lengths > length).any():
        raise InputError(
            f"Sequence {lengths.argmax()} has {lengths.max()} ids, more than {length}. "
            "Cut it, or allow a greater length."
        )
    mask = np.arange(length) < lengths[:, None]
    if side == "left":
        mask = mask[:, ::-1]
    ids = np.full(mask.shape, value, np.int32)
    ids[mask] = np.concatenate([np.zeros(0, np.int32), *rows])
    return ids, np.ascontiguousarray(mask)


def random_batches(
    *, batch: int, seed: int = 0, share: Share = WHOLE, **columns: ArrayLike
) -> Callable[[int], Batch]:
    """Random batches of the rows of some arrays. No row comes twice in a batch.

    Args:
        batch, seed, share: as in `random_windows`.
        **columns: arrays with equally many rows.

    Returns:
        A function from the step to a dict with `batch` rows of each array.

    >>> random_batches(x=np.ones((9, 3)), y=np.arange(9), batch=4)(0)["x"].shape
    (4, 3)
    """
    arrays, count = as_columns(columns)
    check_int("batch", batch, high=count)
    check_int("seed", seed, low=0)
    own = own_rows(batch, share)

    def draw(step: int) -> Batch:
        rows = np.random.default_rng([seed, step]).choice(count, batch, replace=False)[own]
        return {name: array[rows] for name, array in arrays.items()}

    return draw


def shuffled_batches(
    count: int, *, batch: int, seed: int = 0, share: Share = WHOLE
) -> Callable[[int], NDArray[np.intp]]:
    """Batches of indices that go through a data set in a new order each epoch.

    Args:
        count: the number of examples.
        batch, seed, share: as in `random_windows`.

    Returns:
        A function from the step to indices [batch].

    >>> draw = shuffled_batches(4, batch=2)
    >>> sorted([*draw(0).tolist(), *draw(1).tolist()])
    [0, 1, 2, 3]
    """
    check_int("The number of examples", count)
    check_int("seed", seed, low=0)
    own = own_rows(batch, share)
    order = lru_cache(2)(shuffled)

    def draw(step: int) -> NDArray[np.intp]:
        places = (divmod(at, count) for at in range(step * batch, (step + 1) * batch)[own])
        return np.array([order(count, seed, epoch)[at] for epoch, at in places])

    return draw


def shuffled(count: int, *seed: int) -> NDArray[np.intp]:
    return np.random.default_rng(seed).permutation(count)


def bucketed_batches(
    sequences: Sequence[Any],
    *,
    lengths: Sequence[int],
    batch: int,
    seed: int = 0,
    share: Share = WHOLE,
    **columns: ArrayLike,
) -> Callable[[int], Batch]:
    """Random batches of sequences of like length. A step compiles once for each length.

    Args:
        sequences: lists of ids. Each goes in the shortest bucket that holds it, and all are equally
            likely.
        lengths: those of the buckets.
        batch, seed, share: as in `random_windows`.
        **columns: arrays with a row for each sequence, such as its label.

    Returns:
        A function from the step to a dict of `tokens` and `mask` [batch, length], and the columns.

    >>> draw = bucketed_batches([[1], [2, 3, 4]], lengths=[2, 4], batch=3, label=[0, 1])
    >>> sorted({draw(step)["tokens"].shape for step in range(9)})
    [(3, 2), (3, 4)]
    """
    check_int("seed", seed, low=0)
    own = own_rows(batch, share)
    sizes, limits = check_buckets(sequences, lengths)
    arrays, _ = as_columns({"sequences": sizes} | columns)
    homes = np.searchsorted(limits, sizes)
    members = [np.flatnonzero(homes == n) for n in range(len(limits))]

    def draw(step: int) -> Batch:
        rng = np.random.default_rng([seed, step])
        home = rng.choice(homes)  # so a bucket is as likely as it is full
        rows = rng.choice(members[home], batch, replace=len(members[home]) < batch)[own]
        tokens, mask = pad([sequences[n] for n in rows], limits[home])
        return {name: arrays[name][rows] for name in columns} | {"tokens": tokens, "mask": mask}

    return draw


def check_buckets(sequences: Sequence[Any], lengths: Sequence[int]) -> tuple[NDArray, list[int]]:
    """The sequences' sizes and the lengths in order, if the longest bucket holds every one."""
    check_int("The number of sequences", len(sequences))
    check_int("The number of lengths", len(lengths))
    for length in lengths:
        check_int("Each of lengths", length)
    sizes = np.array([len(sequence) for sequence in sequences])
    limits = sorted(set(lengths))
    if sizes.max() > limits[-1]:
        raise InputError(
            f"Sequence {sizes.argmax()} has {sizes.max()} ids, and the longest bucket holds "
            f"{limits[-1]}. Cut it, or add a longer bucket."
        )
    return sizes, limits
