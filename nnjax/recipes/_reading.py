"""From a job's files to its dataset. Their content says whether they are prose or records."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from nnjax.data import Tokenizer
from nnjax.data.layouts import read_layout
from nnjax.data.records import AS_TEXT, Structured, open_records
from nnjax.data.text_io import python_reference, text_files
from nnjax.errors import InputError
from nnjax.recipes import _data_version_1
from nnjax.recipes._dataset import Dataset, Reading
from nnjax.recipes._prose_dataset import prose_dataset
from nnjax.recipes._record_dataset import Record, record_dataset


class _File(NamedTuple):
    path: Path
    content: Structured | Iterator[str]


def read_dataset(reading: Reading, tokenizer: Tokenizer | None) -> Dataset:
    """Without a `tokenizer`, the recipe's is learned."""
    reading.watcher.stage("reading")
    try:
        if not reading.job.texts:
            return prose_dataset(reading, [[python_reference()]], tokenizer)
        files = _of_one_kind(_open(reading))
        first = next(files)
        files = chain([first], files)
        if isinstance(first.content, Structured):
            return record_dataset(reading, _records(files, reading.job.data_version), tokenizer)
        texts = (file.content for file in files if not isinstance(file.content, Structured))
        return prose_dataset(reading, texts, tokenizer)
    except OSError as error:
        raise InputError(
            f"Cannot keep the text's tokens in {reading.job.workspace}: {error.strerror}. "
            "Choose a writable folder with room for five times the text."
        ) from None


def _open(reading: Reading) -> Iterator[_File]:
    job, say = reading.job, reading.watcher.say
    for path, pieces in text_files(job.texts, job.encoding, say):
        if job.data_version == 1 and not _data_version_1.is_records(path):
            if _data_version_1.is_prose(path):
                yield _File(path, pieces)
            continue
        content = pieces if job.as_text else open_records(path, pieces)
        if isinstance(content, Structured) and not (content.is_data or path in job.texts):
            say(f"Skipped {path}: it is JSON or a table, but not of records to train on.")
        else:
            yield _File(path, content)


def _of_one_kind(files: Iterator[_File]) -> Iterator[_File]:
    examples: dict[bool, Path] = {}  # of each kind
    for file in files:
        examples.setdefault(isinstance(file.content, Structured), file.path)
        if len(examples) == 2:
            raise InputError(
                f"{examples[True]} holds records and {examples[False]} holds prose. "
                f"Name files of one kind only. {AS_TEXT}"
            )
        yield file
    if not examples:
        raise InputError(f"Every file was skipped. Name one, to see what it lacks. {AS_TEXT}")


def _records(files: Iterator[_File], version: int) -> Iterator[Record]:
    """The first bad one raises, with its file and line."""
    read = _data_version_1.read_layout if version == 1 else read_layout
    for path, content in files:
        assert isinstance(content, Structured)
        last_line = 0
        for number, (line, value) in enumerate(content.values, 1):
            where = f"{path}:{line}" + (f", record {number}" if line == last_line else "")
            last_line = line
            try:
                yield Record(where, read(value))
            except InputError as error:
                advice = f" {AS_TEXT}" if number == 1 and not content.is_data else ""
                raise InputError(f"{where}: {error}{advice}") from None
