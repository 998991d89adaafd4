"""How a kernel is cut into tiles and started."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pallas_kernels.spmd import Arrays, Axes, batchwise

if TYPE_CHECKING:
    from pallas_kernels.program import Program


@dataclass(frozen=True)
class Tiles:
    """One program's share of the work. Each kernel says what its rows and columns are.

    `stages` is the number of tiles on their way from memory at once. With `apart`, attention sums
    the gradients of k and of v in two kernels, which spares registers and repeats a product.

    >>> str(Tiles(128, 64, warps=8, stages=3, backward=Tiles(64, 32)))
    '128x64w8s3+64x32w4s2'
    """

    rows: int
    columns: int
    warps: int = 4
    stages: int = 2
    backward: "Tiles | None" = None
    apart: bool = False

    def __str__(self) -> str:
        label = f"{self.rows}x{self.columns}w{self.warps}s{self.stages}"
        if self.apart:
            label += "a"
        return f"{label}+{self.backward}" if self.backward else label

    @property
    def largest(self) -> int:
        """The longest side of a tile, in either pass."""
        return max(self.rows, self.columns, self.backward.largest if self.backward else 0)


@dataclass(frozen=True)
class Launch:
    """The static argument of every kernel. `interpret` simulates it, on any device."""

    tiles: Tiles
    program: "type[Program]"  # the backend
    interpret: bool = False

    @property
    def backward(self) -> "Launch":
        """The launch of the backward pass."""
        return replace(self, tiles=self.tiles.backward or self.tiles)

    def call(
        self, kernel: Callable[..., None], grid: tuple[int, ...], *outputs: Any, **static: Any
    ) -> Callable[..., Arrays]:
        """As `Program.call`."""
        return self.program.call(kernel, self, grid, *outputs, **static)

    def batchwise(
        self, function: Callable[..., Arrays], *operands: Any, out: Sequence[Axes]
    ) -> Arrays:
        """As `spmd.batchwise`, unless the kernel runs in host callbacks, which cannot be split."""
        if self.interpret and self.program.SIMULATED_ON_THE_HOST:
            return function(*(tree for tree, _ in operands))
        return batchwise(function, *operands, out=out)


def power_of_two(size: int, at_least: int = 1) -> int:
    """The least power of two that holds `size`."""
    return max(1 << (size - 1).bit_length(), at_least)
