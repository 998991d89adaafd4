"""What a run carries from step to step, besides its parameters."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax

from nnjax._tree import Tree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainState:
    """A pytree that, with the parameters and the batches, determines the rest of a run."""

    optimizer: optax.OptState
    step: jax.Array  # the updates made so far
    key: jax.Array  # constant; each step folds its number into it
    # The first step whose loss or gradient was not finite, or 0. Kept on the device, it lets
    # the host check every step while reading only now and then.
    diverged_at: jax.Array
    model_state: Tree = None


def init_state(
    params: Tree, optimizer: optax.GradientTransformation, key: jax.Array, model_state: Tree = None
) -> TrainState:
    """The state before the first step."""
    step, diverged_at = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
    return TrainState(optimizer.init(params), step, key, diverged_at, model_state)
