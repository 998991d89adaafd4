"""Byte-level byte-pair encoding (Sennrich et al., 2016; Radford et al., 2019)."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnjax._arrays import check_ids
from nnjax._checks import check_int
from nnjax.data._tokenizers import utf8
from nnjax.errors import InputError

Pair = tuple[int, int]

# Merges stay inside a word: a run of letters, digits or marks with the space before it, or a run
# of blanks. Stored merges depend on this pattern, so it names code points rather than Unicode
# classes, which change with Python's version. Beyond ASCII, all but two blocks of punctuation
# count as letters. The cap on a run bounds the work on text without spaces.
_LETTER = r"A-Za-z\x80-\u1fff\u2070-\u2fff\u3040-\U0010ffff"
WORD = re.compile(
    rf" ?[{_LETTER}]{{1,32}}| ?[0-9]{{1,3}}| ?[^{_LETTER}0-9 \t\n]{{1,32}}"
    r"|[ \t\n]{1,32}(?![^ \t\n])|[ \t\n]"
)
_MAX_TOKEN_BYTES = 1 + 4 * 32
_NO_MERGE = 1 << 62
_GAP = -1


@dataclass(frozen=True)
class BPETokenizer:
    """Ids 0 to 255 are bytes, and id `256 + i` joins the two ids of `merges[i]`.

    >>> tokenizer = BPETokenizer.train("low lower lowest", vocab_size=258)
    >>> [tokenizer.decode([i]) for i in tokenizer.encode("slow")]
    ['s', 'low']
    """

    merges: tuple[Pair, ...]

    def __post_init__(self) -> None:
        lengths = [1] * 256
        for pair in self.merges:
            if len(pair) != 2 or not all(type(i) is int and 0 <= i < len(lengths) for i in pair):
                raise InputError(f"Token {len(lengths)} must join two earlier ids, got {pair!r}.")
            lengths.append(lengths[pair[0]] + lengths[pair[1]])
            if lengths[-1] > _MAX_TOKEN_BYTES:
                raise InputError(f"Token {len(lengths) - 1} is longer than any word can be.")

    @classmethod
    def train(cls, text: str | Iterable[str], vocab_size: int) -> Self:
        """Join the most frequent pair, again and again, from a text or its chunks.

        Learning stops early once no pair occurs twice; `vocab_size` then gives the real size.
        """
        check_int("vocab_size", vocab_size, low=256)
        words: Counter[str] = Counter()
        for chunk in [text] if isinstance(text, str) else text:
            words.update(WORD.findall(chunk))
        learner, merges = _Learner(words), []
        for token in range(256, vocab_size):
            if (pair := learner.most_frequent()) is None:
                break
            learner.merge(pair, token)
            merges.append(pair)
        return cls(tuple(merges))

    @property
    def vocab_size(self) -> int:
        return 256 + len(self.merges)

    def encode(self, text: str) -> list[int]:
        return list(chain.from_iterable(map(self._encode_word, WORD.findall(text))))

    def decode(self, ids: ArrayLike) -> str:
        pieces = (self._bytes[i] for i in check_ids(ids, self.vocab_size).tolist())
        return b"".join(pieces).decode(errors="replace")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.merges,)  # a copy for a worker process leaves the caches behind

    @cached_property
    def _bytes(self) -> list[bytes]:
        pieces = [bytes([i]) for i in range(256)]
        for left, right in self.merges:
            pieces.append(pieces[left] + pieces[right])
        return pieces

    @cached_property
    def _encode_word(self) -> Callable[[str], list[int]]:
        joined = {pair: token for token, pair in enumerate(self.merges, 256)}

        @lru_cache(maxsize=1 << 17)
        def encode(word: str) -> list[int]:
            # Replay the merges in the order they were learned: the lowest id first.
            ids = list(utf8(word))
            options = [joined.get(pair, _NO_MERGE) for pair in pairwise(ids)]
            while options and (token := min(options)) != _NO_MERGE:
                i = options.index(token)
                ids[i : i + 2] = [token]
                del options[i]
                if i > 0:
                    options[i - 1] = joined.get((ids[i - 1], token), _NO_MERGE)
                if i < len(options):
                    options[i] = joined.get((token, ids[i + 1]), _NO_MERGE)
            return ids

        return encode


class _Learner:
    """Every distinct word as a linked list of symbols, with the count and places of each pair.

    A merge visits only the places of its pair, so learning takes time in proportion to the text
    rather than to the text times the merges.
    """

    def __init__(self, words: Counter[str]) -> None:
        encoded = [utf8(word) for word in words]
        lengths = np.array([len(word) for word in encoded], int)
        flat = np.frombuffer(b"".join(encoded), np.uint8).astype(np.int32)
        self.symbols = np.insert(flat, np.append(0, lengths.cumsum()), _GAP)  # gaps around words
        self.weights = np.repeat([0, *words.values()], np.append(1, lengths + 1))
        self.after = np.arange(1, len(self.symbols) + 1, dtype=np.int32)
        self.before = self.after - 2
        self.counts: dict[Pair, int] = defaultdict(int)
        self.places: dict[Pair, NDArray[np.int32]] = {}  # may include places since merged away
        self.heap: list[tuple[int, Pair]] = []  # may overstate a count, never understate it
        self._add(self.after[:-1] - 1)

    def most_frequent(self) -> Pair | None:
        """The pair with the highest count, the lowest ids among equals; None if none repeats."""
        while self.heap:
            negated, pair = heapq.heappop(self.heap)
            if -negated == self.counts[pair]:
                return pair
            if self.counts[pair] > 1:
                heapq.heappush(self.heap, (-self.counts[pair], pair))
        return None

    def merge(self, pair: Pair, token: int) -> None:
        """Replace each occurrence of `pair`, from the left, by `token`."""
        at = self.places.pop(pair)
        at = at[(self.symbols[at] == pair[0]) & (self.symbols[self.after[at]] == pair[1])]
        if pair[0] == pair[1]:  # in "aaaa", take every other of the overlapping pairs
            order = np.arange(len(at))
            run_start = np.maximum.accumulate(order * (self.before[at] != np.roll(at, 1)))
            at = at[(order - run_start) % 2 == 0]
        second = self.after[at]
        for old, count, _ in self._pairs(_union(self.before[at], at, second)):
            self.counts[old] -= count
        self.symbols[at] = token
        self.symbols[second] = _GAP
        self.after[at] = self.after[second]
        self.before[self.after[at]] = at
        self._add(_union(self.before[at], at))

    def _add(self, at: NDArray[np.int32]) -> None:
        # Every pair met here is new, and can only become rarer.
        for pair, count, places in self._pairs(at):
            self.counts[pair] = count
            if count > 1:
                self.places[pair] = places
                heapq.heappush(self.heap, (-count, pair))

    def _pairs(self, at: NDArray[np.int32]) -> Iterator[tuple[Pair, int, NDArray[np.int32]]]:
        """The distinct pairs that start at the sorted places `at`, with their counts and places."""
        at = at[(self.symbols[at] != _GAP) & (self.symbols[self.after[at]] != _GAP)]
        codes = self.symbols[at].astype(np.int64) << 32 | self.symbols[self.after[at]]
        order = np.argsort(codes, kind="stable")
        at, codes = at[order], codes[order]
        starts = np.flatnonzero(np.diff(codes, prepend=-1))
        counts = np.add.reduceat(self.weights[at], starts).tolist()
        spans = pairwise([*starts.tolist(), len(at)])
        for code, count, (start, end) in zip(codes[starts].tolist(), counts, spans, strict=True):
            yield divmod(code, 1 << 32), count, at[start:end]


def _union(*places: NDArray[np.int32]) -> NDArray[np.int32]:
    merged = np.sort(np.concatenate(places))
    return merged[np.diff(merged, prepend=-1) != 0]
