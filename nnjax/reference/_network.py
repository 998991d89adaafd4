"""A network of dense and gated layers that trains by backpropagation."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nnjax._checks import check_choice, check_int
from nnjax.reference._dense import dense
from nnjax.reference.arguments import (
    ACTIVATIONS,
    GATES,
    LOSSES,
    batches,
    check_loss,
    check_rows,
    check_training,
    layer_activations,
)
from nnjax.reference.types import Array, f64

Params = dict[str, Any]
_LayerResult = tuple[Array, Callable[[Array], tuple[Array, Params]]]


class Network:
    """Layers from `sizes[0]` inputs to `sizes[-1]` outputs, with their parameters and momentum.

    Args:
        activations: a name for each layer, or one name for all but the last, which then has none.
            `glu` and `swiglu` make a gated layer, which has a `value` and a `gate`.
        loss: `squared_error`, or on logits, `binary_cross_entropy` or `cross_entropy`.

    >>> x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    >>> network = Network([2, 8, 2], "tanh", loss="cross_entropy")
    >>> losses = network.train(x, y, steps=200, learning_rate=0.1, momentum=0.9)
    >>> network.predict(x).argmax(axis=1).tolist()
    [0, 1, 1, 0]
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activations: str | Sequence[str] = "tanh",
        *,
        loss: str = "squared_error",
        seed: int = 0,
    ) -> None:
        check_choice("loss", loss, LOSSES)
        self.sizes = tuple(sizes)
        self.loss = loss
        self.activations = layer_activations(self.sizes, activations)
        rng = np.random.default_rng(seed)

        def weights(inputs: int, outputs: int) -> Params:
            # At this scale an output starts about as large as an input.
            kernel = rng.normal(0, inputs**-0.5, (inputs, outputs))
            return {"kernel": kernel, "bias": np.zeros(outputs)}

        self.params: Params = {}
        for n, (shape, name) in enumerate(zip(pairwise(sizes), self.activations, strict=True)):
            if name in GATES:
                self.params[f"layer_{n}"] = {"value": weights(*shape), "gate": weights(*shape)}
            else:
                self.params[f"layer_{n}"] = weights(*shape)
        self.velocity: Params = _each_array(np.zeros_like, self.params)

    def predict(self, x: ArrayLike) -> Array:
        """The outputs for rows [..., inputs]."""
        return self._forward(x)[0]

    def gradients(self, x: ArrayLike, y: ArrayLike) -> tuple[float, Params]:
        """The loss, and its gradient for every parameter: the chain rule, from the last layer."""
        check_training(self.activations[-1], self.loss)
        outputs, tape = self._forward(x)
        loss, backward = LOSSES[self.loss](outputs, y)
        (dx,) = backward(1.0)
        grads = {}
        for name in reversed(tape):
            dx, grads[name] = tape[name](dx)
        return float(loss), grads

    def step(
        self, x: ArrayLike, y: ArrayLike, *, learning_rate: float, momentum: float = 0.0
    ) -> float:
        """Move down the gradient, smoothed by `momentum`. Returns the loss before the move."""
        check_training(self.activations[-1], self.loss, learning_rate, momentum)
        loss, grads = self.gradients(x, y)
        check_loss(loss)
        self.velocity = _each_array(lambda v, grad: momentum * v + grad, self.velocity, grads)
        self.params = _each_array(lambda p, v: p - learning_rate * v, self.params, self.velocity)
        return loss

    def train(
        self,
        x: ArrayLike,
        y: ArrayLike,
        *,
        steps: int,
        learning_rate: float,
        momentum: float = 0.0,
        batch: int | None = None,
        seed: int = 0,
    ) -> list[float]:
        """Take steps on all the rows, or on `batch` random ones each time. Returns their losses."""
        check_int("steps", steps)
        draw = batches(x, y, batch, seed)
        return [
            self.step(*draw(step), learning_rate=learning_rate, momentum=momentum)
            for step in range(steps)
        ]

    def _forward(self, x: ArrayLike) -> tuple[Array, dict[str, Any]]:
        x, tape = f64(x), {}
        check_rows(x.shape, self.sizes[0])
        for n, activation in enumerate(self.activations):
            layer = _gated_layer if activation in GATES else _dense_layer
            x, tape[f"layer_{n}"] = layer(self.params[f"layer_{n}"], x, activation)
        return x, tape


def _dense_layer(params: Params, x: Array, activation: str = "identity") -> _LayerResult:
    z, through_dense = dense(x, params["kernel"], params["bias"])
    y, through_activation = ACTIVATIONS[activation](z)

    def backward(dy: Array) -> tuple[Array, Params]:
        dx, dkernel, dbias = through_dense(*through_activation(dy))
        return dx, {"kernel": dkernel, "bias": dbias}

    return y, backward


def _gated_layer(params: Params, x: Array, activation: str) -> _LayerResult:
    value, through_value = _dense_layer(params["value"], x)
    gate, through_gate = _dense_layer(params["gate"], x)
    y, through_product = GATES[activation](value, gate)

    def backward(dy: Array) -> tuple[Array, Params]:
        dvalue, dgate = through_product(dy)
        dx_by_value, value_grads = through_value(dvalue)
        dx_by_gate, gate_grads = through_gate(dgate)
        # x was used twice, so its two gradients add up.
        return dx_by_value + dx_by_gate, {"value": value_grads, "gate": gate_grads}

    return y, backward


def _each_array(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to the matching arrays of nested dicts, as `jax.tree.map` does."""
    if isinstance(trees[0], dict):
        return {key: _each_array(function, *(tree[key] for tree in trees)) for key in trees[0]}
    return function(*trees)
