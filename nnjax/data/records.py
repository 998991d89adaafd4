"""Structured files, told by their content: JSON Lines, JSON arrays and tables."""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from nnjax.data.layouts import LAYOUTS, is_layout, key_of
from nnjax.errors import InputError

MOST_CHARACTERS = 2**24  # in one record
JSON_LINES = (".jsonl", ".ndjson")
AS_TEXT = "To train on the file's characters as they are, add --as-text."
_HEAD_CHARACTERS, _HEAD_ROWS = 2**20, 20
_SEPARATORS = ",;\t|"
_WRAPPERS = ("data", "examples", "instances", "records")  # keys that hold a file's records
_BLANKS = re.compile(r"[\s\ufeff]*")  # joined files have a byte-order mark in mid-text
_JSON_START = re.compile(r"""[\s\ufeff\[]*\{\s*(["']).*?\1\s*:|\s*\[\s*".*?"\s*[,\]]""")
_MESSAGE_LIST = re.compile(r'\[\s*\{\s*"(role|content|from|value)"')

Values = Iterator[tuple[int, Any]]  # each with the number of the line at which it starts
IsWanted = Callable[[Collection[str]], bool]  # from a record's keys, or a table's header


class Structured(NamedTuple):
    """`is_data` is False for a file of something else, such as a project's settings."""

    values: Values
    is_data: bool


def open_records(
    path: Path, pieces: Iterator[str], is_wanted: IsWanted = is_layout
) -> Structured | Iterator[str]:
    """A file's records, or its pieces again if it is prose."""
    first = [*islice(pieces, 2)]
    head = "".join(first)[:_HEAD_CHARACTERS]
    pieces = chain(first, pieces)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    lines = [line for line in head.split("\n", 10 * _HEAD_ROWS) if line.strip()][:_HEAD_ROWS]
    mostly_json = 2 * sum(bool(_JSON_START.match(line)) for line in lines) > len(lines)
    if suffix in (*JSON_LINES, ".json") or _JSON_START.match(head) or mostly_json:
        keys = re.findall(r"""["']([\w ]+)["']\s*:""", head)
        is_data = suffix in JSON_LINES or is_wanted(keys) or {"role", "content"} <= set(keys)
        return Structured(_json_values(path, pieces, is_wanted), is_data)

    named = suffix in (".csv", ".tsv")
    tables = {separator: _rows(head, separator) for separator in _SEPARATORS}
    headers = [
        (separator, row)
        for separator, rows in tables.items()
        for number, row in enumerate(rows)
        if is_wanted(row) and (named or _heads_a_table(rows[number:]))
    ]
    if headers:  # a title may pass for a header too, but it is narrower
        separator, header = max(headers, key=lambda found: sum(map(bool, found[1])))
        return Structured(_table_values(path, pieces, separator, header), True)
    if named or any(map(_is_a_bare_table, tables.values())):
        return Structured(_unknown_table(path, lines), False)
    return pieces


def _json_values(path: Path, pieces: Iterator[str], is_wanted: IsWanted) -> Values:
    """Values one after another, on any number of lines. An array stands for its elements."""
    stream = _JsonStream(path, pieces)
    while stream.peek():
        if stream.peek() == "[" and not stream.at(_MESSAGE_LIST):
            stream.expect("[")
            while stream.peek() != "]":
                yield stream.value()
                if stream.peek() != "]":
                    stream.expect(",")
            stream.expect("]")
        else:
            line, value = stream.value()
            yield from ((line, record) for record in _unwrapped(value, is_wanted))
        if stream.peek() == ",":
            stream.expect(",")


def _unwrapped(value: Any, is_wanted: IsWanted) -> list[Any]:
    if isinstance(value, dict) and not is_wanted(value):
        for key in _WRAPPERS:
            if isinstance(value.get(key), list):
                return list(value[key])
    return [value]


