"""Finding text files and decoding them, so that the same text always reads the same."""

import codecs
import io
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from nnjax.errors import InputError

_BLOCK_BYTES = 1 << 20
_MOST_ACCENTS = 32  # on one letter
# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
CHECKPOINT_MARKER = "nnjax.json"


class NotTextError(InputError):
    """A file is empty or binary."""


def files_under(folder: Path) -> Iterator[Path]:
    """A folder's files at any depth, in name order, without hidden ones and checkpoints."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        if CHECKPOINT_MARKER in names:
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if path.is_file())


def read_text(path: Path, encoding: str | None = None) -> Iterator[str]:
    """A file's text in pieces, as `as_typed` has it, and with no byte-order mark.

    A mark decides the encoding. Without one it is `encoding`, or UTF-8; nothing is guessed.
    """
    try:
        with path.open("rb") as file:
            yield from _composed(decode(file, path, encoding or "utf-8"))
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Name a text file or a folder of them.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def as_typed(text: str) -> str:
    """With `\\n` for CRLF, and each accent joined to its letter (NFC), as a keyboard gives it."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n"))


def _composed(pieces: Iterator[str]) -> Iterator[str]:
    """A piece's last letter waits for the accents that may start the next."""
    held = ""
    for piece in pieces:
        text = as_typed(held + piece)
        tail = range(len(text))[-_MOST_ACCENTS:]
        cut = next((n for n in reversed(tail) if not unicodedata.combining(text[n])), len(text))
        held = text[cut:]
        yield text[:cut]
    yield held


def decode(file: BinaryIO, path: Path, encoding: str) -> Iterator[str]:
    """An open file's text in pieces, with `\\n` for every line end."""
    block = file.read(_BLOCK_BYTES)
    mark = next((mark for mark in _MARKS if block.startswith(mark)), b"")
    encoding = _MARKS.get(mark, encoding)
    try:
        "".encode(encoding)  # unlike `codecs.lookup`, this refuses codecs such as base64
    except (LookupError, UnicodeError):
        raise InputError(
            f"The encoding {encoding!r} is unknown. Try utf-8, utf-16-le, cp1252 or latin-1."
        ) from None
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    wide = codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))

    offset, block = len(mark), block[len(mark) :]
    if not block:
        raise NotTextError(f"{path} is empty. Name a file that holds text.")
    while True:
        if not wide and b"\0" in block:
            raise _binary(path, offset + block.index(b"\0"))
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):  # its bytes end where the block does
                offset += len(block) - len(error.object) + error.start
            raise InputError(
                f"{path} is not {encoding} text at byte offset {offset}. "
                "Name its encoding, for example --encoding cp1252."
            ) from None
        if "\0" in text:
            raise _binary(path, offset + len(text[: text.index("\0")].encode(encoding)))
        yield text
        if not block:
            return
        offset, block = offset + len(block), file.read(_BLOCK_BYTES)


def _binary(path: Path, offset: int) -> NotTextError:
    return NotTextError(
        f"{path} looks binary: it has a NUL at byte offset {offset}. "
        "If it is text, name its encoding, for example --encoding utf-16-le."
    )


def python_reference() -> str:
    """Python's language reference, which ships with the interpreter.

    Its topics overlap, so each paragraph is kept once: a repeat would let training see part of
    the held-out end.
    """
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise InputError("This Python has no pydoc_data. Name a text file to train on.") from None
    paragraphs = (part.strip("\n") for text in topics.values() for part in text.split("\n\n"))
    return "\n\n".join(dict.fromkeys(filter(None, paragraphs))) + "\n"
