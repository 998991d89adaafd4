"""The loss of fixed parameters over many batches."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax import runtime
from nnjax._tree import Tree
from nnjax.errors import InputError
from nnjax.runtime import Backend
from nnjax.runtime.gathering import call_gathered
from nnjax.telemetry import Counts
from nnjax.training._step import LossFn, call_loss
from nnjax.training.layout import take_devices

_BATCHES_PER_SYNC = 32


class Evaluation(float):
    """The mean loss, with the means of the loss function's `metrics`. Their `weight` is a total."""

    metrics: dict[str, Any]


def evaluate(
    loss_fn: LossFn,
    params: Tree,
    batches: Iterable[Tree],
    *,
    model_state: Tree = None,
    backend: str | Backend = "auto",
    devices: int | None = None,
    placement: str = "data",
    model: Any = None,
    counts: Counts | None = None,
    progress: Callable[[int], None] = lambda batches: None,
) -> Evaluation:
    """The mean loss over some batches, without dropout.

    Args:
        loss_fn: as in `make_step`. It is given None for its key.
        params, model_state: its first arguments.
        batches: each counts by its `metrics["weight"]`, if there is one. With several processes,
            each gives its own share of the rows.
        backend, devices, placement, model, counts: as in `fit`.
        progress: told how many batches are done.

    Returns:
        A float, whose `metrics` has the mean of each of the loss function's metrics, and `loss`.

    >>> result = evaluate(lambda params, x, key: (params * x, {"x": x}), 2.0, [1.0, 3.0])
    >>> result, result.metrics
    (4.0, {'loss': 4.0, 'x': 2.0})
    """
    backend, sharded = take_devices(backend, devices, placement, model, loss_fn)
    counts = counts or Counts()
    with runtime.batch(backend, counts=counts) as boundary:
        params, model_state = boundary.put(params, sharded=sharded), boundary.put(model_state)
    score = partial(_score, loss_fn, backend, sharded, params, model_state)
    remaining = iter(batches)
    done = 0
    weight = 0.0
    totals: Any = None
    while True:
        with runtime.batch(backend, counts=counts) as boundary:
            results = [
                boundary.fetch(score(boundary.put(b, split=True)))
                for b in islice(remaining, _BATCHES_PER_SYNC)
            ]
        if not results:
            break
        for result in results:  # added up on the host, in float64
            numbers, layout = result.value
            metrics = layout.unpack(np.asarray(numbers, np.float64))
            if share := float(metrics.get("weight", 1)):
                weighted = jax.tree.map(partial(np.multiply, share), metrics)
                totals = weighted if totals is None else jax.tree.map(np.add, totals, weighted)
                weight += share
        done += len(results)
        progress(done)
    if not weight:
        raise InputError("There is nothing to evaluate: no batch, or none with any weight.")
    means = jax.tree.map(lambda x: x / weight if x.ndim else float(x / weight), totals)
    evaluation = Evaluation(means["loss"])
    evaluation.metrics = means | ({"weight": weight} if "weight" in means else {})
    return evaluation


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Layout:
    """Where each metric lies in the one array that a batch sends back."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    def unpack(self, numbers: np.ndarray) -> dict[str, Any]:
        pieces = np.split(numbers, np.cumsum([math.prod(shape) for shape in self.shapes])[:-1])
        return dict(self.structure.unflatten(map(np.reshape, pieces, self.shapes)))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _score(
    loss_fn: LossFn, backend: Backend, sharded: bool, params: Tree, model_state: Tree, batch: Tree
) -> tuple[jax.Array, _Layout]:
    with backend.as_target():
        _, (metrics, _) = call_gathered(
            lambda params: call_loss(loss_fn, params, model_state, batch, None),
            params,
            backend.sharded(params) if sharded else None,
        )
    leaves, structure = jax.tree.flatten(metrics)
    numbers = jnp.concatenate([jnp.asarray(leaf, jnp.float32).ravel() for leaf in leaves])
    return numbers, _Layout(structure, tuple(map(jnp.shape, leaves)))
