"""Records as tokens, each marked as learned or not, and kept out of memory."""

import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from nnjax.data._chat import PLAIN_STOP, Messages, check_messages, encode_chat, has_template, plain
from nnjax.data._tokenizers import Tokenizer
from nnjax.errors import InputError

Example = tuple[list[int], list[bool]]


def chat_examples(tokenizer: Tokenizer, messages: Messages) -> Iterator[Example]:
    """A conversation's ids, with a mask that is True at the answers and at what ends each.

    Every answer follows the very tokens that `TextSession.chat` would prompt it with. That makes
    one example, unless the template rewrites earlier turns; then there is one for each rewriting.

    >>> from nnjax.data import ByteTokenizer
    >>> turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
    >>> [(ids, mask)] = chat_examples(ByteTokenizer(), turns)
    >>> bytes(ids), bytes(token for token, learned in zip(ids, mask) if learned)
    (b'User: Hi\\nAssistant: Yo\\nUser:', b' Yo\\nUser:')
    """
    turns, ends = check_messages(messages), getattr(tokenizer, "end_ids", ())
    answers = [n for n, turn in enumerate(turns) if n and turn["role"] == "assistant"]
    ids, mask = list[int](), list[bool]()
    for n in answers:
        prompt = encode_chat(tokenizer, turns[:n])
        if has_template(tokenizer):
            whole = encode_chat(tokenizer, turns[: n + 1], answered=True)
        elif ends and n == answers[-1]:
            whole = [*tokenizer.encode(plain(turns[: n + 1])), ends[0]]
        else:
            whole = tokenizer.encode(plain(turns[: n + 1]) + PLAIN_STOP)
        # The prompt's last token may merge with the answer's first, which is then learned.
        start = len([*takewhile(lambda pair: pair[0] == pair[1], zip(prompt, whole, strict=False))])
        stop = next((at + 1 for at in range(start, len(whole)) if whole[at] in ends), len(whole))
        if start < len(ids) or whole[: len(ids)] != ids:
            yield ids, mask
            mask = []
        ids, mask = whole[:stop], mask + [False] * (start - len(mask)) + [True] * (stop - start)
    if not ids:
        raise InputError("The conversation has no answer to learn. End it with the assistant's.")
    yield ids, mask


class ExampleFile:
    """Examples in a temporary file. `ids` and `masks` are sequences that read it on demand."""

    def __init__(self, examples: Iterable[Example], scratch: Path | None = None) -> None:
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        ends = [0]
        for ids, mask in examples:  # the sign of an id says whether it is learned
            self._file.write(np.where(mask, ids, np.invert(ids)).astype(np.int32).tobytes())
            ends.append(ends[-1] + len(ids))
        self._ends, self.tokens = np.array(ends), ends[-1]

    def __len__(self) -> int:
        return len(self._ends) - 1

    @property
    def ids(self) -> Sequence[Any]:
        return _Column(self, lambda signed: np.maximum(signed, ~signed))

    @property
    def masks(self) -> Sequence[Any]:
        return _Column(self, lambda signed: signed >= 0)

    def read(self, number: int) -> Any:
        start, end = self._ends[number], self._ends[number + 1]
        self._file.seek(4 * start)
        return np.frombuffer(self._file.read(4 * (end - start)), np.int32)


class _Column(Sequence[Any]):
    def __init__(self, file: ExampleFile, decode: Callable[[Any], Any]) -> None:
        self._file, self._decode = file, decode

    def __len__(self) -> int:
        return len(self._file)

    def __getitem__(self, number: Any) -> Any:
        return self._decode(self._file.read(number))
