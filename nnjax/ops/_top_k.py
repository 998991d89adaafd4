"""The largest entries of each row."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from nnjax._checks import check_int
from nnjax.ops.choice import Candidate, Operation, Requested
from nnjax.ops.common import by_rows
from nnjax.ops.gpu_kernels import kernels
from pallas_kernels.launch import power_of_two
from pallas_kernels.target import current_target

_KERNEL_MOST = 256  # it takes a turn for each, so past this a sort is the better way
_BLOCKS_FROM = 64  # entries for each one that is wanted


def top_k(
    x: jax.Array, k: int, *, implementation: Requested = "auto"
) -> tuple[jax.Array, jax.Array]:
    """The largest entries along the last axis.

    Args:
        x: [..., n].
        k: how many, up to n.
        implementation: see `nnjax.ops`.

    Returns:
        Values and indices, each [..., k], best first. Among equals the lowest index comes first,
        and NaN comes before any number.

    >>> [part.tolist() for part in top_k(jnp.array([1.0, 5.0, 5.0, 3.0]), 3)]
    [[5.0, 5.0, 3.0], [1, 2, 3]]
    """
    check_int("k", k, high=x.shape[-1])
    work = by_rows("top_k", x, f"k up to {power_of_two(k)}")
    indices = TOP_K(work, implementation, jax.lax.stop_gradient(x), k=k)
    return jnp.take_along_axis(x, indices, axis=-1), indices


def _plain(x: jax.Array, k: int) -> jax.Array:
    return jnp.argsort(x, descending=True, stable=True)[..., :k].astype(jnp.int32)


def _xla(x: jax.Array, k: int) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.floating):  # XLA would tell the signs of 0 and NaN apart
        x = jnp.where((x == 0) | jnp.isnan(x), jnp.abs(x), x)
    # A CPU selects. An accelerator sorts the whole row for all but the smallest k.
    sorts = current_target().platform != "cpu"
    if sorts and x.shape[-1] >= _BLOCKS_FROM * k and x.dtype == "float32":
        return by_blocks(x, k)
    return jax.lax.top_k(x, k)[1]


def by_blocks(x: jax.Array, k: int) -> jax.Array:
    """The k best entries lie in the k blocks with the best maxima, so only those are sorted."""
    *rows, width = x.shape
    size = power_of_two(math.isqrt(width // k))  # which makes the two sorts about equally long
    bits = x.view(jnp.int32)
    ranks = jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)  # in the order of the numbers, then NaN
    padding = [*[(0, 0)] * len(rows), (0, -width % size)]
    blocks = jnp.pad(ranks, padding, constant_values=-(2**31)).reshape(*rows, -1, size)
    chosen = jnp.sort(jax.lax.top_k(blocks.max(axis=-1), k)[1])  # in order, for the sake of ties
    candidates = jnp.take_along_axis(blocks, chosen[..., None], axis=-2)
    block, within = jnp.divmod(jax.lax.top_k(candidates.reshape(*rows, k * size), k)[1], size)
    return jnp.take_along_axis(chosen, block, axis=-1) * size + within


def _kernel(run: Callable[..., jax.Array], x: jax.Array, k: int) -> jax.Array:
    return run(x.reshape(-1, x.shape[-1]), k).reshape(*x.shape[:-1], k)


def _too_many(x: jax.Array, k: int) -> str | None:
    return f"it takes k up to {_KERNEL_MOST}, not {k}" if k > _KERNEL_MOST else None


TOP_K = Operation(
    {
        "plain": Candidate(_plain),
        "xla": Candidate(_xla),
        **kernels("triton.top_k", _kernel, obstacle=_too_many),
    }
)
