"""All of attention's masks as one program for the native kernel; see `native/source/mask.h`."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.native.training import LONGEST_MASK, MASK_STEPS
from pallas_kernels.pairwise import HEAD, KEY, Scoring, interpret
from pallas_kernels.visibility import Visibility

_SAME = ("add", "sub", "mul", "min", "max", "and", "or", "xor", "eq", "lt")


class MaskProgram(NamedTuple):
    """The steps, and what they read along the queries and along the keys."""

    steps: np.ndarray  # [steps, 4]
    of_queries: list[Any]  # each [batch or 1, heads or 1, queries or 1]
    of_keys: list[Any]  # each [batch or 1, keys]

    def operands(self, batch: int, queries: int, keys: int) -> tuple[jax.Array, jax.Array]:
        """[batch, heads or 1, operands, queries] and [batch, operands, keys]"""
        heads = max(x.shape[HEAD] for x in self.of_queries)
        sides = (self.of_queries, (batch, heads, queries)), (self.of_keys, (batch, keys))
        first, second = (
            jnp.stack([jnp.broadcast_to(x, shape).astype(jnp.int32) for x in side], axis=-2)
            for side, shape in sides
        )
        return first, second


def compile_mask(seen: Visibility, scoring: Scoring, keys: int) -> MaskProgram:
    """Raises `NotImplementedError` for a function that needs more than the kernel's steps."""
    steps: list[tuple[int, ...]] = []
    of_queries: list[Any] = []
    of_keys: list[Any] = []

    def step(name: str, a: int, b: int = 0, c: int = 0) -> int:
        steps.append((MASK_STEPS.index(name), a, b, c))
        return len(steps) - 1

    def read(side: list[Any], x: Any) -> int:
        _check_dtype(x.dtype)
        side.append(x)
        return step("of_key" if side is of_keys else "of_query", len(side) - 1)

    def operand(x: Any) -> int:
        if x.ndim > 4:
            raise NotImplementedError("looks up a table for each pair")
        return read(of_keys, x[:, 0, 0]) if x.shape[KEY] > 1 else read(of_queries, x[..., 0])

    def constant(value: Any, dtype: Any) -> int:
        if np.ndim(value):
            raise NotImplementedError("holds an array inside a jitted function")
        _check_dtype(dtype)
        return step("constant", int(value))

    past = step(
        "lt",
        read(of_queries, seen.last[:, None]),
        read(of_keys, jnp.arange(keys, dtype=jnp.int32)[None]),
    )
    visible = step("xor", past, step("constant", 1))
    if seen.key_ids is not None:
        ids = read(of_queries, seen.query_ids[:, None]), read(of_keys, seen.key_ids)
        visible = step("and", visible, step("eq", *ids))
    if mask := scoring.mask:
        inputs = list(map(operand, mask.operands))
        step("and", visible, *interpret(mask.program, inputs, partial(_apply, step), constant))
    if len(steps) > LONGEST_MASK:
        raise NotImplementedError(f"has more than {LONGEST_MASK} steps")
    return MaskProgram(np.array(steps, np.int32), of_queries, of_keys)


def _apply(step: Any, equation: Any, *x: int) -> list[int]:
    """One primitive, from the few steps that the kernel knows."""
    name, result = equation.primitive.name, equation.outvars[0].aval
    _check_dtype(result.dtype)
    is_truth = result.dtype == jnp.bool_

    def negated(truth: int) -> int:
        return step("xor", truth, step("constant", 1))

    def minus() -> int:
        return step("sub", step("constant", 0), x[0])

    forms = {
        "ne": lambda: negated(step("eq", *x)),
        "ge": lambda: negated(step("lt", *x)),
        "gt": lambda: step("lt", x[1], x[0]),
        "le": lambda: negated(step("lt", x[1], x[0])),
        "neg": minus,
        "abs": lambda: step("max", x[0], minus()),
        "not": lambda: step("xor", x[0], step("constant", 1 if is_truth else -1)),
        "convert_element_type": lambda: (
            negated(step("eq", x[0], step("constant", 0))) if is_truth else x[0]
        ),
    }
    if name in _SAME:
        return [step(name, *x)]
    if name == "select_n" and len(x) == 3:
        return [step("select", *x)]
    if name in forms:
        return [forms[name]()]
    raise NotImplementedError(f"applies {name} to each pair")


def _check_dtype(dtype: Any) -> None:
    if dtype not in (jnp.bool_, jnp.int32):
        raise NotImplementedError(f"computes in {dtype}")
