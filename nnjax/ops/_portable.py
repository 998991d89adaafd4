"""A native kernel that gives way to its twin in XLA wherever it cannot go itself.

Tracing does not show whether a call will later be mapped, differentiated, exported or lowered for
another device. So the choice is one primitive that holds both programs, and makes it late.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir


def native_or_twin(native: Callable[..., Any], twin: Callable[..., Any]) -> Callable[..., Any]:
    """Both map the same pytrees to the same tuple of arrays."""

    def call(*arguments: Any) -> tuple[jax.Array, ...]:
        functions = {"native": native, "twin": twin}
        programs = {name: jax.make_jaxpr(each)(*arguments) for name, each in functions.items()}
        return tuple(_either.bind(*jax.tree.leaves(arguments), **programs))

    return call


def _lower(context: Any, *operands: Any, native: Any, twin: Any) -> Any:
    module = context.module_context
    is_here = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    return mlir.lower_fun(jaxpr_as_fun(native if is_here else twin))(context, *operands)


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], twin: Any, **_: Any) -> Any:
    return jax.jvp(jaxpr_as_fun(twin), list(primals), list(map(ad.instantiate_zeros, tangents)))


def _batch(operands: Sequence[Any], axes: Sequence[Any], twin: Any, **_: Any) -> Any:
    results = jax.vmap(jaxpr_as_fun(twin), tuple(axes))(*operands)
    return results, [0] * len(results)


_either = Primitive("native_or_twin")
_either.multiple_results = True
_either.def_impl(lambda *operands, **both: jax.jit(lambda *x: _either.bind(*x, **both))(*operands))
_either.def_abstract_eval(lambda *operands, twin, **_: twin.out_avals)
mlir.register_lowering(_either, _lower)
ad.primitive_jvps[_either] = _differentiate
batching.primitive_batchers[_either] = _batch
