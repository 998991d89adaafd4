"""A run's speed, in tokens and as a share of what its devices can do."""

import re
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from nnjax import ops, runtime
from nnjax._checks import check_choice, check_int, check_number
from nnjax._tree import named_leaves, parameter_shapes
from nnjax.layers import MixtureOfExperts, SelfAttention
from nnjax.layers.parts import nested_parts
from nnjax.models import Decoder, LoRA
from nnjax.ops.narrow import is_narrow
from nnjax.ops.precision import PRECISIONS
from nnjax.runtime import Backend
from nnjax.telemetry import Counts
from nnjax.training._fit import Run
from nnjax.training.frozen import Frozen

# NVIDIA's figures for dense 16-bit products. JAX's float32 products are TF32, at half the rate.
_PUBLISHED = {r"H100 80GB HBM3|H200$": 989e12, r"\bA100\b": 312e12}


def flops_per_token(model: Decoder | LoRA, context: int, frozen: Sequence[str] = ()) -> int:
    """A training step's arithmetic, counted as in PaLM (Chowdhery et al., 2022), appendix B.

    That is 6 for each weight in a product, or 4 if it is frozen, and attention over the whole
    context. What is computed twice to save memory counts once, and only active experts count. A
    mixer of your own counts only for its weights.

    Args:
        model: a `Decoder`, or a `LoRA` of one.
        context: the tokens in a row.
        frozen: as in `make_step`.

    Returns:
        Floating-point operations for each token, forward and backward.

    >>> gpt2 = Decoder.gpt2(vocab=50_257, width=768, depth=12, heads=12, context=1024)
    >>> flops_per_token(gpt2, 1024) // 10**6
    854
    """
    decoder = model.base if isinstance(model, LoRA) else model
    shapes = parameter_shapes(model)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes, is_leaf=is_narrow
    )
    fixed = named_leaves(Frozen(shapes, frozen).mask)
    parts = list(nested_parts(decoder.blocks))
    mixtures = [part for part in parts if isinstance(part, MixtureOfExperts)]
    active = sum(each.active for each in mixtures) / (sum(each.experts for each in mixtures) or 1)

    def share(name: str) -> float:
        """How much of a leaf takes part in a token's products."""
        if not (
            name.endswith("kernel") or (decoder.tied_head and name.endswith("tokens/embedding"))
        ):
            return 0
        return active if mixtures and "/experts/" in name else 1

    leaves = named_leaves(shapes).items()
    products = sum((4 if fixed[name] else 6) * leaf.size * share(name) for name, leaf in leaves)
    attention = sum(
        12 * min(part.window or context, context) * part.heads * part.head_dim
        for part in parts
        if isinstance(part, SelfAttention)
    )
    return round(products) + attention


class Speed:
    """A callback that adds `tokens_per_second` to each row but the first, which compiles.

    With `flops_per_token` it adds `flops_share` too, the share of `peak`: the FLOP/s of all the
    devices together. By default that is the maker's figure for an A100, H100 or H200, and for any
    other device the rate of a large matmul in `precision`, timed at the first call.
    """

    def __init__(
        self,
        tokens_per_step: int,
        flops_per_token: float | None = None,
        *,
        precision: str = "f32",
        peak: float | None = None,
    ) -> None:
        check_int("tokens_per_step", tokens_per_step)
        check_choice("precision", precision, PRECISIONS)
        if peak is not None:
            check_number("peak", peak, above=0)
        self._tokens = tokens_per_step
        self._flops = flops_per_token
        self._precision = precision
        self.peak = peak

    def __call__(self, run: Run) -> None:
        if self._flops and self.peak is None:
            self.peak = peak_flops(run.backend, self._precision, run.telemetry)
        if len(run.history) > 1:
            run.history[-1] |= self._at(run.history[-1]["step_seconds"])

    def _at(self, step_seconds: float) -> dict[str, float]:
        """The figures for a step of this duration."""
        rate = self._tokens / step_seconds
        share = {"flops_share": rate * self._flops / self.peak} if self._flops and self.peak else {}
        return {"tokens_per_second": rate} | share


def peak_flops(backend: Backend, precision: str, counts: Counts | None = None) -> float:
    """As `Speed` describes it."""
    count = len(backend.devices)
    for pattern, flops in _PUBLISHED.items():
        if re.search(pattern, backend.devices[0].device_kind):
            return count * flops / (2 if precision == "f32" else 1)

    backend = replace(backend, model_axis=1)  # so that each device has rows of its own
    size = 1024 if backend.name == "cpu" else 4096
    make = jax.jit(
        lambda: (jnp.ones((count * size, size)), jnp.ones((size, size))),
        out_shardings=(backend.split, backend.replicated),
    )
    factors = make()

    @jax.jit
    def multiply(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array]:
        """Two matmuls, forward and backward: a CPU takes its native kernel only for gradients."""
        y, backward = jax.vjp(partial(ops.linear, kernel=kernel, precision=precision), x)
        return backward(y)

    times = []
    for _ in range(4):
        started = time.perf_counter()
        with backend.as_target(), runtime.batch(backend, counts=counts) as boundary:
            boundary.wait(multiply(*factors))
        times.append(time.perf_counter() - started)
    return 4 * count * size**3 / min(times)
