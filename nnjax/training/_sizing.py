"""What a recipe will cost, and how best to run it, worked out before anything compiles."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import jax

from nnjax._tree import Tree, parameter_shapes
from nnjax.errors import InputError
from nnjax.models import Decoder
from nnjax.runtime import Backend
from nnjax.telemetry._counts import format_bytes
from nnjax.training._recipe import Recipe

# Every host device holds a copy of the model and repeats the update. Past this size the products
# are large enough for one device to spread over the cores.
_HOST_SPLIT_PARAMETERS = 30_000_000


@dataclass(frozen=True)
class Cost:
    """A model's size, and a step's arithmetic."""

    shapes: Tree
    parameters: int
    step_flops: int


def estimate(recipe: Recipe, model: Decoder) -> Cost:
    """Count the parameters; a step takes 6 operations per parameter and token, plus attention."""
    shapes = parameter_shapes(model)
    parameters = sum(leaf.size for leaf in jax.tree.leaves(shapes))
    per_token = 6 * parameters + 12 * model.depth * model.context * model.width
    return Cost(shapes, parameters, per_token * recipe.tokens_per_step)


def choose_devices(recipe: Recipe, cost: Cost, backend: Backend) -> int:
    """The most devices that can share a batch equally."""
    if backend.name == "cpu" and cost.parameters > _HOST_SPLIT_PARAMETERS:
        return 1
    return max(n for n in range(1, len(backend.devices) + 1) if recipe.batch % n == 0)


def choose_precision(backend: Backend) -> str:
    """bf16 where it is known to be faster: a recent XLA on a CPU with instructions for it."""
    if backend.name == "cpu" and jax.__version_info__ >= (0, 10):
        with suppress(OSError):
            if "avx512_bf16" in Path("/proc/cpuinfo").read_text():
                return "bf16"
    return "f32"


def choose_log_every(cost: Cost, backend: Backend, save_every: int | None) -> int:
    """Steps between synchronizations: few enough that progress and Ctrl-C feel prompt."""
    flops_between = 10**11 if backend.name == "cpu" else 10**14
    most = max(1, min(20, flops_between // cost.step_flops))
    return max(n for n in range(1, most + 1) if (save_every or n) % n == 0)


def check_fits(recipe: Recipe, model: Decoder, cost: Cost, backend: Backend) -> None:
    """Refuse a run that cannot fit. The figure is a lower bound, so nothing feasible is refused."""
    count = len(backend.devices)
    if recipe.batch % count:
        raise InputError(
            f"{count} devices cannot share a batch of {recipe.batch} equally. "
            "Change --batch or --devices."
        )
    # In float32: weights, gradients and one moment on each device, and the activations that the
    # backward pass keeps.
    per_token = model.depth * 10 * model.width + model.vocab
    needed = 4 * (3 * cost.parameters * count + recipe.batch * model.context * per_token)
    needed += 4 * recipe.tokens_per_step
    available = _memory(backend)
    if available and needed > available:
        raise InputError(
            f"This run needs at least {format_bytes(needed)} of memory, and the {backend.name} "
            f"backend has {format_bytes(available)}. Lower --width, --depth or --context, "
            "or lower --batch and raise --accumulate."
        )


def _memory(backend: Backend) -> int | None:
    if backend.name in ("cuda", "rocm"):
        return sum((d.memory_stats() or {}).get("bytes_limit", 0) for d in backend.devices)
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return None
