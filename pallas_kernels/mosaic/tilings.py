"""For each kernel, the tile sizes that are worth timing on Mosaic GPU. The first is the default.

Those of four warps fit the 99 KB of shared memory that the smallest cards give a block.
"""

from typing import Any

from pallas_kernels.launch import Tiles
from pallas_kernels.target import current_target

HOPPER_WARPS = 12  # two warpgroups compute and one copies


def attention(dim: int, dtype: Any) -> list[Tiles]:
    """For heads of `dim` features. Registers limit the columns, and shared memory the stages."""
    if dim <= 64:
        anywhere = [
            Tiles(64, 64, 4, 2, Tiles(64, 32, 4, 3)),
            Tiles(128, 64, 4, 3, Tiles(64, 64, 4, 3)),
        ]
        options = [(128, 3, 64, 3), (128, 2, 64, 2), (64, 4, 64, 4)]
    elif dim <= 128:
        anywhere = [Tiles(64, 64, 4, 2, Tiles(64, 32, apart=apart)) for apart in (True, False)]
        options = [(128, 2, 64, 2), (64, 4, 64, 4)]
    else:
        anywhere = [Tiles(64, 16, 4, 2, Tiles(64, 16))]
        options = [(64, 2, 64, 2 if dim <= 192 else 1)]
    hopper = [
        Tiles(
            128, columns, HOPPER_WARPS, stages, Tiles(128, back_columns, HOPPER_WARPS, back_stages)
        )
        for columns, stages, back_columns, back_stages in options
    ]
    if (target := current_target()).is_hopper:
        return hopper + anywhere
    return anywhere if target.is_gpu else anywhere + hopper  # the interpreter runs both


def decode_attention(dim: int, dtype: Any) -> list[Tiles]:
    """For heads of `dim` features."""
    keys = 64 if dim <= 128 else 32
    return [Tiles(16, keys), Tiles(4, keys), Tiles(64, keys)]


def linear(width: int, dtype: Any) -> list[Tiles]:
    """The same for any number of inputs."""
    return [Tiles(128, 64, 4, 3), Tiles(128, 128, 4, 2), Tiles(128, 128, 4, 3)]


def norm(width: int, dtype: Any) -> list[Tiles]:
    """A row for each warp, if it is short, or else one for all four."""
    shared = Tiles(1, width + -width % 128, stages=1)
    return [Tiles(4, width + -width % 32, stages=1), shared] if width <= 1024 else [shared]


def cross_entropy(classes: int, dtype: Any) -> list[Tiles]:
    """For rows of `classes` logits. No tile is longer than a row that has 128 or more."""
    most = max(classes - classes % 128, 128)
    return [Tiles(1, size, stages=1) for size in dict.fromkeys((min(most, 4096), min(most, 2048)))]
