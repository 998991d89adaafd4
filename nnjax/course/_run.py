"""Running a lesson's script, and what the script may ask about its run."""

import os
import runpy
import tempfile
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from nnjax._checks import check_int
from nnjax._extras import require
from nnjax.course._index import find
from nnjax.errors import InputError


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    figures: Path = Path("runs/lessons")


_settings: ContextVar[Settings] = ContextVar("settings")


def settings() -> Settings:
    return _settings.get(Settings())


def seed() -> int:
    """The seed of this run: 0, unless `run` was given another."""
    return settings().seed


def run(name: str, *, seed: int = 0, figures: str | os.PathLike[str] | None = None) -> None:
    """Run a lesson, by name or number, saving its figures, by default in `runs/lessons/NAME`.

    Raises:
        ClaimError: at the first claim that does not hold.
    """
    lesson = find(name)
    check_int("seed", seed, low=0, high=2**31 - 1)
    require("matplotlib", "course", "A lesson")
    folder = Settings().figures / lesson.name if figures is None else Path(figures)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"Cannot save figures in {folder}: {error.strerror}. Name another folder."
        ) from None
    print(f"Lesson {lesson.number}, {lesson.name}: {lesson.question}\n")
    token = _settings.set(Settings(seed, folder))
    try:
        runpy.run_path(str(lesson.script), run_name="__main__")
    finally:
        _settings.reset(token)
