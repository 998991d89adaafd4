"""Why a function that was compiled before is compiled again."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

_NAMED = 3  # arguments in one explanation


class Argument(NamedTuple):
    """What jit's cache sees of an array."""

    shape: str
    type: str
    placement: str


@dataclass(frozen=True)
class Signature:
    """A function, known by its name and where it is defined, and its arguments by name."""

    function: tuple[str, str]
    arguments: dict[str, Argument]


def explain(new: Signature, earlier: Iterable[Signature]) -> str:
    """How `new` differs from the most similar call of the same function."""
    changes = [_changes(old, new) for old in earlier if old.function == new.function]
    if not changes:
        return "first compilation"
    fewest = min(changes, key=lambda lines: (len(lines), lines))
    if not fewest:
        return "the same arrays: a static argument or a setting changed, or the function is remade"
    more = f"; and {len(fewest) - _NAMED} more" if len(fewest) > _NAMED else ""
    return "; ".join(fewest[:_NAMED]) + more


def _changes(old: Signature, new: Signature) -> list[str]:
    lines = [f"{name} is gone" for name in old.arguments if name not in new.arguments]
    for name, now in new.arguments.items():
        if name not in old.arguments:
            lines.append(f"{name} is new")
            continue
        for aspect, was, becomes in zip(Argument._fields, old.arguments[name], now, strict=True):
            if was != becomes:
                lines.append(f"the {aspect} of {name} went from {was} to {becomes}")
    return lines
