"""Which tiles a mask function hides or leaves whole, found without trying every pair.

Its program is run in interval arithmetic, on the least and the greatest of each operand within a
tile. The answer errs only on the safe side: a tile that is not understood is visited and masked.
"""

from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.pairwise import KEY, QUERY, Pairwise, interpret, over_pairs

# With its other inputs fixed, each only rises or only falls, so its extremes lie at the corners.
_MONOTONE = {"add", "sub", "mul", "neg", "min", "max", "lt", "le", "gt", "ge", "sign", "floor"}
_AROUND_ZERO = {"abs", "square", "integer_pow"}  # and these have one more candidate, at 0
_OVERFLOWING = {"add", "sub", "mul", "neg", *_AROUND_ZERO}


class _Interval(NamedTuple):
    low: jax.Array
    high: jax.Array
    known: Any = True  # if not, the value could be anything

    def settled(self) -> "_Interval":
        """A truth value always lies between False and True, and NaN lies nowhere."""
        low, high, known = self
        if low.dtype == bool:
            return _Interval(low & known, high | jnp.logical_not(known))
        return _Interval(low, high, jnp.all(low <= high) & known)


def bounds(mask: Pairwise, queries_each: int, keys_each: int) -> tuple[jax.Array, jax.Array]:
    """Whether each tile may hold a visible pair, and whether it holds no other, for all heads.

    Both are [batch, query tiles, key tiles], where any may be 1. The operands fill whole tiles.
    """

    def extreme(x: jax.Array, take: Any) -> jax.Array:
        for axis, size in ((QUERY, queries_each), (KEY, keys_each)):
            if x.shape[axis] > 1:
                whole = jax.lax.slice_in_dim(x, 0, x.shape[axis] // size * size, axis=axis)
                x = take(whole.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :]), axis + 1)
        return take(x, 1, keepdims=True)

    def of_a_tile(*ends: jax.Array) -> tuple[jax.Array, jax.Array]:
        inputs = [_Interval(*pair).settled() for pair in zip(ends[::2], ends[1::2], strict=True)]
        (visible,) = interpret(mask.program, inputs, _apply, _exactly)
        return visible.high, visible.low

    operands = jax.lax.stop_gradient(mask.operands)
    ends = (extreme(x, take) for x in operands for take in (jnp.min, jnp.max))
    needed, clean = over_pairs(of_a_tile, *ends)
    return needed[:, 0], clean[:, 0]


def _exactly(value: Any, dtype: Any) -> _Interval:
    return _Interval(jnp.asarray(value, dtype), jnp.asarray(value, dtype))


def _apply(equation: Any, *inputs: _Interval) -> list[_Interval]:
    name = equation.primitive.name
    known = reduce(jnp.logical_and, (x.known for x in inputs), jnp.array(True))

    def run(*values: jax.Array) -> Any:
        return equation.primitive.bind(*values, **equation.params)

    if name in ("eq", "ne"):
        a, b = inputs
        always = (a.high <= b.low) & (b.high <= a.low)
        ever = (a.low <= b.high) & (b.low <= a.high)
        ends = (always, ever) if name == "eq" else (~ever, ~always)
        return [_Interval(*ends, known).settled()]

    if not _is_extreme_at_corners(equation, inputs):  # then it is known only at a single point
        known = reduce(jnp.logical_and, (jnp.all(x.low == x.high) for x in inputs), known)
        results = run(*(x.low for x in inputs))
        results = results if equation.primitive.multiple_results else [results]
        return [_Interval(y, y, known).settled() for y in results]

    corners: list[Any] = list(product(*(x[:2] for x in inputs)))
    if name in _AROUND_ZERO:
        low, high, _ = inputs[0]
        corners.append([jnp.clip(jnp.zeros_like(low), low, high)])
    if name == "div":
        known &= jnp.all((inputs[1].low > 0) | (inputs[1].high < 0))
    results = jnp.stack([run(*corner) for corner in corners])
    if name in _OVERFLOWING and jnp.issubdtype(results.dtype, jnp.integer):
        # What wrapped around is far from the same sum in floating point.
        wide = jnp.stack([run(*(x.astype(jnp.float32) for x in corner)) for corner in corners])
        known &= jnp.all(jnp.abs(wide - results) < jnp.iinfo(results.dtype).max / 2)
    return [_Interval(results.min(0), results.max(0), known).settled()]


def _is_extreme_at_corners(equation: Any, inputs: tuple[_Interval, ...]) -> bool:
    name = equation.primitive.name
    dtypes = [x.low.dtype for x in inputs]
    if name in ("and", "or", "xor", "not", "select_n"):  # on truth values, corners are all there is
        return bool(dtypes[0] == jnp.bool_)
    if name == "convert_element_type":
        new = equation.params["new_dtype"]
        return bool(jnp.promote_types(dtypes[0], new) == new)
    if name == "integer_pow":
        return bool(equation.params["y"] >= 0)
    return name in (*_MONOTONE, *_AROUND_ZERO, "div")
