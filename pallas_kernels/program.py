"""What a kernel asks of its backend. The algorithms are written once, against `Program`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.launch import Launch, Tiles
from pallas_kernels.spmd import Arrays
from pallas_kernels.visibility import Carry, Walk

Ref = Any
Factor = Any  # a matrix, wherever the backend keeps one for `multiply`
Named = dict[str, Any]
Fold = Callable[..., Any]  # (visit, carry) to the last carry
ROWS, COLUMNS = -2, -1


class View:
    """Part of an array in global memory: an integer or a `tile` for each axis."""

    def __init__(self, ref: Ref, *index: Any) -> None:
        self.ref, self.index = ref, index

    @property
    def shape(self) -> tuple[Any, ...]:
        """The sizes of its tiles."""
        return tuple(span.size for span in self.index if isinstance(span, pl.Slice))

    @property
    def is_table(self) -> bool:
        """Whether the array has further axes, which are left to `Program.look_up`."""
        return len(self.index) < len(self.ref.shape)

    @property
    def is_matrix(self) -> bool:
        """Whether it has rows and columns."""
        return len(self.shape) == 2


@dataclass(frozen=True)
class Program(ABC):
    """One instance of a kernel, at `index` in its grid."""

    launch: Launch
    index: Arrays
    SIMULATED_ON_THE_HOST: ClassVar[bool] = False

    @property
    def tiles(self) -> Tiles:
        """The sizes that it was launched with."""
        return self.launch.tiles

    @classmethod
    @abstractmethod
    def call(
        cls,
        kernel: Callable[..., None],
        launch: Launch,
        grid: tuple[int, ...],
        *outputs: Any,
        **static: Any,
    ) -> Callable[..., Arrays]:
        """`kernel(program, *input_refs, *output_refs, **static)` over a grid.

        Programs that differ only in the grid's first axis start together.
        """

    @staticmethod
    @abstractmethod
    def fit(x: jax.Array, *sizes: int) -> jax.Array:
        """`x`, padded with zeros to whole tiles if the backend cannot mask what overhangs."""

    @staticmethod
    @abstractmethod
    def whole(extent: int) -> pl.Slice:
        """One tile that covers an axis."""

    @staticmethod
    def by_heads(x: jax.Array) -> jax.Array:
        """An array [..., heads, dim], in the shape that `head` indexes."""
        return x

    def head(self, number: jax.Array, dim: int) -> tuple[Any, ...]:
        """The end of a view's index, for all the features of one head."""
        return number, self.whole(dim)

    def own_rows(self, index: jax.Array) -> pl.Slice:
        """Its share of one of the consecutive tiles of `rows`."""
        return tile(index, self.tiles.rows)

    def ragged(self, index: Any, size: int, extent: int) -> pl.Slice:
        """A tile of an axis that was not fitted. The last one overhangs, or overlaps another."""
        return tile(index, size)

    @abstractmethod
    def load(self, view: View) -> jax.Array:
        """A matrix, with zeros past the array's edges."""

    @abstractmethod
    def vector(self, view: Any, along: int) -> jax.Array:
        """An entry for each of a tile's `ROWS` or `COLUMNS`."""

    @abstractmethod
    def store(self, view: View, value: jax.Array) -> None:
        """In the array's dtype, dropping what lies past its edges or below the view's rows."""

    @abstractmethod
    def full(self, shape: tuple[Any, ...], value: float) -> jax.Array:
        """A float32 tile, or a vector along its rows."""

    @abstractmethod
    def iota(self, shape: tuple[int, ...], along: int) -> jax.Array:
        """A tile that counts its `ROWS` or its `COLUMNS`."""

    def look_up(self, view: View, along: int, *indices: jax.Array) -> jax.Array:
        """A table's entries, for a tile of indices along each of its further axes."""
        raise NotImplementedError("Only a backend whose PRIMITIVES have the lookups is asked.")

    @abstractmethod
    def first_rows(self, matrix: Factor, count: jax.Array) -> Factor:
        """A right factor, with zeros in its other rows."""

    @abstractmethod
    def multiply(self, *terms: tuple[jax.Array, Factor, Factor]) -> Arrays:
        """`total + a @ b` for each `(total, a, b)`, in float32, with `a` rounded to `b`'s dtype."""

    @abstractmethod
    def pipeline(
        self,
        compute: Callable[[Named, Fold], Sequence[jax.Array]],
        walk: Walk,
        held: dict[str, View],
        walked: Callable[[jax.Array], dict[str, View]],
        outputs: Sequence[View],
    ) -> None:
        """Store `compute(held, fold)`, while the views `walked(step)` are fetched ahead of it.

        `fold(visit, carry)` is called once, and applies `visit(walked, step, carry, masked)` at
        each step of the walk. Matrices arrive as factors, and vectors as what `vector` takes.
        """


def tile(index: jax.Array | int, size: int) -> pl.Slice:
    """One of an axis's consecutive tiles. It must start inside the axis."""
    return pl.Slice(jnp.int32(index) * size, size)  # Pallas lets only a traced slice overhang


def loop(count: Any, body: Callable[[Any, Any], Carry], carry: Any) -> Carry:
    """`carry = body(step, carry)` for `count` steps. A single step needs no loop."""
    if isinstance(count, int) and count == 1:
        return body(0, carry)
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(count), body, carry)
