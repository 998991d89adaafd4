"""Tensor parallelism, as a layer sees it: hints to XLA on how an array lies along the model axis.

A hint never changes a result, and without a model axis it does nothing.
"""

import jax
from jax.sharding import PartitionSpec

BATCH, MODEL = "batch", "model"  # the names of the mesh's data axis and model axis


def model_axis_size() -> int:
    """How many devices share each layer of the function being traced."""
    mesh = jax.sharding.get_abstract_mesh() if jax.__version_info__ >= (0, 10) else None
    return mesh.shape[MODEL] if mesh and mesh.auto_axes == (BATCH, MODEL) else 1


def gather_along(x: jax.Array, axis: int) -> jax.Array:
    """`x` whole, having been computed split. Told only the first, XLA would gather the weights."""
    return split_along(split_along(x, axis), None)


def split_along(x: jax.Array, axis: int | None, *, rows: int | None = 0) -> jax.Array:
    """`x` with an equal share of `axis` on each of those devices, or whole if it has none.

    `rows` is the batch's axis, which is left as it lies. A weight has none.
    """
    if (size := model_axis_size()) == 1:
        return x
    spec: list[object] = [None] * x.ndim
    if rows is not None:
        spec[rows] = PartitionSpec.UNCONSTRAINED
    if axis is not None and x.shape[axis] % size == 0:
        spec[axis] = MODEL
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*spec))
