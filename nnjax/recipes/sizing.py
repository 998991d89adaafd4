"""What a recipe will cost, and how best to run it, worked out before anything compiles."""

import math
from dataclasses import dataclass, replace
from functools import partial

import jax

from nnjax import ops
from nnjax._cores import processor_features
from nnjax._tree import Tree, parameter_shapes
from nnjax.errors import InputError
from nnjax.models import Decoder, LoRA
from nnjax.ops.choice import inherit
from nnjax.ops.narrow import is_narrow
from nnjax.recipes.job import TrainingJob
from nnjax.recipes.recipe import Recipe
from nnjax.runtime import Backend
from nnjax.runtime.memory import device_memory, require_room
from nnjax.runtime.placement import Placement
from nnjax.training.frozen import Frozen
from nnjax.training.speed import flops_per_token

# Without the native kernels, XLA keeps the cores busy on a small model only if each is a device
# with its own rows. Past this size the products are large enough for one device to spread.
_HOST_SPLIT_PARAMETERS = 30_000_000
# What a step really takes over its lower bound, with a margin: for the weights, and for the rows.
_STATE_MARGIN, _ROWS_MARGIN = 4, 8
_CONTEXT_STEP = 64


@dataclass(frozen=True)
class Cost:
    """A model's size, and its arithmetic."""

    shapes: Tree
    parameters: int
    weight_bytes: int
    trained: int
    token_flops: int
    step_flops: int


def estimate(recipe: Recipe, model: Decoder | LoRA) -> Cost:
    """Count the parameters and the operations."""
    shapes = parameter_shapes(model)
    sizes = [leaf.size for leaf in jax.tree.leaves(shapes)]
    frozen = jax.tree.leaves(Frozen(shapes, recipe.all_frozen).mask)
    trained = sum(size for size, fixed in zip(sizes, frozen, strict=True) if not fixed)
    flops = flops_per_token(model, recipe.context, recipe.all_frozen)
    count = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes, is_leaf=is_narrow))
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
    return Cost(shapes, count, size, trained, flops, flops * recipe.tokens_per_step)


def choose_devices(
    recipe: Recipe, cost: Cost, backend: Backend, mesh: Placement, natively: bool
) -> int:
    """As many as will help."""
    is_large = backend.name == "cpu" and cost.parameters > _HOST_SPLIT_PARAMETERS
    if (natively or is_large) and not mesh.shards:
        return backend.process_count
    return most_devices(recipe, backend, mesh)


def trains_natively(recipe: Recipe, model: Decoder, backend: Backend, precision: str) -> bool:
    """Whether on one device the model's products would be native, and so use all the cores."""
    shapes = (recipe.batch * recipe.context, model.width), (model.width, model.width)
    with backend.as_target():
        product = partial(
            ops.linear, precision=precision, implementation=inherit(model.implementation)
        )
        made = ops.explain(product, *(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes))
    return backend.process_count == 1 and made[0].implementation == "native_training"


def most_devices(recipe: Recipe, backend: Backend, mesh: Placement) -> int:
    """The most that can share a batch equally, with as many from each process."""
    least = backend.process_count * mesh.model
    counts = range(least, len(backend.devices) + 1, least)
    return max((n for n in counts if recipe.batch % (n // mesh.model) == 0), default=least)


def choose_precision(backend: Backend) -> str:
    """16 bits wherever the hardware multiplies in them; fp16 only where it lacks bf16."""
    if backend.multiplies_bf16:
        return "bf16"
    if backend.name == "cuda":
        return "fp16" if float(backend.devices[0].compute_capability) >= 7 else "f32"
    if backend.name == "cpu" and jax.__version_info__ >= (0, 10):  # an older XLA is slower in it
        return "bf16" if "avx512_bf16" in processor_features() else "f32"
    return "f32"


def choose_log_every(cost: Cost, backend: Backend, save_every: int | None) -> int:
    """Steps between synchronizations: few enough that progress and Ctrl-C feel prompt."""
    flops_between = 10**11 if backend.name == "cpu" else 10**14 * len(backend.devices)
    most = max(1, min(20, flops_between // cost.step_flops))
    return max(n for n in range(1, most + 1) if (save_every or n) % n == 0)


def check_batch(recipe: Recipe, backend: Backend) -> None:
    """Refuse rows that the devices cannot share."""
    if recipe.batch % (count := len(backend.devices) // backend.model_axis):
        sharers = "devices" if backend.model_axis == 1 else "groups of devices"
        raise InputError(
            f"{count} {sharers} cannot share a batch of {recipe.batch} equally. "
            "Change --batch or --devices."
        )


def check_fits(
    recipe: Recipe, model: Decoder, cost: Cost, backend: Backend, job: TrainingJob
) -> None:
    """Refuse a run that cannot fit. The figure is a lower bound, so nothing feasible is refused."""
    require_room(sum(_least_bytes(recipe, model, cost, job, len(backend.devices))), backend)


def choose_context(
    recipe: Recipe, model: Decoder, cost: Cost, backend: Backend, job: TrainingJob, needed: int
) -> int:
    """The recipe's context, grown towards `needed` as far as the model and the memory allow."""
    count = len(backend.devices)
    memory = device_memory(backend)
    context = min(math.ceil(needed / _CONTEXT_STEP) * _CONTEXT_STEP, model.context)
    while memory and context > recipe.context:
        state, rows = _least_bytes(replace(recipe, context=context), model, cost, job, count)
        if _STATE_MARGIN * state + _ROWS_MARGIN * rows <= memory:
            break
        context -= _CONTEXT_STEP
    return max(context, recipe.context)


def _least_bytes(
    recipe: Recipe, model: Decoder, cost: Cost, job: TrainingJob, devices: int
) -> tuple[int, int]:
    """On each device: weights and gradients; and in 16 bits, what the backward pass keeps."""
    state = (cost.weight_bytes + 4 * cost.trained) // (devices if job.mesh.fsdp else job.mesh.model)
    row = recipe.context * model.depth * model.width * (1 if job.remat else 10)
    row += min(job.loss_chunk or recipe.context, recipe.context) * model.vocab
    return state, (2 * recipe.batch * row + 4 * recipe.tokens_per_step) // devices