class _JsonStream:
    """A place in a file, with only the text just ahead of it in memory."""

    def __init__(self, path: Path, pieces: Iterator[str]) -> None:
        self._path = path
        self._pieces = pieces
        self._decode = json.JSONDecoder().raw_decode
        self._text = ""
        self._at = 0
        self._line = 1
        self._more = True

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while True:
            self._fill()
            blanks = _BLANKS.match(self._text, self._at)
            if not (blanks and blanks[0]):
                return self._text[self._at : self._at + 1]
            self._move(blanks.end())

    def at(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.match(self._text, self._at))

    def expect(self, character: str) -> None:
        if self.peek() != character:
            raise self._error(f'This is not JSON: the array needs a "{character}" or its "]" here.')
        self._move(self._at + 1)

    def value(self) -> tuple[int, Any]:
        self.peek()
        line = self._line
        too_long = f"The record has over {MOST_CHARACTERS:,} characters. Split it."
        try:
            value, end = self._decode(self._text, self._at)
        except json.JSONDecodeError as error:
            unfinished = (
                error.msg.startswith("Unterminated") or error.pos - self._at > MOST_CHARACTERS
            )
            if self._more and unfinished:
                raise self._error(too_long) from None
            below = self._text.count("\n", self._at, error.pos)
            where = (f"line {line + below}, " if below else "") + f"column {error.colno}"
            cause = f"{error.msg.removesuffix(' at')} at {where}"
            raise self._error(f"This is not JSON: {cause}. Mend it. {AS_TEXT}") from None
        except (ValueError, RecursionError):
            raise self._error("The record nests too deeply, or a number is too long.") from None
        if end - self._at > MOST_CHARACTERS:
            raise self._error(too_long)
        self._move(end)
        return line, value

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> None:
        """Keep the longest record that is allowed within reach."""
        if not self._more or len(self._text) - self._at > MOST_CHARACTERS:
            return
        parts, size = [self._text[self._at :]], 0
        for piece in self._pieces:
            parts.append(piece)
            size += len(piece)
            if size > MOST_CHARACTERS:
                break
        else:
            self._more = False
        self._text, self._at = "".join(parts), 0

    def _error(self, message: str) -> InputError:
        return InputError(f"{self._path}:{self._line}: {message}")


def _rows(head: str, separator: str) -> list[list[str]]:
    """The first rows that are not empty."""
    rows: list[list[str]] = []
    with suppress(csv.Error):
        reader = csv.reader(io.StringIO(head), delimiter=separator)
        rows.extend(islice((row for row in reader if "".join(row).strip()), _HEAD_ROWS))
    return rows


def _heads_a_table(rows: list[list[str]]) -> bool:
    """Whether names stand above rows of their own length, as they do not in prose."""
    header, *rest = rows
    names = [cell for cell in map(key_of, header) if cell]
    alike = sum(len(row) == len(header) for row in rest)
    return len(names) > 1 and all(map(str.isidentifier, names)) and alike > 0.8 * len(rest)


def _is_a_bare_table(rows: list[list[str]]) -> bool:
    """With no known name to go by, it takes many rows, and a header that no prose would have."""
    return len(rows) == _HEAD_ROWS and " " not in "".join(rows[0]) and _heads_a_table(rows)


def _table_values(path: Path, pieces: Iterator[str], separator: str, header: list[str]) -> Values:
    """The rows below the header. A title above it, empty rows and repeats of it are passed over."""
    names = _names(header)
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]!r}. Rename one.")
    padded = any(cell != cell.strip() for cell in header)  # else a cell's spaces are its own
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    reader = csv.reader(_lines(pieces), delimiter=separator, skipinitialspace=padded, strict=True)
    started, line = False, 1
    try:
        for row in reader:
            if (filled := _names(row)) == names:
                started = True
            elif started and filled:
                if not len(filled) <= len(names) <= len(row):
                    raise csv.Error(f"it has {len(row)} cells, and the header has {len(names)}")
                cells = [cell.strip() for cell in row] if padded else row
                yield line, dict(zip(names, cells, strict=False))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}:{line}: This row cannot be read: {error}. Put a cell that holds "
            f"{separator!r}, a quote or a line end in double quotes, and double its own."
        ) from None


def _names(row: list[str]) -> list[str]:
    """A row read as a header, without the empty cells at its end."""
    names = list(map(key_of, row))
    while names and not names[-1]:
        names.pop()
    return names


def _lines(pieces: Iterator[str]) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        *lines, rest = (rest + piece).split("\n")
        yield from (f"{line}\n" for line in lines)
        if len(rest) > MOST_CHARACTERS:
            raise csv.Error(f"it has over {MOST_CHARACTERS:,} characters")
    yield rest


def _unknown_table(path: Path, lines: list[str]) -> Values:
    start = "".join(lines[:1])
    raise InputError(
        f"{path} is a table that starts with {start!r:.80}, and no row names columns to use. "
        f"{LAYOUTS} Name the columns so. {AS_TEXT}"
    )
    yield  # which makes it a generator, so that it raises only if its records are asked for
