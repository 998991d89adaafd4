"""Which of a call's arguments gave their memory to a result, and which could have."""

import re
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from nnjax.telemetry._constants import size_of
from nnjax.telemetry._events import Call

HELD = "something else still holds its buffer"


class Waste(NamedTuple):
    """An array whose memory a result did not take."""

    name: str
    bytes: int
    reason: str = ""

    @property
    def argument(self) -> str:
        """The function's own parameter, of which it may be a leaf."""
        return re.split(r"[.\[]", self.name)[0]


def unreused(call: Call) -> list[Waste]:
    """The donations that came to nothing, and why."""
    places = Counter(map(_kind, call.results))
    found = []
    for argument in call.arguments:
        if argument.reused:
            places[_kind(argument.array)] -= 1
    for name, array, donated, reused in call.arguments:
        if not donated or reused:
            continue
        dtype, shape = _kind(array)
        reason = HELD
        if places[dtype, shape] <= 0:
            reason = f"no result is left that is {dtype}{list(shape)}"
        places[dtype, shape] -= 1
        found.append(Waste(name, size_of(array), reason))
    return found


class Candidates:
    """Arguments that were not donated. One that is gone by the next call could have been."""

    def __init__(self, call: Call) -> None:
        self._places = Counter(map(_kind, call.results))
        self._places.subtract(_kind(each.array) for each in call.arguments if each.donated)
        self._kept = [
            (Waste(name, size_of(array)), _kind(array), weakref.ref(array))
            for name, array, donated, _ in call.arguments
            if not donated and hasattr(array, "is_deleted")  # which a host's array has not
        ]

    def donatable(self) -> Sequence[Waste]:
        places, found = self._places.copy(), []
        for waste, kind, ref in self._kept:
            if ref() is None and places[kind] > 0:
                places[kind] -= 1
                found.append(waste)
        return found


def _kind(array: Any) -> tuple[str, tuple[int, ...]]:
    return str(getattr(array, "dtype", "")), tuple(getattr(array, "shape", ()))
