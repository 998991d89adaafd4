"""Dynamic loss scaling (Micikevicius et al., 2018), with the constants of PyTorch's GradScaler."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp

_FIRST = 2.0**16
_LEAST = 1.0
_MOST = 2.0**32
_GROWTH_STEPS = 2000


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LossScale:
    """A power of two, so that scaling and unscaling round nothing."""

    value: jax.Array
    steady_steps: jax.Array  # since it last changed

    @classmethod
    def start(cls) -> Self:
        return cls(jnp.full((), _FIRST, jnp.float32), jnp.zeros((), jnp.int32))

    @property
    def can_fall(self) -> jax.Array:
        """If not, an overflow is the model's and not the scale's."""
        return self.value > _LEAST

    def after(self, finite: jax.Array) -> Self:
        """Halved by an overflow, and doubled by a long run without one."""
        grows = self.steady_steps + 1 >= _GROWTH_STEPS
        value = self.value * jnp.where(finite, jnp.where(grows, 2.0, 1.0), 0.5)
        steady_steps = jnp.where(finite & ~grows, self.steady_steps + 1, 0)
        return type(self)(jnp.clip(value, _LEAST, _MOST), steady_steps)
