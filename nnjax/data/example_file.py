"""Tokenized examples on disk, and packed batches of them, in bounded memory."""

import math
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnjax.data._batches import Batch
from nnjax.data._packing import PackedBatches, count_rows
from nnjax.data.share import WHOLE, Share

BLOCK = 2**16  # examples that are packed and shuffled among themselves
DOCUMENT = -1  # in place of a first learned token: all are, and it may go on in further rows
_INDEX = np.dtype([("start", "<i8"), ("stop", "<i8"), ("first_learned", "<i8")])


class ExampleFile:
    """A file of ids, whose signs say whether they are learned, and an index of the examples."""

    def __init__(self, path: Path) -> None:
        self._ids, self._index = path.open("rb"), path.with_suffix(".index").open("rb")
        self._length = self._index.seek(0, 2) // _INDEX.itemsize
        for file in (self._ids, self._index):
            weakref.finalize(self, file.close)

    @staticmethod
    def encoded(ids: Sequence[int], mask: Sequence[bool] | None) -> tuple[bytes, int]:
        """An example as `writing` takes it. A document has no mask."""
        array = np.array(ids, "<i4")
        if mask is None:
            return array.tobytes(), DOCUMENT
        learned = np.flatnonzero(mask[1:])
        return np.where(mask, array, ~array).tobytes(), learned[0] + 1 if learned.size else 2**62

    @staticmethod
    @contextmanager
    def writing(path: Path) -> Iterator[Callable[[bytes, int], None]]:
        """Yields a function that adds an example."""
        with path.open("wb") as ids, path.with_suffix(".index").open("wb") as index:

            def add(data: bytes, first_learned: int) -> None:
                start = ids.tell() // 4
                ids.write(data)
                index.write(np.array((start, ids.tell() // 4, first_learned), _INDEX).tobytes())

            yield add

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, number: int) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """An example's ids and its mask."""
        [(start, stop, _)] = self.index(range(number, number + 1))
        return self.ids(start, stop), self.mask(start, stop)

    def index(self, numbers: range) -> NDArray[Any]:
        self._index.seek(numbers.start * _INDEX.itemsize)
        return np.frombuffer(self._index.read(len(numbers) * _INDEX.itemsize), _INDEX)

    def blocks(self, size: int | None = BLOCK) -> list[range]:
        """The examples' numbers, in parts of about equal length."""
        count = max(math.ceil(len(self) / size), 1) if size else 1
        return [range(*ends) for ends in pairwise(len(self) * n // count for n in range(count + 1))]

    def ids(self, start: int, stop: int) -> NDArray[np.int32]:
        signed = self._read(start, stop)
        return np.maximum(signed, ~signed)

    def mask(self, start: int, stop: int) -> NDArray[np.bool_]:
        return self._read(start, stop) >= 0

    def _read(self, start: int, stop: int) -> NDArray[np.int32]:
        self._ids.seek(4 * start)
        return np.frombuffer(self._ids.read(4 * (stop - start)), "<i4")


class PackedExamples:
    """As `PackedBatches`, a block of the file at a time. A pass takes the blocks in turn.

    A long document goes on in further rows. A long conversation loses its end.
    """

    def __init__(
        self,
        file: ExampleFile,
        blocks: list[range],
        *,
        context: int,
        batch: int,
        seed: int = 0,
        share: Share = WHOLE,
    ) -> None:
        self._file, self._context = file, context
        self._options: dict[str, Any] = {"batch": batch, "seed": seed, "share": share}
        self._packed = lru_cache(1)(self._pack)
        self._blocks = []
        steps = []
        self.tokens = 0
        rows = 0
        for block in blocks:
            if (sizes := np.diff(self._spans(block))[:, 0]).size:
                count = count_rows(sizes, context + 1)
                self._blocks.append(block)
                steps.append(math.ceil(count / batch))
                self.tokens += int(sizes.sum())
                rows += count
        self._first_steps = [0, *accumulate(steps)]
        self.steps = self._first_steps[-1]  # of a pass
        self.padding = 1 - self.tokens / max(rows * (context + 1), 1)

    def __call__(self, step: int) -> Batch:
        epoch, step = divmod(step, self.steps)
        number = bisect_right(self._first_steps, step) - 1
        first, end = self._first_steps[number : number + 2]
        return self._packed(self._blocks[number])(epoch * (end - first) + step - first)

    def once(self) -> Iterator[Batch]:
        for block in self._blocks:
            yield from self._packed(block).once()

    def _pack(self, block: range) -> PackedBatches:
        spans = self._spans(block)
        ids, masks = _Column(self._file.ids, spans), _Column(self._file.mask, spans)
        return PackedBatches(ids, masks=masks, lengths=[self._context + 1], **self._options)

    def _spans(self, block: range) -> NDArray[np.int64]:
        """[pieces, 2]: the start and the stop of each piece that has a token to predict."""
        index = self._file.index(block)
        context = self._context
        labels = index["stop"] - index["start"] - 1
        rows = np.maximum((labels + context - 1) // context, 0)
        counts = np.where(
            index["first_learned"] == DOCUMENT, rows, index["first_learned"] <= context
        )
        within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        starts = index["start"].repeat(counts) + context * within
        return np.stack([starts, np.minimum(starts + context + 1, index["stop"].repeat(counts))], 1)


class _Column(Sequence[Any]):
    """The ids or the masks of some spans, read on demand."""

    def __init__(self, read: Callable[[int, int], Any], spans: NDArray[np.int64]) -> None:
        self._read, self._spans = read, spans

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, number: Any) -> Any:
        return self._read(*self._spans[number].tolist())
