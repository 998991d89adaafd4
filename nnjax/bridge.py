"""One network, three ways to train it.

`Network.step` runs in NumPy. `step` here runs on a backend while the host keeps the parameters, so
they cross twice each time. `fit` leaves them on the backend until the end. All three give the same
network, to the precision of float32, and they can take turns.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike

from nnjax import losses, runtime, training
from nnjax._arrays import check_ids
from nnjax._tree import Params, restore
from nnjax.models import MLP
from nnjax.models.from_reference import to_jax
from nnjax.reference import Network
from nnjax.reference.arguments import batches, check_loss, check_training
from nnjax.runtime import Backend
from nnjax.telemetry import Counts

__all__ = ["fit", "from_jax", "step", "to_jax"]


def from_jax(model: MLP, params: Params, *, loss: str = "squared_error") -> Network:
    """A JAX model as a NumPy network: the inverse of `to_jax`.

    Args:
        model: an `MLP`.
        params: its parameters, on any backend.
        loss: the network's loss, for training it further.

    Returns:
        A `Network` with a float64 copy of the parameters, and no momentum yet.

    >>> network = from_jax(*to_jax(Network([2, 4, 1])))
    >>> network.predict([[1.0, 2.0]]).shape
    (1, 1)
    """
    network = Network(model.sizes, model.activations, loss=loss)
    fetched = _widen(jax.device_get(params))
    network.params = restore(network.params, fetched, "The parameters do not fit the model")
    return network


def step(
    network: Network,
    x: ArrayLike,
    y: ArrayLike,
    *,
    learning_rate: float,
    momentum: float = 0.0,
    backend: str | Backend = "auto",
    counts: Counts | None = None,
) -> float:
    """`network.step`, computed on a backend. The parameters and momentum go there and back.

    Args:
        network: it gets the new parameters and momentum.
        x, y: inputs [rows, inputs], and their targets or labels.
        learning_rate, momentum: of SGD.
        backend: a name such as `cuda`, or a `Backend`.
        counts: counters to add the transfers to.

    Returns:
        The loss before the update.

    >>> network, x, y = Network([1, 1]), [[1.0]], [[3.0]]
    >>> step(network, x, y, learning_rate=0.1) > step(network, x, y, learning_rate=0.1)
    True
    """
    check_training(network.activations[-1], network.loss, learning_rate, momentum)
    batch = _batches(network, x, y, None, 0)(0)
    with runtime.batch(backend, counts=counts) as boundary, boundary.backend.as_target():
        arguments = network.params, network.velocity, batch, float(learning_rate), float(momentum)
        result = boundary.fetch(_step(_loss_fn(network), *boundary.put(arguments)))
    loss, params, velocity = result.value
    check_loss(loss)
    network.params, network.velocity = _widen((params, velocity))
    return float(loss)


def fit(
    network: Network,
    x: ArrayLike,
    y: ArrayLike,
    *,
    steps: int,
    learning_rate: float,
    momentum: float = 0.0,
    batch: int | None = None,
    seed: int = 0,
    backend: str | Backend = "auto",
    log_every: int = 10,
) -> training.Run:
    """`network.train`, with the parameters and momentum on a backend until the last step.

    Args:
        network: it gets the trained parameters and momentum.
        x, y: inputs [rows, inputs], and their targets or labels.
        steps, learning_rate, momentum: of SGD.
        batch: the random rows that each step takes. Without it a step takes all, and they are
            uploaded once.
        seed: for the choice of rows.
        backend, log_every: as in `nnjax.fit`.

    Returns:
        The `Run`, whose `telemetry` counts every transfer.

    >>> network = Network([1, 1])
    >>> x, y = [[0.0], [1.0]], [[1.0], [3.0]]
    >>> run = fit(network, x, y, steps=200, learning_rate=0.1, momentum=0.5)
    >>> network.predict([2.0]).round(1).tolist()
    [5.0]
    """
    check_training(network.activations[-1], network.loss, learning_rate, momentum)
    draw = _batches(network, x, y, batch, seed)
    optimizer = optax.sgd(learning_rate, momentum)

    @jax.jit
    def state_with(velocity: Params) -> training.TrainState:
        state = training.init_state(velocity, optimizer, jax.random.key(0))
        return replace(state, optimizer=optax.tree_utils.tree_set(state.optimizer, trace=velocity))

    counts = Counts()
    with runtime.batch(backend, counts=counts) as boundary:
        state = state_with(boundary.put(network.velocity))
        resident = boundary.put(draw(0), split=True) if batch is None else None
    run = training.fit(
        _loss_fn(network),
        network.params,
        optimizer,
        lambda step: resident or draw(step),
        steps=steps,
        resume=state,
        backend=backend,
        log_every=log_every,
        counts=counts,
    )
    with runtime.batch(backend, counts=counts) as boundary:
        velocity = optax.tree_utils.tree_get(run.state.optimizer, "trace")
        result = boundary.fetch((run.params, velocity))
    network.params, network.velocity = _widen(result.value)
    return run


@partial(jax.jit, static_argnums=0)
def _step(
    loss_fn: Any, params: Params, velocity: Params, batch: Any, learning_rate: Any, momentum: Any
) -> tuple[jax.Array, Params, Params]:
    loss, grads = jax.value_and_grad(loss_fn)(params, batch, None)
    velocity = jax.tree.map(lambda v, grad: momentum * v + grad, velocity, grads)
    return loss, jax.tree.map(lambda p, v: p - learning_rate * v, params, velocity), velocity


def _loss_fn(network: Network) -> Callable[..., jax.Array]:
    return _cached_loss_fn(MLP(network.sizes, network.activations), network.loss)


@lru_cache
def _cached_loss_fn(model: MLP, loss: str) -> Callable[..., jax.Array]:
    """One function for each kind of network, since jit knows a function by its identity."""
    measure = getattr(losses, loss)
    return lambda params, batch, key: measure(model.apply(params, batch[0]), batch[1])


def _batches(
    network: Network, x: ArrayLike, y: ArrayLike, size: int | None, seed: int
) -> Callable[[int], Any]:
    # A wrong label can be named only while it is still on the host.
    labelled = network.loss == "cross_entropy"
    y = check_ids(y, network.sizes[-1], "Label") if labelled else np.asarray(y, np.float32)
    return batches(np.asarray(x, np.float32), y, size, seed)


def _widen(tree: Any) -> Any:
    return jax.tree.map(partial(np.array, dtype=np.float64), tree)
