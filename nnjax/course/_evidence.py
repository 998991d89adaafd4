"""What a lesson shows in words: its results and its claims."""

from collections.abc import Mapping
from typing import Any

from nnjax.course._context import context
from nnjax.errors import ClaimError


def claim(holds: Any, statement: str) -> None:
    """Print a statement if it holds, and raise `ClaimError` if not, even under `python -O`.

    Args:
        holds: a truth value.
        statement: a sentence for the reader.

    >>> claim(0.97 > 0.5, "The model beats a coin.")
    Holds: The model beats a coin.
    """
    if emit := context().emit:
        emit("claim", holds=bool(holds), statement=statement, defaults=context().defaults)
    elif holds:
        print(f"Holds: {statement}")
    else:
        message = f"This claim does not hold: {statement}"
        if not context().defaults:
            message += " That is to be expected: it was made for the default settings."
        raise ClaimError(message)


def table(title: str, values: Mapping[str, float], spec: str = ".3f") -> None:
    """Print named numbers in a column.

    Args:
        title: the first line.
        values: a number for each name.
        spec: the numbers' format.

    >>> table("Accuracy", {"a coin": 0.5, "the model": 0.97}, ".0%")
    Accuracy
      a coin     50%
      the model  97%
    """
    cells = {name: format(value, spec) for name, value in values.items()}
    left, right = max(map(len, cells)), max(map(len, cells.values()))
    print(title, *(f"  {name:<{left}}  {cell:>{right}}" for name, cell in cells.items()), sep="\n")
