"""A kernel's operations on Triton, which lays out tiles and pipelines loads by itself."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.launch import Launch, Tiles, power_of_two
from pallas_kernels.program import ROWS, Fold, Named, Program, Ref, View, tile
from pallas_kernels.scores import ELEMENTWISE, LOOKUPS
from pallas_kernels.spmd import Arrays
from pallas_kernels.triton import _backend
from pallas_kernels.visibility import Walk, across

PRIMITIVES = ELEMENTWISE | LOOKUPS  # that a mask or score function may apply
_SMALLEST_FACTOR = 16  # each side of a matrix product


def program_for(tiles: Tiles) -> type[Program]:
    """The same for all."""
    return TritonProgram


class TritonProgram(Program):
    """Every load and store is masked, so no array is padded."""

    @classmethod
    def call(
        cls,
        kernel: Callable[..., None],
        launch: Launch,
        grid: tuple[int, ...],
        *outputs: Any,
        **static: Any,
    ) -> Callable[..., Arrays]:
        @wraps(kernel, assigned=["__name__"])
        def body(_: Tiles, *refs: Ref) -> None:
            kernel(cls(launch, tuple(map(pl.program_id, range(len(grid))))), *refs, **static)

        return _backend.call(body, launch, grid, *outputs)

    @staticmethod
    def fit(x: jax.Array, *sizes: int) -> jax.Array:
        return x

    @staticmethod
    def whole(extent: int) -> pl.Slice:
        return tile(0, power_of_two(extent, _SMALLEST_FACTOR))

    def load(self, view: View) -> jax.Array:
        return _backend.load(view.ref, *view.index)

    def vector(self, view: View, along: int) -> jax.Array:
        return self.load(view)

    def store(self, view: View, value: jax.Array) -> None:
        _backend.store(view.ref, *view.index, value=value)

    def full(self, shape: tuple[int, ...], value: float) -> jax.Array:
        return jnp.full(shape, value, jnp.float32)

    def iota(self, shape: tuple[int, ...], along: int) -> jax.Array:
        return jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) + along)

    def look_up(self, view: View, along: int, *indices: jax.Array) -> jax.Array:
        def inside(index: Any, extent: int) -> Any:
            if not isinstance(index, pl.Slice):
                return index
            return across(jnp.minimum(_backend.positions(index), extent - 1), indices[0], along)

        return _backend.look_up(view.ref, list(map(inside, view.index, view.ref.shape)), *indices)

    def first_rows(self, matrix: jax.Array, count: jax.Array) -> jax.Array:
        return jnp.where(self.iota(matrix.shape, ROWS) < count, matrix, 0)

    def multiply(self, *terms: tuple[jax.Array, jax.Array, jax.Array]) -> Arrays:
        return tuple(total + _backend.dot(a, b) for total, a, b in terms)

    def pipeline(
        self,
        compute: Callable[[Named, Fold], Sequence[jax.Array]],
        walk: Walk,
        held: dict[str, View],
        walked: Callable[[jax.Array], dict[str, View]],
        outputs: Sequence[View],
    ) -> None:
        def fetch(views: dict[str, View]) -> Named:
            return {name: self.load(x) if x.is_matrix else x for name, x in views.items()}

        def take(visit: Callable[..., Any], step: jax.Array, carry: Any, masked: bool) -> Any:
            return visit(fetch(walked(step)), step, carry, masked)

        results = compute(fetch(held), lambda visit, carry: walk.fold(partial(take, visit), carry))
        for view, result in zip(outputs, results, strict=True):
            self.store(view, result)
