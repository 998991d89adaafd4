"""The gated recurrent unit (Cho et al., 2014), in the form that PyTorch and cuDNN use."""

from dataclasses import KW_ONLY, dataclass

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nnjax._tree import Params
from nnjax.errors import InputError
from nnjax.layers._linear import Linear


@dataclass(frozen=True)
class GRU:
    """Reads a sequence into a state of `hidden` numbers; with `reverse`, from its end.

    The columns of both kernels are the reset gate's, the update gate's and the candidate's.

    >>> layer = GRU(3, 8)
    >>> outputs, final = layer.apply(layer.init(jax.random.key(0)), jnp.ones((2, 5, 3)))
    >>> outputs.shape, final.shape
    ((2, 5, 8), (2, 8))
    """

    inputs: int
    hidden: int
    _: KW_ONLY
    reverse: bool = False

    def init(self, key: jax.Array) -> Params:
        first, second = jax.random.split(key)
        return {"input": self._input.init(first), "state": self._state.init(second)}

    def apply(
        self,
        params: Params,
        x: jax.Array,
        *,
        key: jax.Array | None = None,
        mask: ArrayLike | None = None,
        state: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """For x [batch, time, inputs], the state after each step, and after the last real one.

        Where `mask` [batch, time] is False, the state passes through and the output is zero.
        `state` [batch, hidden] is the first, by default zeros.
        """
        real = jnp.ones(x.shape[:-1], bool) if mask is None else jnp.asarray(mask, bool)
        if x.ndim != 3 or x.shape != (*real.shape, self.inputs):
            raise InputError(
                f"Expected x [batch, time, {self.inputs}] and mask [batch, time]; "
                f"got {list(x.shape)} and {list(real.shape)}."
            )
        real = real.T[..., None]
        # The inputs' share needs no state, so it is one product for all steps.
        shares = self._input.apply(params["input"], jnp.where(real, jnp.swapaxes(x, 0, 1), 0))

        def step(
            old: jax.Array, inputs: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            share, real = inputs
            x_reset, x_update, x_new = jnp.split(share, 3, axis=-1)
            reset, update, new = jnp.split(self._state.apply(params["state"], old), 3, axis=-1)
            candidate = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + reset) * new)
            new = candidate + jax.nn.sigmoid(x_update + update) * (old - candidate)
            return jnp.where(real, new, old), jnp.where(real, new, 0)

        first = jnp.zeros_like(shares, shape=(len(x), self.hidden)) if state is None else state
        final, outputs = jax.lax.scan(step, first, (shares, real), reverse=self.reverse)
        return jnp.swapaxes(outputs, 0, 1), final

    @property
    def _input(self) -> Linear:
        return Linear(self.inputs, 3 * self.hidden)

    @property
    def _state(self) -> Linear:
        return Linear(self.hidden, 3 * self.hidden)
