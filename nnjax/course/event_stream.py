"""A lesson's run as a stream of events. docs/lab.md has their fields."""

import io
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

from nnjax.course._context import Context
from nnjax.course.lesson_index import Lesson
from nnjax.course.runner import execute
from nnjax.errors import NnjaxError

VERSION = 1
Event = dict[str, Any]


def stream(
    lesson: Lesson,
    context: Context,
    backend: Any,
    write: Callable[[Event], None],
    solutions: bool = False,
) -> bool:
    """Run to the end, past claims that fail. True if none did, and nothing was raised."""
    started = time.perf_counter()
    verdicts = []
    place: dict[str, int] = {}

    def emit(kind: str, **fields: Any) -> None:
        if kind == "claim":
            verdicts.append(fields["holds"])
        seconds = round(time.perf_counter() - started, 3)
        write({"version": VERSION, "event": kind, "seconds": seconds} | place | fields)

    def enter(cell: int) -> None:
        place["cell"] = cell
        emit("cell")

    what = {"lesson": lesson.name, "question": lesson.question}
    where = {"backend": backend.name, "device": backend.devices[0].device_kind}
    emit("start", **what, **where, seed=context.seed, settings=context.settings)
    try:
        with _Lines(lambda text: emit("text", text=text)) as lines, redirect_stdout(lines):
            execute(lesson, replace(context, emit=emit), solutions, enter)
    except Exception as error:
        own = isinstance(error, NnjaxError)
        message = str(error) if own else f"{type(error).__name__}: {error}"
        emit("error", message=message, traceback="" if own else traceback.format_exc())
        return False
    emit("done", ok=all(verdicts))
    return all(verdicts)


class _Lines(io.TextIOBase):
    """Hands on what is printed, in whole lines."""

    def __init__(self, take: Callable[[str], None]) -> None:
        self._take, self._rest = take, ""

    def write(self, text: str) -> int:
        whole, end, self._rest = (self._rest + text).rpartition("\n")
        if end:
            self._take(whole)
        return len(text)

    def close(self) -> None:
        if self._rest:
            self.write("\n")
        super().close()
