"""Compiling a function, or `fit`'s step, from shapes alone."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax

from nnjax._tree import Tree, map_named
from nnjax.errors import InputError
from nnjax.planning._absent import absent_gpus, compiling_for
from nnjax.planning._report import Report
from nnjax.runtime import Backend
from nnjax.runtime.placement import Placement
from nnjax.training import init_state, make_step
from nnjax.training.layout import state_layout, take_devices


def compile_for(
    gpu: str | Backend, function: Callable[..., Any], *arguments: Tree, shardings: Tree = None
) -> Report:
    """Compile `function(*arguments)` for a GPU that need not be here, and report what it needs.

    Without a device, XLA cannot time its choice of products or build cuDNN's attention. It takes
    its default products, and attention is XLA's or a Pallas kernel.

    Args:
        gpu: a name in `CARDS`, such as `h100`; several, from `absent_gpus`; or a real backend.
        function: anything that `jax.jit` takes. One that is already jitted keeps its donations and
            its static arguments.
        *arguments: trees of arrays or of `jax.ShapeDtypeStruct`. Only their shapes are read.
        shardings: one for each argument, or a tree of them, from the backend's `replicated`,
            `split` or `sharded`. By default each argument is whole on each device.

    Returns:
        A `Report` of one device's memory, kernels and collectives.

    >>> from nnjax.runtime import select_backend
    >>> x = jax.ShapeDtypeStruct((10, 10), "float32")
    >>> compile_for(select_backend("cpu"), jax.numpy.matmul, x, x).argument_bytes
    800
    """
    backend = gpu if isinstance(gpu, Backend) else absent_gpus(gpu)
    shardings = (backend.replicated,) * len(arguments) if shardings is None else tuple(shardings)
    if len(shardings) != len(arguments):
        raise InputError(f"There are {len(arguments)} arguments and {len(shardings)} shardings.")

    def placed(sharding: Any, tree: Tree) -> Tree:
        def describe(leaf: Any) -> Any:
            if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
                return leaf
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
            return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding)

        return jax.tree.map(describe, tree)

    # An argument that is dropped takes its devices with it, and the program would be the CPU's.
    jitted: Any = function if hasattr(function, "lower") else jax.jit(function, keep_unused=True)
    with compiling_for(backend):
        compiled = jitted.lower(*jax.tree.map(placed, shardings, arguments)).compile()
    found = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    if not any(each.device_set <= set(backend.devices) for each in found):
        raise InputError(
            "Nothing places this function on those devices. Pass an array that it uses."
        )
    return Report(compiled, backend)


def plan_step(
    loss_fn: Callable[..., Any],
    params: Tree,
    optimizer: optax.GradientTransformation,
    batch: Tree,
    *,
    gpu: str | Backend,
    devices: int | None = None,
    placement: str = "data",
    model: Any = None,
    accumulate: int = 1,
    clip_norm: float | None = None,
    frozen: Sequence[str] = (),
    loss_scaling: bool = False,
    model_state: Tree = None,
) -> Report:
    """Compile the step that `fit` would run, and report what it needs.

    Args:
        loss_fn, optimizer: as in `fit`.
        params: the parameters, or their shapes, as from `jax.eval_shape(model.init, key)`.
        batch: a whole step's, for all the devices, or its shapes.
        gpu: as in `compile_for`.
        devices, placement, model, accumulate, clip_norm, frozen, loss_scaling, model_state: as in
            `fit`.

    Returns:
        A `Report` of one device's memory, kernels and collectives.

    >>> from nnjax.runtime import select_backend
    >>> w = x = jax.ShapeDtypeStruct((8,), "float32")
    >>> plan_step(lambda w, x, key: w @ x, w, optax.adam(0.1), x, gpu=select_backend("cpu")).fits
    True
    """
    if not isinstance(gpu, Backend):
        mesh = Placement.parse(placement)
        gpu = absent_gpus(gpu, mesh.devices(devices) or mesh.model)
    backend, sharded = take_devices(gpu, devices, placement, model, loss_fn)

    def begin(params: Tree, model_state: Tree) -> Any:
        key = jax.random.key(0)
        state = init_state(
            params, optimizer, key, model_state, frozen=frozen, loss_scaling=loss_scaling
        )
        return params, state

    params, state = jax.eval_shape(begin, params, model_state)
    layout = state_layout(params, state, backend, sharded)
    step = make_step(
        loss_fn,
        optimizer,
        accumulate=accumulate,
        clip_norm=clip_norm,
        frozen=frozen,
        donate=backend.donates,
        sharding=layout,
    )
    rows = map_named(backend.rows_of, batch)
    shardings = (*layout, rows) if sharded else (layout, layout, rows)
    return compile_for(backend, step, params, state, batch, shardings=shardings)
