"""JSON Lines for training: a conversation or a document on each line."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnjax.data._text import as_typed, read_text
from nnjax.data._tokenizers import utf8
from nnjax.errors import InputError

SUFFIXES = (".jsonl", ".ndjson")
MOST_LINE_CHARACTERS = 2**24
_FORMS = (
    'A line is {"messages": [{"role": "user", "content": ...}, ...]}, '
    '{"prompt": ..., "completion": ...} or {"text": ...}.'
)


@dataclass(frozen=True)
class Record:
    """A line's text or messages, and its `FILE:LINE`."""

    where: str
    content: str | list[dict[str, str]]


def read_records(paths: Iterable[Path], encoding: str | None = None) -> Iterator[Record]:
    """Each line that is not blank. The first bad one raises, with its file and number."""
    for path in paths:
        for number, line in enumerate(_lines(path, encoding), 1):
            if not line.strip():
                continue
            try:
                content = _content(_parse(line))
            except InputError as error:
                raise InputError(f"{path}:{number}: {error}") from None
            yield Record(f"{path}:{number}", content)


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Cut at line ends alone: `splitlines` would also cut at characters that JSON leaves bare."""
    rest = ""
    for piece in read_text(path, encoding):
        *lines, rest = (rest + piece).split("\n")
        yield from lines
        if len(rest) > MOST_LINE_CHARACTERS:
            break
    yield rest


def _parse(line: str) -> Any:
    if len(line) > MOST_LINE_CHARACTERS:
        raise InputError(f"The line has over {MOST_LINE_CHARACTERS:,} characters. Split it.")
    try:
        return json.loads(line.removeprefix("\ufeff"))  # joined files have a mark in mid-text
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError):
        cause = "it nests too deeply, or a number is too long"
    raise InputError(f"This is not JSON: {cause}. Write one whole object on each line.")


def _content(value: Any) -> str | list[dict[str, str]]:
    match value:
        case {"messages": list(messages)}:
            turns = [_turn(n, message) for n, message in enumerate(messages, 1)]
        case {"prompt": str(prompt), "completion": str(completion)}:
            turns = [
                {"role": "user", "content": prompt},
                {"role": "assistant", "content": completion},
            ]
        case {"text": str(text)}:
            utf8(text)
            return as_typed(text)
        case _:
            raise InputError(f"There is nothing to train on. {_FORMS}")
    if not any(turn["role"] == "assistant" for turn in turns[1:]):
        raise InputError(
            'No message is an answer. Add one with "role": "assistant" after a prompt.'
        )
    for turn in turns:
        utf8(turn["content"])
        turn["content"] = as_typed(turn["content"])  # an escape hides from `read_text`
    return turns


def _turn(number: int, message: Any) -> dict[str, str]:
    match message:
        case {"role": str(role), "content": str(content)} if role.isalpha():
            return {"role": role.lower(), "content": content}
    raise InputError(f'Message {number} needs a "role", such as "user", and a text as "content".')
