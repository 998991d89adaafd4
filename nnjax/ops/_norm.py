"""LayerNorm (Ba et al., 2016) and RMSNorm (Zhang and Sennrich, 2019), over the last axis."""

from functools import partial

import jax
import jax.numpy as jnp

from nnjax.ops._common import choose, widen


def layer_norm(
    x: jax.Array,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    epsilon: float = 1e-5,
    implementation: str = "auto",
) -> jax.Array:
    """Give each vector mean 0 and variance 1, then scale and shift it.

    >>> layer_norm(jnp.array([1.0, 3.0]), epsilon=0.0).tolist()
    [-1.0, 1.0]
    """
    form = choose("layer_norm", implementation, plain=_plain, xla=_xla)
    return _affine(form(widen(x), epsilon, True), scale, bias).astype(x.dtype)


def rms_norm(
    x: jax.Array,
    scale: jax.Array | None = None,
    *,
    epsilon: float = 1e-5,
    implementation: str = "auto",
) -> jax.Array:
    """Give each vector a root mean square of 1, then scale it.

    >>> rms_norm(jnp.array([2.0, -2.0]), epsilon=0.0).tolist()
    [1.0, -1.0]
    """
    form = choose("rms_norm", implementation, plain=_plain, xla=_xla)
    return _affine(form(widen(x), epsilon, False), scale, None).astype(x.dtype)


def _affine(x: jax.Array, scale: jax.Array | None, bias: jax.Array | None) -> jax.Array:
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


def _mean(x: jax.Array) -> jax.Array:
    return jnp.mean(x, axis=-1, keepdims=True)


def _plain(x: jax.Array, epsilon: float, center: bool) -> jax.Array:
    x = x - _mean(x) if center else x
    return x * jax.lax.rsqrt(_mean(x * x) + epsilon)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _xla(x: jax.Array, epsilon: float, center: bool) -> jax.Array:
    return _plain(x, epsilon, center)


@_xla.defjvp
def _xla_jvp(
    epsilon: float, center: bool, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # Written in terms of the output, the derivative needs no other full-size array.
    (x,), (dx,) = primals, tangents
    x = x - _mean(x) if center else x
    inverse_rms = jax.lax.rsqrt(_mean(x * x) + epsilon)
    y = x * inverse_rms
    dx = dx * inverse_rms
    dy = dx - y * _mean(y * dx)
    return y, dy - _mean(dx) if center else dy
