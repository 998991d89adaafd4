"""The largest entries of each row."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from nnjax._checks import check_int
from nnjax.ops.choice import Candidate, Operation, Requested
from nnjax.ops.common import by_rows
from nnjax.ops.gpu_kernels import kernels
from pallas_kernels.launch import power_of_two

_KERNEL_MOST = 256  # it takes a turn for each, so past this a sort is the better way


def top_k(
    x: jax.Array, k: int, *, implementation: Requested = "auto"
) -> tuple[jax.Array, jax.Array]:
    """The `k` largest entries along the last axis, best first, and their indices.

    Among equals the lowest index comes first, and NaN comes before any number.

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
    return jax.lax.top_k(x, k)[1]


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
