"""What to measure, from the same files that training reads."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from nnjax._checks import check_choice, check_int
from nnjax._paths import StrPath, path_or_url
from nnjax.data.files import DataFile, Record, located, of_one_kind, open_files, read_records
from nnjax.data.layouts import as_record, is_layout, read_layout
from nnjax.data.questions import Judge, as_prompts, is_question, read_question
from nnjax.data.records import Structured
from nnjax.errors import InputError
from nnjax.evaluation._choices import is_choice, read_choices
from nnjax.evaluation.metrics import JUDGES, METRICS, accepted_answers

# About a thousand characters, cut before a blank if there is one soon after.
_PASSAGE = re.compile(r".{1000}(?:\S{0,200}(?=\s)|)(?=.{200})|.+", re.DOTALL)


@dataclass(frozen=True)
class Passage:
    """A piece of a text. One that `continues` is read after the passages before it."""

    text: str
    continues: bool = False


@dataclass(frozen=True)
class Task:
    """Examples and their `metric`'s name, from `read_task` or `make_task`."""

    examples: list[Record]
    metric: str
    judge: Judge | None = None  # of an answer that the model writes

    def __len__(self) -> int:
        return len(self.examples)


def read_task(
    paths: StrPath | Sequence[StrPath],
    metric: str | Judge | None = None,
    *,
    limit: int | None = None,
    encoding: str | None = None,
    as_text: bool = False,
    notify: Callable[[str], None] = lambda notice: None,
) -> Task:
    """A task from files or folders. Every example is checked, and a bad one named by its line.

    Args:
        paths: one or several.
        metric: one of `METRICS`, or a function `metric(answer, example)` that gives a number. By
            default `perplexity` for text, `choice` for records with choices, and else `exact`.
        limit: take only the first so many examples. Those of a text are passages.
        encoding: that of files which are not UTF-8 and have no byte-order mark.
        as_text: read every file as prose, even if it looks like records.
        notify: called with each notice, such as of a file that was skipped.

    Returns:
        The `Task`, for `score`.

    >>> from pathlib import Path
    >>> _ = Path("quiz.csv").write_text("question,answer\\n2+2=,4\\n3+4=,7\\n")
    >>> read_task("quiz.csv").metric
    'exact'
    """
    _check(metric, limit)
    named = [paths] if isinstance(paths, str) or not isinstance(paths, Sequence) else paths
    opened = open_files(
        map(path_or_url, named), encoding, notify, as_text=as_text, is_wanted=_is_task
    )
    structured, files = of_one_kind(opened)
    if not structured and metric in (None, "perplexity"):
        return Task(list(islice(_passages(files), limit)), "perplexity")
    values = read_records(files if structured else as_prompts(files), lambda value: value)
    return _task(list(islice(values, limit)), metric, notify)


def make_task(examples: Iterable[Any], metric: str | Judge | None = None) -> Task:
    """A task from examples that are in memory.

    Args:
        examples: texts, or dicts laid out as the records of a file are.
        metric: as in `read_task`.

    Returns:
        The `Task`, for `score`.

    >>> make_task([{"question": "2+2=", "choices": ["four", "five"], "answer": "A"}]).metric
    'choice'
    """
    _check(metric, None)
    values = [Record(f"example {n}", value) for n, value in enumerate(examples)]
    return _task(values, metric, lambda notice: None)


def _check(metric: Any, limit: int | None) -> None:
    if not (metric is None or callable(metric)):
        check_choice("metric", metric, METRICS)
    check_int("limit", 1 if limit is None else limit)


def _is_task(names: Collection[str]) -> bool:
    return is_layout(names) or is_question(names)


def _passages(files: Iterable[DataFile]) -> Iterator[Record]:
    for path, pieces in files:
        assert not isinstance(pieces, Structured)
        line, started = 1, False
        for piece in _whole_pieces(pieces):
            for text in _PASSAGE.findall(piece):
                yield Record(f"{path}:{line}", Passage(text, started))
                line += text.count("\n")
                started = True


def _whole_pieces(pieces: Iterator[str]) -> Iterator[str]:
    """Reading gives a file's last letter as a piece of its own, which is too little to score."""
    held = ""
    for piece in pieces:
        if len(piece) > 1000 and held:
            yield held
            held = ""
        held += piece
    yield held


def _task(values: list[Record], metric: Any, notify: Callable[[str], None]) -> Task:
    if not values:
        raise InputError("There is nothing to evaluate: no example was found.")
    metric = metric or _each(_usual_metric, values[:1])[0].content
    if metric == "perplexity":
        return Task(_each(_text_or_conversation, values), metric)
    questions = _each(read_question, values)
    if blank := [where for where, question in questions if question.prompt == ""]:
        notify(f"The prompt is empty in {len(blank):,} of the examples, first at {blank[0]}.")
    if metric in ("choice", "choice-norm"):
        return Task(read_choices(questions, notify), metric)
    judge = JUDGES.get(metric) if isinstance(metric, str) else metric
    if judge is JUDGES["exact"]:
        _each(lambda question: accepted_answers(question.example), questions)
    name = metric if isinstance(metric, str) else getattr(metric, "__name__", "score")
    return Task(questions, name, judge)


def _usual_metric(value: Any) -> str:
    if isinstance(value, str) or not is_question(as_record(value)):
        return "perplexity"
    return "choice" if is_choice(read_question(value).example) else "exact"


def _text_or_conversation(value: Any) -> Any:
    content = read_layout(value)
    return Passage(content) if isinstance(content, str) else content


def _each(read: Callable[[Any], Any], records: Iterable[Record]) -> list[Record]:
    found = []
    for where, content in records:
        with located(where):
            found.append(Record(where, read(content)))
    return found
