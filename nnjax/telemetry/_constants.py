"""Large arrays that a jitted function closes over, and that JAX fixes into its program."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

from jax.extend.core import Literal

LARGE_BYTES = 10**6


def large_constants(jaxpr: Any) -> list[Any]:
    """Of a closed jaxpr, and of those that it calls."""
    seen: set[int] = set()

    def walk(closed: Any) -> Iterator[Any]:
        if id(closed) in seen:
            return
        seen.add(id(closed))
        yield from getattr(closed, "consts", ())
        for equation in closed.eqns:
            yield from (atom.val for atom in equation.invars if isinstance(atom, Literal))
            for value in equation.params.values():
                for each in value if isinstance(value, tuple) else [value]:
                    yield from walk(each) if hasattr(each, "eqns") else ()

    return list({id(x): x for x in walk(jaxpr) if size_of(x) >= LARGE_BYTES}.values())


def size_of(array: Any) -> int:
    """In bytes; 0 for what is no array."""
    itemsize = getattr(getattr(array, "dtype", None), "itemsize", 0)
    return itemsize * math.prod(getattr(array, "shape", ()))


def variable_holding(constant: Any, function: Any) -> str | None:
    """One of the function's free variables that has an array of this shape."""
    function = function and inspect.unwrap(function)
    if not inspect.isfunction(function):
        return None
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    free = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    for name, cell in cells:
        try:
            free[name] = cell.cell_contents
        except ValueError:  # it has not been assigned yet
            continue
    shapes = {name: getattr(value, "shape", None) for name, value in free.items()}
    return next((name for name, shape in shapes.items() if shape == constant.shape), None)
