"""Each operation's chosen form, on the default device, against the float64 reference."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from nnjax import losses, ops, reference
from nnjax.ops._common import automatic

_TOLERANCE = 1e-4
_LABELS = np.arange(16) % 5
_CASES: dict[str, tuple[Any, Any, list[tuple[int, ...]]]] = {
    "attention": (
        partial(ops.attention, causal=True),
        partial(reference.attention, causal=True),
        [(2, 17, 4, 32), (2, 17, 2, 32), (2, 17, 2, 32)],
    ),
    "cross_entropy": (
        partial(losses.cross_entropy, labels=_LABELS),
        partial(reference.cross_entropy, labels=_LABELS),
        [(16, 65)],
    ),
    "gelu": (ops.gelu, reference.gelu, [(16, 64)]),
    "layer_norm": (ops.layer_norm, reference.layer_norm, [(16, 64), (64,), (64,)]),
    "linear": (ops.linear, reference.dense, [(64, 96), (96, 80), (80,)]),
    "rms_norm": (ops.rms_norm, reference.rms_norm, [(16, 64), (64,)]),
    "softmax": (ops.softmax, reference.softmax, [(16, 65)]),
}


@dataclass(frozen=True)
class Check:
    """`error` is the worst of the result and the gradients, each relative to its largest entry."""

    op: str
    kernel: str
    status: str  # ok or failed
    error: float | None = None
    reason: str = ""


def check_ops() -> Iterator[Check]:
    """One check for each operation that has a fast form."""
    for name, case in _CASES.items():
        try:
            error = _error(*case)
        except Exception as fault:  # a backend may lack anything, and that is the finding
            yield Check(name, automatic(name), "failed", reason=repr(fault).partition("\\n")[0])
            continue
        if math.isfinite(error):
            yield Check(name, automatic(name), "ok" if error < _TOLERANCE else "failed", error)
        else:
            yield Check(name, automatic(name), "failed", reason="a result is not finite")


def _error(function: Any, oracle: Any, shapes: list[tuple[int, ...]]) -> float:
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    expected, backward = oracle(*inputs)
    dy = rng.standard_normal(expected.shape, np.float32)

    @jax.jit
    def result_and_gradients(dy: jax.Array, *inputs: jax.Array) -> tuple[jax.Array, ...]:
        y, pull_back = jax.vjp(function, *inputs)
        return y, *pull_back(dy)

    actual = jax.device_get(result_and_gradients(dy, *inputs))
    pairs = zip(actual, (expected, *backward(dy)), strict=True)
    return float(
        np.max([np.abs(ours - exact).max() / np.abs(exact).max() for ours, exact in pairs])
    )
