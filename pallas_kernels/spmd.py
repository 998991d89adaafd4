"""Running a kernel on each device's share of a batch.

XLA cannot see into a kernel, so left alone it would gather the whole batch onto every device.
`batchwise` tells it which axes a kernel treats independently, and keeps that true under `vmap`.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_batching import custom_vmap
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

Arrays = tuple[jax.Array, ...]
Axes = tuple[str | None, ...]  # for each leading axis of an array: a name, or None to keep it whole
BATCH: Axes = ("batch",)
SHARED: Axes = ()


def batchwise(
    function: Callable[..., Sequence[jax.Array]],
    *operands: tuple[Any, Axes | Callable[[Any], Axes]],
    out: Sequence[Axes],
) -> Arrays:
    """Call `function` on the operands, each a tree of arrays with the names of their leading axes.

    Where a tree's arrays differ, the names are a function of each array.
    The function may be given any share of a named axis. A result that lacks the name is a sum over
    that axis, as a weight's gradient is.
    """
    arrays, structure = jax.tree.flatten([tree for tree, _ in operands])
    names = [
        axes(x) if callable(axes) else axes
        for tree, axes in operands
        for x in jax.tree.leaves(tree)
    ]

    def flat(*arrays: jax.Array) -> Arrays:
        return tuple(function(*jax.tree.unflatten(structure, arrays)))

    return _call(flat, arrays, names, out)


def batch_or_shared(batch: int) -> Callable[[Any], Axes]:
    """The names for arrays that have the batch on axis 0, or else one row for all of it."""
    return lambda x: BATCH if len(x) == batch else SHARED


def on_any_mesh(kernel: Callable[..., jax.Array], *arguments: Any) -> jax.Array:
    """`kernel(*arguments)`, whose first argument and result have the batch on axis 0.

    A mesh with explicit axes puts shardings into the arrays' types, which Pallas refuses, so for
    the length of the call those axes are left to XLA.
    """
    if jax.__version_info__ < (0, 10) or not jax.typeof(arguments[0]).sharding.mesh.explicit_axes:
        return kernel(*arguments)
    sharding = jax.typeof(arguments[0]).sharding
    leaves, structure = jax.tree.flatten(arguments)

    def call(arrays: dict[int, jax.Array]) -> jax.Array:
        return kernel(*jax.tree.unflatten(structure, (dict(enumerate(leaves)) | arrays).values()))

    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    result = NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0]))
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.auto_axes(call, out_sharding=result)(arrays)


def _call(
    function: Callable[..., Arrays],
    arrays: Sequence[Any],
    ins: Sequence[Axes],
    outs: Sequence[Axes],
) -> Arrays:
    @custom_vmap
    def call(*arrays: jax.Array) -> Arrays:
        mesh = jax.sharding.get_abstract_mesh()
        if (jax.device_count() if mesh.empty else mesh.size) == 1:
            return function(*arrays)
        return _partitioned(function, ins, outs)(*arrays)

    @call.def_vmap
    def mapped(size: int, is_mapped: list[bool], *arrays: jax.Array) -> tuple[Arrays, Any]:
        name = f"mapped{len(outs[0])}"
        axes = [(name, *old) if new else old for old, new in zip(ins, is_mapped, strict=True)]
        wider = jax.vmap(function, [0 if new else None for new in is_mapped])
        return _call(wider, arrays, axes, [(name, *old) for old in outs]), (True,) * len(outs)

    return call(*arrays)


def _partitioned(
    function: Callable[..., Arrays], ins: Sequence[Axes], outs: Sequence[Axes]
) -> Callable[..., Arrays]:
    def rule(mesh: Any, operands: Any, results: Any) -> tuple[str, dict[str, Any]]:
        """The axes in einsum's notation, with a fresh name for each that must stay whole."""
        whole: list[str] = []

        def term(array: Any, axes: Axes) -> str:
            names = []
            for name, _ in itertools.zip_longest(axes, array.shape):
                if name is None:
                    name = f"whole{len(whole)}"
                    whole.append(name)
                names.append(name)
            return " ".join(names)

        text = f"{', '.join(map(term, operands, ins))} -> {', '.join(map(term, results, outs))}"
        return text, {"need_replication_factors": tuple(whole)}

    def partition(mesh: Any, operands: Any, results: Any) -> Any:
        split: dict[str | None, tuple[str, ...]] = {}  # the mesh's axes, for each name
        for operand, axes in zip(operands, ins, strict=True):
            for name, over in zip(axes, operand.sharding.spec, strict=False):
                over = (over,) if isinstance(over, str) else over
                if name and over and not set(over) & set(itertools.chain(*split.values())):
                    split.setdefault(name, over)

        def on_a_share(*arrays: jax.Array) -> Arrays:
            results = list(function(*arrays))
            for (i, axes), (name, over) in itertools.product(enumerate(outs), split.items()):
                if name not in axes:
                    results[i] = jax.lax.psum(results[i], over)
            return tuple(results)

        def sharding(axes: Axes) -> NamedSharding:
            return NamedSharding(mesh, PartitionSpec(*map(split.get, axes)))

        return mesh, on_a_share, tuple(map(sharding, outs)), tuple(map(sharding, ins))

    partitioned = custom_partitioning(lambda *arrays: function(*arrays))
    partitioned.def_partition(partition, sharding_rule=rule)
    return partitioned
