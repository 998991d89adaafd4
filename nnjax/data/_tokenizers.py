"""The tokenizer protocol, and the tokenizers of characters and of bytes."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnjax._arrays import check_ids
from nnjax.errors import InputError


class Tokenizer(Protocol):
    """Text to token ids and back."""

    @property
    def vocab_size(self) -> int: ...
    def encode(self, text: str) -> list[int]: ...
    def decode(self, ids: ArrayLike) -> str: ...


@dataclass(frozen=True)
class CharTokenizer:
    """A token for each character of an alphabet.

    >>> tokenizer = CharTokenizer.train("banana")
    >>> tokenizer.encode("nab"), tokenizer.decode([1, 0, 2])
    ([2, 0, 1], 'ban')
    """

    alphabet: str

    def __post_init__(self) -> None:
        if not isinstance(self.alphabet, str) or not 0 < len(set(self.alphabet)) == self.vocab_size:
            raise InputError("An alphabet must be a string of one or more different characters.")

    @classmethod
    def train(cls, text: str) -> Self:
        """The characters of `text`, in code point order."""
        return cls("".join(sorted(set(text))))

    @property
    def vocab_size(self) -> int:
        return len(self.alphabet)

    def encode(self, text: str) -> list[int]:
        return self.encode_array(text).tolist()

    def encode_array(self, text: str) -> NDArray[np.integer]:
        ids = self._ids.take(code_points(text), mode="clip")
        if ids.min(initial=0) < 0:
            unknown = text[int(ids.argmin())]
            utf8(unknown)  # a stray byte has another cause
            raise InputError(
                f"The character {unknown!r} (U+{ord(unknown):04X}) was not in the training text, "
                "so it has no token. Leave it out, or train with the bytes or bpe tokenizer."
            )
        return ids

    def decode(self, ids: ArrayLike) -> str:
        return "".join(self.alphabet[i] for i in check_ids(ids, self.vocab_size).tolist())

    @cached_property
    def _ids(self) -> NDArray[np.int32]:
        """Code point to id, or -1. The last entry stands for every higher code point."""
        points = code_points(self.alphabet)
        ids = np.full(points.max() + 2, -1, np.int32)
        ids[points] = np.arange(len(points))
        return ids


@dataclass(frozen=True)
class ByteTokenizer:
    """A token for each byte of UTF-8. Bytes that form no character decode to U+FFFD.

    >>> ByteTokenizer().encode("é")
    [195, 169]
    """

    @property
    def vocab_size(self) -> int:
        return 256

    def encode(self, text: str) -> list[int]:
        return list(utf8(text))

    def encode_array(self, text: str) -> NDArray[np.integer]:
        return np.frombuffer(utf8(text), np.uint8)

    def decode(self, ids: ArrayLike) -> str:
        return bytes(check_ids(ids, 256).tolist()).decode(errors="replace")


def code_points(text: str) -> NDArray[np.uint32]:
    """Each character's number."""
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def utf8(text: str) -> bytes:
    """`text.encode()`, with a clear error for what a terminal in another encoding passes on."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text holds U+{ord(text[error.start]):04X}, which is not a character. "
            "It was probably decoded with the wrong encoding; pass it as UTF-8."
        ) from None


@dataclass(frozen=True)
class AsciiTokenizer:
    """The 95 printable characters of ASCII, then the newline. Any other byte reads as a space.

    >>> AsciiTokenizer().encode("!é\\n")
    [1, 0, 0, 95]
    """

    alphabet: ClassVar[str] = bytes([*range(32, 127), 10]).decode()

    @property
    def vocab_size(self) -> int:
        return len(self.alphabet)

    def encode(self, text: str) -> list[int]:
        return [max(self.alphabet.find(chr(byte)), 0) for byte in utf8(text)]

    def decode(self, ids: ArrayLike) -> str:
        return "".join(self.alphabet[i] for i in check_ids(ids, self.vocab_size).tolist())
