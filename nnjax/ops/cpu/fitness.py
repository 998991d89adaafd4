"""Which calls the kernels take. It depends on no history, so a run repeats bit for bit."""

import os
from typing import Any

import jax
import jax.export
import numpy as np

from nnjax.errors import BackendError
from nnjax.native.training import TrainingKernels, library
from nnjax.runtime.model_axis import model_axis_size

# A model of smaller calls would not earn back the build. A pass over a number in memory counts as
# `PASS` products.
_FEWEST_PRODUCTS, PASS = 2**22, 64


def obstacle(products: Any, *arrays: Any) -> str | None:
    """Why no kernel should take a call that multiplies so many pairs of numbers."""
    if jax.__version_info__ < (0, 10):
        return "it needs jax 0.10"
    if jax.export.is_symbolic_dim(products) or products < _FEWEST_PRODUCTS:
        return "it is small, or of no fixed size"
    mesh = jax.sharding.get_abstract_mesh()
    if model_axis_size() > 1 or mesh.manual_axes:
        return "it cannot be split over a model axis, or by shard_map"
    if any(x is not None and jax.numpy.result_type(x) != np.float32 for x in arrays):
        return "it takes float32"
    meshes = [jax.typeof(x).sharding.mesh for x in arrays if isinstance(x, jax.Array)]
    if arrays and any(each.explicit_axes for each in (mesh, *meshes)):
        return "its results cannot be typed for explicit axes"
    return None


def unpromising() -> str | None:
    """Why training should not wait for a build, as far as that shows without trying one."""
    try:
        instruction_set = TrainingKernels.buildable_instruction_set()
    except BackendError as error:
        return str(error)
    # XLA has tuned products for every processor, which these builds are not known to beat.
    is_untuned = instruction_set in ("portable", "neon")
    return "it is untuned here" if is_untuned and not os.environ.get("NNJAX_NATIVE") else None


def unbuilt() -> str | None:
    """Why the library cannot be had. The first call on a machine waits for its build."""
    try:
        library()
    except BackendError as error:
        return str(error)
    return None
