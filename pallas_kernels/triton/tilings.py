"""For each kernel, the tile sizes that are worth timing on Triton.

The first is the default, and is small enough for every supported GPU.
"""

from typing import Any

import jax.numpy as jnp

from pallas_kernels.launch import Tiles, power_of_two


def attention(dim: int, dtype: Any) -> list[Tiles]:
    """For heads of `dim` features. Wider heads leave fewer registers for the scores."""
    match power_of_two(dim, 64), jnp.dtype(dtype).itemsize:
        case 64, 2:
            return [
                Tiles(64, 64, 4, 2, Tiles(64, 64, 4, 2)),
                Tiles(128, 64, 8, 3, Tiles(128, 64, 8, 3)),
                Tiles(128, 128, 8, 3, Tiles(128, 32, 4, 3)),
            ]
        case 128, 2:
            return [
                Tiles(64, 64, 4, 2, Tiles(64, 32, 4, 2)),
                Tiles(128, 64, 8, 3, Tiles(128, 32, 8, 3)),
                Tiles(128, 128, 8, 2, Tiles(128, 64, 8, 2)),
            ]
        case 256, 2:
            return [Tiles(64, 32, 4, 2, Tiles(32, 16, 8, 2))]
        case 64, _:
            return [Tiles(64, 32, 4, 2, Tiles(64, 32, 4, 2)), Tiles(128, 32, 8, 2, Tiles(32, 32))]
        case 128, _:
            return [Tiles(64, 32, 4, 2, Tiles(32, 16, 4, 2))]
        case _:
            return [Tiles(32, 16, 8, 1, Tiles(16, 16, 8, 1))]


def decode_attention(dim: int, dtype: Any) -> list[Tiles]:
    """For heads of `dim` features."""
    keys = 16384 // (power_of_two(dim, 64) * jnp.dtype(dtype).itemsize)
    return [Tiles(16, keys), Tiles(4, keys, stages=3), Tiles(64, keys)]


def linear(width: int, dtype: Any) -> list[Tiles]:
    """The same for any number of inputs."""
    return [Tiles(128, 128, 8, 2), Tiles(128, 128, 8, 4), Tiles(128, 256, 8, 3)]


def norm(width: int, dtype: Any) -> list[Tiles]:
    """Whole rows, with 16, 32 or 8 entries for each thread."""
    columns = power_of_two(width, 16)
    rows = max(2048 // columns, 1)
    warps = [min(rows * columns // (32 * entries), 16) for entries in (16, 32, 8)]
    return [Tiles(rows, columns, count, stages=1) for count in dict.fromkeys(warps)]


def cross_entropy(classes: int, dtype: Any) -> list[Tiles]:
    """For rows of `classes` logits."""
    return norm(min(classes, 4096), dtype)


def embed(width: int, dtype: Any) -> list[Tiles]:
    """The same for any width."""
    return [Tiles(16, 128), Tiles(32, 128), Tiles(16, 64, warps=2)]


def top_k(width: int, dtype: Any) -> list[Tiles]:
    """The same for any width. With one warp, a program's threads never wait at a barrier."""
    return [Tiles(1, 2048, 4, 1), Tiles(1, 1024, 1, 1), Tiles(1, 8192, 8, 1)]
