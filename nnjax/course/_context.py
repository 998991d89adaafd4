"""What a lesson's script may ask about its run."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

FIGURES = Path("runs/lessons")
Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class Context:
    """With `emit(kind, **fields)`, results become events. A notebook has the defaults."""

    seed: int = 0
    settings: Mapping[str, float] = field(default_factory=dict)
    figures: Path | None = FIGURES
    emit: Callable[..., None] | None = None


current: ContextVar[Context] = ContextVar("current")


def context() -> Context:
    return current.get(Context())


def seed() -> int:
    """The seed of this run: 0, unless `run` was given another."""
    return context().seed


def setting(name: str, default: Number, *, low: Number, high: Number) -> Number:
    """`default`, unless `run` or the lab was given another value from `low` to `high`.

    Write the arguments as plain numbers, since they are read without running the script.

    >>> setting("steps", 60, low=10, high=300)
    60
    """
    return type(default)(context().settings.get(name, default))
