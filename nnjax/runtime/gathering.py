"""Making sharded parameters whole for the model that reads them.

Left to itself XLA often moves the activations instead, since weights and batch are split over the
same devices. So a step gathers each leaf before the loss sees it, which is right for any model. A
loop over layers does better, by gathering one at a time. A first trace of the loss finds the leaves
that reach the result only through such a loop, however they were sliced or cast on the way, and
those stay split.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Literal
from jax.lax import with_sharding_constraint
from jax.sharding import NamedSharding, PartitionSpec

from nnjax._tree import Tree
from nnjax.runtime.model_axis import MODEL

_MARK = "gathered layer by layer"
_CALLS = ("jit", "pjit", "checkpoint", "remat2")  # primitives that only call their `jaxpr`
# While a loss is traced with sharded parameters: the sharding that makes one whole.
_whole: ContextVar[NamedSharding | None] = ContextVar("whole", default=None)


def call_gathered(function: Callable[[Tree], Any], params: Tree, shardings: Tree) -> Any:
    """`function(params)`. The gradients come back split as `shardings` says."""
    if shardings is None:
        return function(params)
    leaves, structure = jax.tree.flatten(params)
    layout = jax.tree.leaves(jax.tree.map(lambda _, each: each or False, params, shardings))
    split = [bool(each) and _is_fully_sharded(each) for each in layout]
    if not any(split):
        return function(params)
    whole = NamedSharding(layout[split.index(True)].mesh, PartitionSpec())

    token = _whole.set(whole)
    try:
        traced = jax.make_jaxpr(lambda leaves: function(jax.tree.unflatten(structure, leaves)))(
            leaves
        ).jaxpr
        read_whole = _read_outside_loops(traced, [True] * len(traced.outvars))
        for n, sharding in enumerate(layout):
            if split[n]:
                leaves[n] = with_sharding_constraint(leaves[n], sharding)
                if read_whole[n] or sharding.spec[0] is not None:  # or it is split between layers
                    leaves[n] = with_sharding_constraint(leaves[n], whole)
        return function(jax.tree.unflatten(structure, leaves))
    finally:
        _whole.reset(token)


def _is_fully_sharded(sharding: Any) -> bool:
    """A split along the model axis is kept, and is never gathered."""
    return not (sharding.is_fully_replicated or MODEL in sharding.spec)


def read_layer_by_layer(stack: Tree) -> Tree:
    """Promise that each layer of a stack will pass through `gather_layer`."""
    return stack if _whole.get() is None else jax.tree.map(_marked, stack)


def _marked(leaf: jax.Array) -> jax.Array:
    return checkpoint_name(leaf, _MARK)


def gather_layer(params: Tree) -> Tree:
    """One layer's parameters, whole on each device."""
    whole = _whole.get()
    return params if whole is None else with_sharding_constraint(params, whole)


def _read_outside_loops(jaxpr: Any, wanted: Sequence[bool]) -> list[bool]:
    """For each input, whether a wanted output depends on it other than through a marked stack."""
    live: set[Any] = set()

    def keep(variables: Sequence[Any], needed: Sequence[bool]) -> None:
        pairs = zip(variables, needed, strict=True)
        live.update(
            each for each, is_needed in pairs if is_needed and not isinstance(each, Literal)
        )

    keep(jaxpr.outvars, wanted)
    for equation in reversed(jaxpr.eqns):
        results = [variable in live for variable in equation.outvars]
        if not any(results) or equation.params.get("name") == _MARK:
            continue
        if equation.primitive.name in _CALLS:
            inner = equation.params["jaxpr"]
            keep(equation.invars, _read_outside_loops(getattr(inner, "jaxpr", inner), results))
        else:
            keep(equation.invars, [True] * len(equation.invars))
    return [variable in live for variable in jaxpr.invars]
