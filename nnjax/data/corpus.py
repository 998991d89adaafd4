"""A corpus of any size: its text and its tokens live in temporary files, not in memory."""

import hashlib
import os
import re
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Self

import numpy as np
from numpy.typing import NDArray

from nnjax._paths import StrPath, path_or_url, require_reachable
from nnjax.data._tokenizers import Tokenizer, code_points
from nnjax.data.text_io import python_reference, text_files

_CHUNK_CHARS = 1 << 20
_LAST_WORD_END = re.compile(r".*[^ \t\n](?=[ \t\n])", re.DOTALL)


class Corpus:
    """Text that was read once, checked and set aside, so later passes see the same characters.

    `len(corpus)` counts characters. The temporary file, made in `scratch`, goes with the object.
    """

    def __init__(self, pieces: Iterable[str], scratch: StrPath | None = None) -> None:
        self._file = tempfile.TemporaryFile("w+", encoding="utf-8", newline="", dir=scratch)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        digest = hashlib.sha256()
        seen = np.zeros(0x110000, bool)
        self._length = 0
        for piece in pieces:
            self._file.write(piece)
            digest.update(piece.encode())
            seen[code_points(piece)] = True
            self._length += len(piece)
        self.digest = digest.hexdigest()
        self.alphabet = "".join(map(chr, np.flatnonzero(seen)))

    def __len__(self) -> int:
        return self._length

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[str]:
        """The characters from `start` to `stop`, cut between words. One pass runs at a time."""
        stop = len(self) if stop is None else min(stop, len(self))
        self._file.seek(0)
        for at in range(0, start, _CHUNK_CHARS):
            self._file.read(min(_CHUNK_CHARS, start - at))
        rest = ""
        for at in range(start, stop, _CHUNK_CHARS):
            text = rest + self._file.read(min(_CHUNK_CHARS, stop - at))
            word_end = _LAST_WORD_END.match(text) if at + _CHUNK_CHARS < stop else None
            cut = word_end.end() if word_end else len(text)
            yield text[:cut]
            rest = text[cut:]


def read_corpus(
    paths: StrPath | Sequence[StrPath] = (),
    *,
    encoding: str | None = None,
    scratch: StrPath | None = None,
    notify: Callable[[str], None] = lambda notice: None,
) -> Corpus:
    """Read prose into a temporary file, so that its size is not limited by memory.

    A file that does not end a line gets a newline before the next. An empty or binary file is
    refused if it is named, and skipped if it is found in a folder.

    Args:
        paths: files, folders and URLs, joined in this order; with none, Python's language
            reference.
        encoding: that of files which are not UTF-8 and have no byte-order mark.
        scratch: the folder for the temporary file; by default the system's.
        notify: called with a notice for each file that is skipped.

    Returns:
        A `Corpus`, whose `chunks()` a `TokenFile` tokenizes.

    >>> from pathlib import Path
    >>> _ = Path("play.txt").write_text("To be")
    >>> "".join(read_corpus(["play.txt", "play.txt"]).chunks())
    'To be\\nTo be'
    """
    named = [paths] if isinstance(paths, str) or not isinstance(paths, Sequence) else paths
    if not named:
        return Corpus([python_reference()], scratch)
    found = list(map(path_or_url, named))
    for path in found:
        require_reachable(path)
    files = text_files(found, encoding, notify)
    return Corpus(as_lines(pieces for _, pieces in files), scratch)


def as_lines(texts: Iterable[Iterable[str]]) -> Iterator[str]:
    """The pieces of one text after another's, each text starting a line."""
    last = "\n"
    for pieces in texts:
        if not last.endswith("\n"):
            yield "\n"
        for last in filter(None, pieces):
            yield last


def stored_tokens(tokenizer: Tokenizer, text: str | list[int]) -> bytes:
    """A text, or its ids, as a `TokenFile` holds it."""
    # The built-in tokenizers can skip the list of Python integers.
    encode = getattr(tokenizer, "encode_array", tokenizer.encode)
    ids = encode(text) if isinstance(text, str) else text
    return np.asarray(ids).astype(_id_type(tokenizer)).tobytes()


def _id_type(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.vocab_size - 1)


class TokenFile:
    """Token ids in a temporary file, in the narrowest type that holds them, indexed as an array.

    Each read maps the file afresh. The pages of a lasting map would stay in resident memory
    until the whole corpus was there.
    """

    def __init__(
        self, chunks: Iterable[str], tokenizer: Tokenizer, scratch: StrPath | None = None
    ) -> None:
        file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        file.writelines(stored_tokens(tokenizer, chunk) for chunk in chunks)
        self._hold(file, tokenizer)

    @classmethod
    def _at(cls, path: Path, tokenizer: Tokenizer) -> Self:
        """A lasting file of `stored_tokens`."""
        tokens = cls.__new__(cls)
        tokens._hold(path.open("rb"), tokenizer)
        return tokens

    def _hold(self, file: IO[bytes], tokenizer: Tokenizer) -> None:
        self._file, self._dtype = file, _id_type(tokenizer)
        self._length = file.seek(0, os.SEEK_END) // self._dtype.itemsize
        weakref.finalize(self, file.close)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: slice | NDArray[np.integer]) -> NDArray[np.int32]:
        ids = np.memmap(self._file, self._dtype, "r") if self._length else np.zeros(0, np.int32)
        return np.array(ids[index], np.int32)
