"""How a kernel is cut into tiles and started."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tiles:
    """One program's share of the work. Each kernel says what its rows and columns are.

    `stages` is the number of tiles on their way from memory at once.

    >>> str(Tiles(128, 64, warps=8, stages=3, backward=Tiles(64, 32)))
    '128x64w8s3+64x32w4s2'
    """

    rows: int
    columns: int
    warps: int = 4
    stages: int = 2
    backward: "Tiles | None" = None

    def __str__(self) -> str:
        label = f"{self.rows}x{self.columns}w{self.warps}s{self.stages}"
        return f"{label}+{self.backward}" if self.backward else label


@dataclass(frozen=True)
class Launch:
    """The static argument of every kernel. `interpret` simulates it, on any device."""

    tiles: Tiles
    interpret: bool = False

    @property
    def backward(self) -> "Launch":
        """The launch of the backward pass."""
        return Launch(self.tiles.backward or self.tiles, self.interpret)


def power_of_two(size: int, at_least: int = 1) -> int:
    """The least power of two that holds `size`."""
    return max(1 << (size - 1).bit_length(), at_least)


def whole_rows(width: int) -> list[Tiles]:
    """Tilings that hold whole rows, with 16, 32 or 8 entries for each thread."""
    columns = power_of_two(width, 16)
    rows = max(2048 // columns, 1)
    warps = [min(rows * columns // (32 * entries), 16) for entries in (16, 32, 8)]
    return [Tiles(rows, columns, count, stages=1) for count in dict.fromkeys(warps)]
