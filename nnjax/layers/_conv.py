"""The convolutional layer."""

from dataclasses import KW_ONLY, dataclass

import jax
import jax.numpy as jnp

from nnjax import ops
from nnjax._tree import Params


@dataclass(frozen=True)
class Conv2d:
    """`ops.conv2d` with a learned `size` x `size` kernel, which starts as `Linear`'s does.

    >>> layer = Conv2d(1, 4, padding=1)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((5, 8, 8, 1))).shape
    (5, 8, 8, 4)
    """

    inputs: int
    outputs: int
    size: int = 3
    _: KW_ONLY
    stride: int = 1
    padding: int = 0
    bias: bool = True

    def init(self, key: jax.Array) -> Params:
        shape = (self.size, self.size, self.inputs, self.outputs)
        kernel = jax.random.normal(key, shape) / (self.size * self.inputs**0.5)
        return {"kernel": kernel} | ({"bias": jnp.zeros(self.outputs)} if self.bias else {})

    def apply(self, params: Params, x: jax.Array, *, key: jax.Array | None = None) -> jax.Array:
        return ops.conv2d(
            x, params["kernel"], params.get("bias"), stride=self.stride, padding=self.padding
        )
