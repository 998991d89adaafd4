"""Forward-mode derivatives for a function whose backward pass is written by hand.

`jax.custom_vjp` refuses `jvp`. Here the derivative is instead one linear primitive that knows both
directions. Run forwards, it is the derivative of an ordinary twin of the function. `grad`
transposes it, which leaves the hand-written backward pass and no trace of the twin.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

ArrayFunction = Callable[..., Any]


def with_forward_mode(
    fast: ArrayFunction, twin: ArrayFunction, undifferentiated: ArrayFunction | None = None
) -> ArrayFunction:
    """`fast`, with the tangents of `twin`. Both map the same pytrees to an array, or to a tuple.

    A call of which no derivative is taken runs `undifferentiated`, if that is given.
    """

    def call(*arguments: Any) -> Any:
        # Host values stay constants, so that a kernel can still plan with them while it is traced.
        leaves, structure = jax.tree.flatten(arguments)
        places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
        constants = _replaced(leaves, places, [None] * len(places))

        def flat(function: ArrayFunction, *arrays: jax.Array) -> Any:
            return function(*jax.tree.unflatten(structure, _replaced(constants, places, arrays)))

        both = jax.custom_jvp(lambda *arrays: flat(undifferentiated or fast, *arrays))
        both.defjvp(partial(_jvp, partial(flat, fast), partial(flat, twin)), symbolic_zeros=True)
        return both(*(leaves[n] for n in places))

    return call


def _jvp(
    fast: ArrayFunction, twin: ArrayFunction, primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Any, Any]:
    moving = [n for n, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

    def of_moving(function: ArrayFunction, primals: Sequence[Any]) -> ArrayFunction:
        return lambda *values: function(*_replaced(primals, moving, values))

    y, pull_back = jax.vjp(of_moving(fast, primals), *(primals[n] for n in moving))
    results, shape = jax.tree.flatten(y)
    types = tuple(result.aval for result in results)
    if not moving or not all(jnp.issubdtype(each.dtype, jnp.inexact) for each in types):
        return y, jax.tree.map(lambda x: SymbolicZero(x.aval.to_tangent_aval()), y)
    saved, structure = jax.tree.flatten((list(primals), pull_back))

    def forwards(saved: Sequence[Any], tangents: Sequence[Any]) -> list[jax.Array]:
        primals, _ = jax.tree.unflatten(structure, saved)
        _, dy = jax.jvp(of_moving(twin, primals), [primals[n] for n in moving], list(tangents))
        return [x.astype(each.dtype) for x, each in zip(jax.tree.leaves(dy), types, strict=True)]

    def backwards(saved: Sequence[Any], dy: Sequence[jax.Array]) -> list[jax.Array]:
        _, pull_back = jax.tree.unflatten(structure, saved)
        return list(pull_back(jax.tree.unflatten(shape, dy)))

    directions = {"forwards": forwards, "backwards": backwards}
    operands = *saved, *(tangents[n] for n in moving)
    dy = _derivative.bind(*operands, saved=len(saved), results=types, **directions)
    return y, jax.tree.unflatten(shape, dy)


def _replaced(values: Sequence[Any], places: Sequence[int], new: Sequence[Any]) -> list[Any]:
    replacements = dict(zip(places, new, strict=True))
    return [replacements.get(n, value) for n, value in enumerate(values)]


# Its first `saved` operands are fixed, and it is linear in the rest.
_derivative = Primitive("derivative")
_derivative.multiple_results = True


def _run(*operands: Any, saved: int, forwards: ArrayFunction, **_: Any) -> list[jax.Array]:
    return forwards(operands[:saved], operands[saved:])


def _transpose(dy: Any, *operands: Any, saved: int, backwards: Any, **_: Any) -> list[Any]:
    if all(isinstance(each, ad.Zero) for each in dy):
        return [None] * len(operands)
    dy = list(map(ad.instantiate_zeros, dy))
    pairs = zip(operands[saved:], backwards(operands[:saved], dy), strict=True)
    return [None] * saved + [dx if ad.is_undefined_primal(x) else None for x, dx in pairs]


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], **rules: Any) -> Any:
    return jax.jvp(partial(_run, **rules), list(primals), list(map(ad.instantiate_zeros, tangents)))


def _batch(
    operands: Sequence[Any], axes: Sequence[Any], *, saved: int, **rules: Any
) -> tuple[list[jax.Array], list[int]]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    tangents = [batching.bdim_at_front(x, axis, size) for x, axis in pairs[saved:]]
    forwards, backwards = (
        jax.vmap(rules[direction], (tuple(axes[:saved]), 0))
        for direction in ("forwards", "backwards")
    )
    fixed = tuple(operands[:saved])
    results = tuple(jax.make_jaxpr(forwards)(fixed, tangents).out_avals)
    directions = {"forwards": forwards, "backwards": backwards}
    dy = _derivative.bind(*fixed, *tangents, saved=saved, results=results, **directions)
    return dy, [0] * len(dy)


_derivative.def_impl(_run)
_derivative.def_abstract_eval(lambda *operands, results, **_: results)
mlir.register_lowering(_derivative, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_transposes[_derivative] = _transpose
ad.primitive_jvps[_derivative] = _differentiate
batching.primitive_batchers[_derivative] = _batch
