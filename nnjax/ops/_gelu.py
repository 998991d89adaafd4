"""The Gaussian error linear unit (Hendrycks and Gimpel, 2016)."""

import math
from functools import partial

import jax
import jax.numpy as jnp

from nnjax.ops.choice import Candidate, Operation, Requested
from nnjax.ops.common import widen
from nnjax.ops.kernel_timings import Work


def gelu(
    x: jax.Array, *, approximate: bool = False, implementation: Requested = "auto"
) -> jax.Array:
    """`x` times the normal distribution function at `x`.

    Args:
        x: any shape.
        approximate: use GPT-2's tanh form.
        implementation: see `nnjax.ops`.

    Returns:
        An array in the shape of `x`.

    >>> round(float(gelu(jnp.array(1.0))), 4)
    0.8413
    """
    return GELU(Work("gelu"), implementation, x, approximate=approximate)


def _plain(x: jax.Array, approximate: bool) -> jax.Array:
    return _formula(widen(x), approximate).astype(x.dtype)


def _formula(x: jax.Array, approximate: bool) -> jax.Array:
    if approximate:
        return 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _xla(x: jax.Array, approximate: bool) -> jax.Array:
    return _plain(x, approximate)


@_xla.defjvp
def _xla_jvp(
    approximate: bool, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # The backward pass keeps one array, the slope, instead of each factor of the chain rule.
    (x,) = primals
    (dx,) = tangents
    y, slope = jax.jvp(lambda x: _plain(x, approximate), (x,), (jnp.ones_like(x),))
    return y, slope * dx


GELU = Operation({"plain": Candidate(_plain), "xla": Candidate(_xla)})
