"""What `Network` and its JAX twin must agree on: names of layers, checks, and batches."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nnjax._checks import check_choice, check_int, check_number
from nnjax.errors import InputError, NonFiniteError
from nnjax.reference._activations import gelu, identity, relu, sigmoid, silu, softmax, tanh
from nnjax.reference._dense import glu, swiglu
from nnjax.reference._losses import binary_cross_entropy, cross_entropy, squared_error


def _by_name(*functions: Any) -> dict[str, Any]:
    return {function.__name__: function for function in functions}


ACTIVATIONS = _by_name(identity, relu, tanh, sigmoid, silu, gelu, softmax)
GATES = _by_name(glu, swiglu)
LOSSES = _by_name(squared_error, binary_cross_entropy, cross_entropy)


def layer_activations(sizes: Sequence[int], activations: str | Sequence[str]) -> tuple[str, ...]:
    """A name for each layer. A single name stands for every layer but the last."""
    if len(sizes) < 2:
        raise InputError(f"sizes must give the inputs and at least one layer, got {list(sizes)}.")
    for size in sizes:
        check_int("each size", size)
    for name in [activations] if isinstance(activations, str) else activations:
        check_choice("an activation", name, ACTIVATIONS | GATES)
    if isinstance(activations, str):
        return (activations,) * (len(sizes) - 2) + ("identity",)
    names = tuple(activations)
    if len(names) != len(sizes) - 1:
        raise InputError(f"{len(sizes) - 1} layers need as many activations, got {len(names)}.")
    return names


def check_rows(shape: tuple[int, ...], inputs: int) -> None:
    """Require rows as wide as the first layer."""
    if shape[-1:] != (inputs,):
        raise InputError(
            f"Each row must hold {inputs} numbers; the input's shape is {list(shape)}."
        )


def check_training(
    last_activation: str, loss: str, learning_rate: float = 1, momentum: float = 0
) -> None:
    """Require a loss that fits the last layer, and a step that can converge."""
    check_number("learning_rate", learning_rate, above=0)
    check_number("momentum", momentum, at_least=0, below=1)
    if loss != "squared_error" and last_activation in ("sigmoid", "softmax"):
        raise InputError(
            f"{loss} takes logits and squashes them itself, so the last activation must be "
            f"identity, not {last_activation}."
        )


def check_loss(loss: float) -> None:
    """Stop before a step would spoil the parameters."""
    if not np.isfinite(loss):
        raise NonFiniteError("The loss is not finite. Lower learning_rate; check the data for NaN.")


def batches(x: ArrayLike, y: ArrayLike, size: int | None, seed: int) -> Callable[[int], Any]:
    """A function from the step to `(x, y)`: all the rows, or `size` of them drawn at random."""
    inputs, targets = np.asarray(x), np.asarray(y)
    if inputs.ndim < 2 or not len(inputs) or inputs.shape[:1] != targets.shape[:1]:
        raise InputError(
            "x must be one or more rows, and y must have a target for each; their shapes are "
            f"{list(inputs.shape)} and {list(targets.shape)}."
        )
    if size is None:
        return lambda step: (inputs, targets)
    check_int("batch", size)

    def draw(step: int) -> Any:
        rows = np.random.default_rng([seed, step]).integers(len(inputs), size=size)
        return inputs[rows], targets[rows]

    return draw
