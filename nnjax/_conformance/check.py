"""A call of an operation, and how far its result and gradients are from the oracle's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax import ops
from nnjax._conformance.oracles import ORACLES
from nnjax.runtime.compiling import hasty_compilation

# Relative to each array's largest entry. For 16 bits that is about five roundings.
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 3e-3}


@dataclass(frozen=True, eq=False)
class Case:
    """Inputs of the given shapes are standard normal, before `adjust` changes them."""

    op: str
    label: str
    shapes: Sequence[tuple[int, ...]]
    options: dict[str, Any] = field(default_factory=dict)
    adjust: Callable[..., Sequence[Any]] = lambda *inputs: inputs
    named: tuple[str, ...] = ()  # the keywords under which the last inputs are given

    def __str__(self) -> str:
        return f"{self.op}: {self.label}"

    @property
    def arrays(self) -> dict[str, Any]:
        """The options that are data, such as masks, which no compiler may take for constants."""
        return {name: x for name, x in self.options.items() if not (np.isscalar(x) or callable(x))}

    def inputs(self, dtype: str) -> list[np.ndarray]:
        """The same on every call."""
        rng = np.random.default_rng(0)
        normal = (rng.standard_normal(shape) for shape in self.shapes)
        return [np.asarray(x).astype(jnp.dtype(dtype)) for x in self.adjust(*normal)]

    def forward(self, implementation: str, arrays: dict[str, Any], *inputs: Any) -> jax.Array:
        """The operation's result, or the first of them."""
        return self._results(implementation, arrays, *inputs)[0]

    def both_ways(
        self, implementation: str, arrays: dict[str, Any], dy: Any, *inputs: Any
    ) -> tuple[jax.Array, ...]:
        """The results, and each input's gradient if `dy` is that of every result."""
        ys, pull_back = jax.vjp(partial(self._results, implementation, arrays), *inputs)
        return *ys, *pull_back([dy.astype(y.dtype) for y in ys])

    def _results(self, implementation: str, arrays: dict[str, Any], *inputs: Any) -> list[Any]:
        """Those that have a gradient."""
        count = len(inputs) - len(self.named)
        options = self.options | arrays | dict(zip(self.named, inputs[count:], strict=True))
        ys = getattr(ops, self.op)(*inputs[:count], **options, implementation=implementation)
        return [y for y in jax.tree.leaves(ys) if jnp.issubdtype(y.dtype, jnp.floating)]


def error(case: Case, implementation: str, dtype: str = "float32") -> float:
    """The worst error of the result and the gradients, on the default device; NaN if one is."""
    inputs = case.inputs(dtype)
    results, backward = ORACLES[case.op](*(x.astype(float) for x in inputs), **case.options)
    expected = jax.tree.leaves(results)
    dy = np.random.default_rng(1).standard_normal(expected[0].shape).astype(jnp.dtype(dtype))
    options = hasty_compilation() if "_interpret" in implementation else None
    program = jax.jit(partial(case.both_ways, implementation), compiler_options=options)
    with jax.default_matmul_precision("highest"):
        actual = program(case.arrays, dy, *inputs)
    pairs = zip(jax.device_get(actual), (*expected, *backward(dy.astype(float))), strict=True)
    return float(np.max([_distance(ours.astype(float), exact) for ours, exact in pairs]))


def _distance(ours: np.ndarray, exact: np.ndarray) -> float:
    if ours.shape != exact.shape:
        return np.nan
    largest = np.abs(exact[np.isfinite(exact)]).max(initial=0)
    difference = np.subtract(ours, exact, out=np.zeros(exact.shape), where=ours != exact)
    return np.abs(difference).max() / (largest if largest > 1e-9 else 1)
