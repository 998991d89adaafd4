"""LayerNorm (Ba et al., 2016) and RMSNorm (Zhang and Sennrich, 2019), over the last axis."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from nnjax.errors import InputError
from nnjax.native.inference import library
from nnjax.ops.choice import Candidate, ForGradients, Native, Operation, Requested
from nnjax.ops.common import by_rows, is_float32, normalize, widen
from nnjax.ops.cpu import norm as cpu_norm
from nnjax.ops.gpu_kernels import kernels
from nnjax.ops.kernel_timings import Work


def layer_norm(
    x: jax.Array,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    epsilon: float = 1e-5,
    residual: jax.Array | None = None,
    implementation: Requested = "auto",
) -> Any:
    """Give each vector mean 0 and variance 1, then scale and shift it.

    Args:
        x: [..., width].
        scale, bias: [width].
        epsilon: added to the variance.
        residual: [..., width], added to `x` first, in the same kernel.
        implementation: see `nnjax.ops`.

    Returns:
        [..., width]; with a `residual`, the pair of that and `x + residual`.

    >>> layer_norm(jnp.array([1.0, 3.0]), epsilon=0.0).tolist()
    [-1.0, 1.0]
    """
    work = _work("layer_norm", x, residual)
    return NORM(work, implementation, x, residual, scale, bias, epsilon=epsilon, center=True)


def rms_norm(
    x: jax.Array,
    scale: jax.Array | None = None,
    *,
    epsilon: float = 1e-5,
    residual: jax.Array | None = None,
    implementation: Requested = "auto",
) -> Any:
    """Give each vector a root mean square of 1, then scale it.

    Args:
        x: [..., width].
        scale: [width].
        epsilon: added to the mean square.
        residual: [..., width], added to `x` first, in the same kernel.
        implementation: see `nnjax.ops`.

    Returns:
        [..., width]; with a `residual`, the pair of that and `x + residual`.

    >>> rms_norm(jnp.array([2.0, -2.0]), epsilon=0.0).tolist()
    [1.0, -1.0]
    """
    work = _work("rms_norm", x, residual)
    return NORM(work, implementation, x, residual, scale, None, epsilon=epsilon, center=False)


def _work(op: str, x: jax.Array, residual: jax.Array | None) -> Work:
    if residual is None:
        return by_rows(op, x)
    if jnp.shape(residual) != x.shape:
        raise InputError(
            f"{op} needs a residual in the shape of x, {list(x.shape)}; "
            f"got {list(jnp.shape(residual))}."
        )
    return by_rows(op, jax.ShapeDtypeStruct(x.shape, jnp.result_type(x, residual)), "residual")


def _after_adding(
    norm: Callable[..., jax.Array], x: jax.Array, residual: Any, *affine: Any, **options: Any
) -> Any:
    if residual is None:
        return norm(x, *affine, **options)
    total = x + residual
    return norm(total, *affine, **options), total


def _scaled(
    unscaled: Callable[..., jax.Array],
    x: jax.Array,
    scale: Any,
    bias: Any,
    epsilon: float,
    center: bool,
) -> jax.Array:
    y = unscaled(widen(x), epsilon, center)
    y = y if scale is None else y * scale
    return (y if bias is None else y + bias).astype(x.dtype)


def _kernel(run: Callable[..., Any], x: jax.Array, *rest: Any, epsilon: float, center: bool) -> Any:
    residual, scale, bias = rest
    width = x.shape[-1]
    terms = jax.tree.map(lambda term: term.reshape(-1, width), (x, residual))
    affine = 1.0 if scale is None else scale, bias
    vectors = (None if part is None else jnp.broadcast_to(part, (width,)) for part in affine)
    results = tuple(y.reshape(x.shape) for y in run(*terms, *vectors, epsilon, center))
    return results[0] if residual is None else results


def _kernel_obstacle(x: jax.Array, residual: Any, *affine: Any, **_: Any) -> str | None:
    shared = all(part is None or jnp.ndim(part) <= 1 for part in affine)
    return None if shared else "it takes one scale and one bias for all rows"


def _native(
    threads: int, x: jax.Array, scale: Any, bias: Any, epsilon: float, center: bool
) -> jax.Array:
    """XLA takes the calls that the kernel cannot."""
    vectors = [part for part in (scale, bias) if part is not None]
    if x.dtype != jnp.float32 or not all(is_float32(part, x.shape[-1:]) for part in vectors):
        return _scaled(_xla, x, scale, bias, epsilon, center)
    return library().norm(x, scale, bias, epsilon=epsilon, center=center, tiles=threads)


def _native_after_adding(threads: int, *arrays: Any, **options: Any) -> Any:
    return _after_adding(partial(_native, threads), *arrays, **options)


def _mean(x: jax.Array) -> jax.Array:
    return jnp.mean(x, axis=-1, keepdims=True)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _xla(x: jax.Array, epsilon: float, center: bool) -> jax.Array:
    return normalize(x, epsilon, center)


@_xla.defjvp
def _xla_jvp(
    epsilon: float, center: bool, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # Written in terms of the output, the derivative needs no other full-size array.
    (x,) = primals
    (dx,) = tangents
    x = x - _mean(x) if center else x
    inverse_rms = jax.lax.rsqrt(_mean(x * x) + epsilon)
    y = x * inverse_rms
    dx = dx * inverse_rms
    dy = dx - y * _mean(y * dx)
    return y, dy - _mean(dx) if center else dy


NORM = Operation(
    {
        "plain": Candidate(partial(_after_adding, partial(_scaled, normalize))),
        "xla": Candidate(partial(_after_adding, partial(_scaled, _xla))),
        "native": Native(_native_after_adding),
        "native_training": ForGradients(cpu_norm.norm, cpu_norm.obstacle),
        **kernels("norm", _kernel, widest=32_768, obstacle=_kernel_obstacle),
    }
)
