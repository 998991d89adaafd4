"""Both norms, with the sum that comes before them, in one pass each way."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from nnjax.native.training import NORM_BLOCK, Shape, library
from nnjax.ops.common import normalize
from nnjax.ops.cpu import fitness, portable


def obstacle(x: Any, residual: Any, scale: Any, bias: Any, epsilon: Any, **_: Any) -> str | None:
    """Why XLA should take this call."""
    if isinstance(epsilon, jax.Array):
        return "it takes a fixed epsilon"
    if any(each is not None and jnp.shape(each) != x.shape[-1:] for each in (scale, bias)):
        return "it takes one scale and one bias for all rows"
    return fitness.obstacle(fitness.PASS * x.size, x, residual, scale, bias)


def norm(
    x: jax.Array, residual: Any, scale: Any, bias: Any, *, epsilon: float, center: bool
) -> Any:
    """As `ops.layer_norm`, or without `center`, `ops.rms_norm`."""
    y, total = _norm(x, residual, scale, bias, float(epsilon), center)
    return y if residual is None else (y, total)


@partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _norm(x: jax.Array, residual: Any, scale: Any, bias: Any, epsilon: float, center: bool) -> Any:
    return _normalize(x, residual, scale, bias, epsilon=epsilon, center=center)


def _forward(
    x: jax.Array, residual: Any, scale: Any, bias: Any, epsilon: float, center: bool
) -> Any:
    y, total = _normalize(x, residual, scale, bias, epsilon=epsilon, center=center)
    return (y, total), (x if total is None else total, scale, bias)


def _backward(epsilon: float, center: bool, saved: Any, gradients: Any) -> Any:
    x, scale, bias = saved
    dy, dtotal = gradients
    dx, dscale, dbias = _pull_back(x, scale, dy, dtotal, epsilon=epsilon, center=center)
    return (
        dx,
        None if dtotal is None else dx,
        None if scale is None else dscale,
        None if bias is None else dbias,
    )


_norm.defvjp(_forward, _backward)


def _forward_shapes(x: Any, residual: Any, *_: Any, **options: Any) -> list[Shape]:
    return [x.shape, None if residual is None else x.shape]


def _backward_shapes(x: Any, *_: Any, **options: Any) -> list[Shape]:
    return [x.shape, x.shape[-1:], x.shape[-1:]]


def _forward_natively(*arrays: Any, **options: Any) -> Any:
    return library().run("norm_forward", arrays, _forward_shapes(*arrays), **options)


def _backward_natively(x: jax.Array, *others: Any, **options: Any) -> Any:
    shares = math.ceil(math.prod(x.shape[:-1]) / NORM_BLOCK), 2, x.shape[-1]
    shapes = [*_backward_shapes(x), shares]
    return library().run("norm_backward", (x, *others), shapes, **options)[:3]


def _forward_in_xla(
    x: Any, residual: Any, scale: Any, bias: Any, *, epsilon: float, center: bool
) -> Any:
    total = None if residual is None else x + residual
    y = normalize(x if total is None else total, epsilon, center)
    y = y if scale is None else y * scale
    return y if bias is None else y + bias, total


def _backward_in_xla(x: Any, scale: Any, dy: Any, dtotal: Any, **options: Any) -> Any:
    def forward(x: Any, scale: Any, bias: Any) -> Any:
        return _forward_in_xla(x, None, scale, bias, **options)[0]

    ones = jnp.ones(x.shape[-1], x.dtype)
    dx, *others = jax.vjp(forward, x, ones if scale is None else scale, ones)[1](dy)
    return dx if dtotal is None else dx + dtotal, *others


_normalize = portable.Portable(_forward_shapes, _forward_natively, _forward_in_xla)
_pull_back = portable.Portable(_backward_shapes, _backward_natively, _backward_in_xla)
