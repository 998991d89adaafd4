"""Running a lesson's script."""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from nnjax._checks import check_int
from nnjax._extras import require
from nnjax._paths import local_path
from nnjax.course._context import FIGURES, Context, current
from nnjax.course.cells import read_cells
from nnjax.course.lesson_index import Lesson, find
from nnjax.errors import InputError

MOST_SEED = 2**31 - 1


def run(
    name: str,
    *,
    seed: int = 0,
    settings: Mapping[str, float] | None = None,
    out: str | os.PathLike[str] | None = None,
    solutions: bool = False,
) -> None:
    """Run a lesson, and print its results.

    Args:
        name: its name or number.
        seed: for its data and weights.
        settings: other values for some of its `settings`. Its claims are made for their defaults.
        out: the folder for its figures; by default `runs/lessons/NAME`.
        solutions: then run the exercises' solutions too.

    Raises:
        ClaimError: at the first claim that does not hold.

    >>> run("backprop")  # doctest: +ELLIPSIS
    Lesson ...
    """
    lesson = find(name)
    folder = FIGURES / lesson.name if out is None else local_path(out)
    prepared = prepare(lesson, seed, settings or {}, folder)
    print(f"Lesson {lesson.number}, {lesson.name}: {lesson.question}\n")
    execute(lesson, prepared, solutions)


def prepare(
    lesson: Lesson, seed: int, settings: Mapping[str, float], figures: Path | None
) -> Context:
    """Refuse now what would stop the lesson later."""
    check_int("seed", seed, low=0, high=MOST_SEED)
    values = lesson._values(settings)
    require("matplotlib", "course", "A lesson")
    try:
        if figures is not None:
            figures.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=figures).close()
    except OSError as error:
        raise InputError(
            f"Cannot save figures in {figures}: {error.strerror}. Name another folder."
        ) from None
    defaults = all(values[name] == each["default"] for name, each in lesson.settings.items())
    return Context(seed, values, figures, defaults=defaults)


def execute(
    lesson: Lesson,
    context: Context,
    solutions: bool = False,
    enter: Callable[[int], None] = lambda cell: None,
) -> None:
    """Cell by cell, as a notebook would. `enter` is told each one's number as it starts."""
    scripts = [lesson.script, lesson.solutions] if solutions else [lesson.script]
    cells = [(script, cell) for script in scripts for cell in read_cells(script)]
    token = current.set(context)
    names = {"__name__": "__main__"}
    try:
        for number, (script, cell) in enumerate(cells):
            if cell.is_code:
                enter(number)
                # Blank lines before it give tracebacks and telemetry the script's own numbers.
                exec(compile("\n" * (cell.line - 1) + cell.source, script, "exec"), names)
    finally:
        current.reset(token)
