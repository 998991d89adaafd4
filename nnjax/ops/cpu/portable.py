"""A native kernel that gives way to its twin in XLA wherever it cannot go itself.

Tracing does not show whether a call will later be mapped, differentiated, exported, split over
devices or lowered for another kind. So the choice is one primitive, which makes it late.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from nnjax.native.training import Shape


@dataclass(frozen=True)
class Portable:
    """Functions of the same pytrees and static options, which give a tuple of float32 or None.

    `shapes` gives only their shapes. `sharded` is the native one for several devices, if any is.
    """

    shapes: Callable[..., Sequence[Shape]]
    native: Callable[..., Any]
    twin: Callable[..., Any]
    sharded: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any, **options: Any) -> tuple[Any, ...]:
        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple(self.shapes(*arguments, **options))
        call = _Call(self, structure, tuple(options.items()), shapes)
        # JAX must see this one before it lowers, to know that it will need the devices.
        may_split = self.sharded and jax.device_count("cpu") > 1
        sharded = jax.make_jaxpr(call.flat(self.sharded))(*leaves) if may_split else None
        results = iter(_either.bind(*leaves, call=call, sharded=sharded))
        return tuple(None if shape is None else next(results) for shape in shapes)


@dataclass(frozen=True)
class _Call:
    """All but the arrays. Equal calls share their compiled program."""

    functions: Portable
    structure: Any
    options: tuple[tuple[str, Any], ...]
    shapes: tuple[Shape, ...]

    def flat(self, function: Any) -> Callable[..., list[jax.Array]]:
        return lambda *leaves: jax.tree.leaves(
            function(*self.structure.unflatten(leaves), **dict(self.options))
        )

    @property
    def twin(self) -> Callable[..., list[jax.Array]]:
        return self.flat(self.functions.twin)


def _lower(context: Any, *operands: Any, call: _Call, sharded: Any) -> Any:
    module, function = context.module_context, call.twin
    if tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export:
        if getattr(module.axis_context, "num_devices", 0) == 1:
            function = call.flat(call.functions.native)
        elif sharded:
            function = jaxpr_as_fun(sharded)
    return mlir.lower_fun(function)(context, *operands)


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], call: _Call, **_: Any) -> Any:
    return jax.jvp(call.twin, list(primals), list(map(ad.instantiate_zeros, tangents)))


def _batch(operands: Sequence[Any], axes: Sequence[Any], call: _Call, **_: Any) -> Any:
    results = jax.vmap(call.twin, tuple(axes))(*operands)
    return results, [0] * len(results)


def _types(*operands: Any, call: _Call, **_: Any) -> list[Any]:
    return [jax.core.ShapedArray(shape, np.float32) for shape in call.shapes if shape is not None]


@partial(jax.jit, static_argnames=("call", "sharded"))
def _compiled(*operands: Any, call: _Call, sharded: Any) -> Any:
    return _either.bind(*operands, call=call, sharded=sharded)


def _run(*operands: Any, call: _Call, sharded: Any) -> Any:
    """Outside jit. `sharded` is new in each call, so it is passed on only where it is needed."""
    is_split = any(isinstance(x, jax.Array) and len(x.devices()) > 1 for x in operands)
    with jax.disable_jit(False):
        return _compiled(*operands, call=call, sharded=sharded if is_split else None)


_either = Primitive("native_or_twin")
_either.multiple_results = True
_either.def_impl(_run)
_either.def_abstract_eval(_types)
mlir.register_lowering(_either, _lower)
ad.primitive_jvps[_either] = _differentiate
batching.primitive_batchers[_either] = _batch
