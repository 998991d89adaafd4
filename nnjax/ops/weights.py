"""What may stand for a weight matrix in `ops.linear`, besides an array, `Packed` and `Narrow`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from nnjax.ops.narrow import Narrow
from nnjax.ops.packed import Packed


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Adapted:
    """`weight + a @ b`, left as factors so that no gradient of a whole matrix is ever computed."""

    weight: jax.Array
    a: jax.Array
    b: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    @property
    def dtype(self) -> Any:
        return self.weight.dtype

    @property
    def T(self) -> "Adapted":
        return Adapted(self.weight.T, self.b.T, self.a.T)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StandIn:
    """A weight with no values, for finding out how a model reads it.

    The operations tell `report`, and any other use raises. `stack` has the weight's leading axes,
    so that it can be sliced and scanned over as a tree. It holds keys, which take no arithmetic.
    """

    stack: jax.Array
    matrix_shape: tuple[int, ...] = field(metadata={"static": True})
    report: Callable[[str], None] = field(metadata={"static": True})
    transposed: bool = field(default=False, metadata={"static": True})
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix_shape[::-1] if self.transposed else self.matrix_shape

    @property
    def T(self) -> Self:
        return replace(self, transposed=not self.transposed)

    def read(self, *, by_rows: bool = False) -> jax.Array:
        """Zeros. A `table` is read by rows, or transposed as a head; a `matrix` as it stands."""
        if self.stack.shape:
            raise TypeError("A stack of weights is not a matrix.")
        self.report("table" if by_rows != self.transposed else "matrix")

        @custom_vmap
        def zeros(_: jax.Array) -> jax.Array:
            return jnp.zeros(self.shape, self.dtype)

        @zeros.def_vmap
        def mapped(*_: Any) -> tuple[jax.Array, bool]:
            self.report("mapped")
            return jnp.zeros(self.shape, self.dtype), False

        return zeros(jax.random.key_data(self.stack))


Weight = jax.Array | Adapted | Narrow | Packed | StandIn


def as_array(weight: Any) -> jax.Array:
    """The matrix that a weight stands for."""
    if isinstance(weight, StandIn):
        return weight.read()
    return weight.unpack() if isinstance(weight, Packed) else weight
