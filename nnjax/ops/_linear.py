"""The affine map."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeGuard

import jax
import jax.export
import jax.numpy as jnp

from nnjax._checks import check_choice
from nnjax.errors import InputError
from nnjax.native.inference import library
from nnjax.ops import _fused_linear, int4
from nnjax.ops._forward_mode import with_forward_mode
from nnjax.ops.choice import Candidate, ForGradients, Operation, Requested, inherit, parse
from nnjax.ops.common import ELEMENTWISE, is_float32
from nnjax.ops.cpu import linear as cpu_linear
from nnjax.ops.gpu_kernels import kernels
from nnjax.ops.kernel_timings import Work
from nnjax.ops.narrow import Narrow, Narrow4
from nnjax.ops.packed import Packed
from nnjax.ops.precision import PRECISIONS, factor_dtype, result_dtype
from nnjax.ops.products import dot, kept_apart, pinned
from nnjax.ops.weights import Adapted, Weight, as_array
from pallas_kernels.target import current_target

_FEW_ROWS = 4
_Operands = tuple[jax.Array, jax.Array]


def linear(
    x: jax.Array,
    kernel: Weight,
    bias: jax.Array | None = None,
    *,
    activation: str = "identity",
    gate: jax.Array | None = None,
    transposed: bool = False,
    precision: str = "f32",
    implementation: Requested = "auto",
) -> jax.Array:
    """`activation(x @ kernel + bias) * gate`.

    A weight that a model reads only through this function can be adapted by LoRA, and quantized by
    a session.

    Args:
        x: [..., inputs].
        kernel: [inputs, outputs].
        bias: [outputs].
        activation: `identity`, `relu`, `relu_squared`, `silu`, `sigmoid` or `tanh`.
        gate: [..., outputs].
        transposed: the kernel is [outputs, inputs], as a tied head's table is. Unlike `kernel.T`,
            it is never copied for a CPU's kernels.
        precision: with `bf16` or `fp16`, the factors of each product, forward and backward, are
            rounded to it.
        implementation: see `nnjax.ops`. A model that asks for GPU kernels gets one here only where
            there is an activation or a gate to fuse.

    Returns:
        [..., outputs], in the dtype of an `x` that is already in `precision`, and else the inputs'.

    >>> linear(jnp.ones((5, 2)), jnp.ones((2, 3))).shape
    (5, 3)
    """
    check_choice("activation", activation, tuple(ELEMENTWISE))
    check_choice("precision", precision, PRECISIONS)
    if transposed and not isinstance(kernel, jax.Array):
        kernel, transposed = kernel.T, False
    shape = kernel.shape[::-1] if transposed else kernel.shape
    if len(shape) == 2 and jnp.shape(x)[-1:] != shape[:1]:
        raise InputError(
            f"A linear map from {shape[0]} features to {shape[1]} needs x "
            f"[..., {shape[0]}]; got {list(jnp.shape(x))}. Check the layer's inputs."
        )
    request = parse(implementation)
    if request.inherited and request.name not in ("plain", "xla"):
        has_epilogue = activation != "identity" or gate is not None
        can_fuse = has_epilogue and not isinstance(kernel, Adapted)
        if not can_fuse or _fused_linear.obstacle(x, kernel, bias, gate, transposed):
            implementation = "auto"
    if isinstance(kernel, Adapted):
        factor = partial(linear, precision=precision, implementation=implementation)
        bias = factor(factor(x, kernel.a), kernel.b, bias)
        kernel = kernel.weight
    if is_native(kernel):
        return native_linear(x, kernel, bias, activation, gate)
    if isinstance(kernel, Narrow) and _is_worth_widening(x, kernel):
        rounding = precision if kernel.precision == "f32" else kernel.precision
        wide = partial(linear, precision=rounding, implementation=inherit(implementation))
        # The backward pass widens it again, or every layer's wide copy would be kept until then.
        product = jax.checkpoint(lambda x, kernel: wide(x, kernel.widened()))
        y = product(x, kernel).astype(result_dtype(x, precision, kernel.dtype))
        return _epilogue(y, bias, gate, activation, precision)
    if isinstance(kernel, Narrow):
        y = _narrow_product(x, kernel).astype(result_dtype(x, precision, kernel.dtype))
        return _epilogue(y, bias, gate, activation, precision)

    matrix = as_array(kernel)
    factors = factor_dtype(precision, result_dtype(x, precision, matrix))
    variant = activation if gate is None else f"{activation}, gated"
    work = Work("linear", factors.name, jnp.shape(x)[-1], math.prod(jnp.shape(x)[:-1]), variant)
    options = {"activation": activation, "precision": precision, "transposed": transposed}
    return LINEAR(work, implementation, x, matrix, bias, gate, **options)


def is_native(kernel: Weight) -> TypeGuard[Packed]:
    """Whether a session packed this weight for the CPU kernel."""
    return isinstance(kernel, Packed) and kernel.threads > 0 and not kernel.transposed


def native_linear(x: jax.Array, kernel: Packed, bias: Any, activation: str, gate: Any) -> jax.Array:
    """All of `linear` in one CPU kernel, which also knows `gelu` and `gelu_tanh`."""
    shape = (*x.shape[:-1], kernel.outputs)
    if bias is not None and not is_float32(bias, shape[-1:]):
        y = ELEMENTWISE[activation](native_linear(x, kernel, None, "identity", None) + bias)
        return y if gate is None else y * gate
    if gate is not None and not is_float32(gate, shape):
        return native_linear(x, kernel, bias, activation, None) * gate
    arrays = kernel.spread(jnp.asarray(x, jnp.float32)), kernel.values, kernel.scales, bias, gate
    return library().linear(
        *arrays,
        outputs=kernel.outputs,
        activation=activation,
        tiles=kernel.threads,
        layer=kernel.layer,
    )


def _unfused(
    product: Callable[..., jax.Array],
    x: jax.Array,
    kernel: jax.Array,
    bias: Any,
    gate: Any,
    activation: str,
    precision: str,
    transposed: bool,
) -> jax.Array:
    kernel = kernel.T if transposed else kernel
    dtype = result_dtype(x, precision, kernel)
    y = product(jnp.asarray(x, dtype), jnp.asarray(kernel, dtype), factor_dtype(precision, dtype))
    return _epilogue(y, bias, gate, activation, precision)


def _is_worth_widening(x: jax.Array, kernel: Narrow) -> bool:
    """Whether one matrix is widened for its product, which then runs as any other."""
    rows = math.prod(x.shape[:-1])
    if jax.export.is_symbolic_dim(rows):
        return True
    return rows > _FEW_ROWS and (isinstance(kernel, Narrow4) or kernel.precision == "f32")


def _narrow_product(x: jax.Array, kernel: Narrow) -> jax.Array:
    """XLA converts each tile of the matrix inside the product's own kernel."""
    factors = factor_dtype(kernel.precision, jnp.float32)
    rows = x.reshape(-1, x.shape[-1])
    if isinstance(kernel, Narrow4):
        padded = jnp.pad(rows.astype(jnp.float32), ((0, 0), (0, -kernel.inputs % int4.GROUP)))
        first, second = jnp.split(padded.reshape(len(rows), -1, int4.GROUP, 1), 2, axis=2)
        low, high = kernel.halves()
        # Over the groups first. In one sum, XLA on a GPU would write every product to memory.
        y = kept_apart(jnp.sum((first * low + second * high) * kernel.scales, axis=1)).sum(axis=1)
        return y.reshape(*x.shape[:-1], y.shape[-1])
    rows, matrix = rows.astype(factors), kernel.values.astype(factors)
    if current_target().is_before_ampere and len(rows) <= _FEW_ROWS:  # there, only inside a sum's
        y = jnp.sum(rows[:, :, None] * matrix, axis=1, dtype=jnp.float32)
    else:
        y = dot("ri,io->ro", rows, matrix, jnp.float32)
    y = y if kernel.scales is None else y * kernel.scales
    return y.reshape(*x.shape[:-1], y.shape[-1])


def _epilogue(y: jax.Array, bias: Any, gate: Any, activation: str, precision: str) -> jax.Array:
    if bias is not None:  # broadcast before it is rounded, so that its gradient is summed wide
        y += jnp.broadcast_to(bias, y.shape).astype(result_dtype(y, precision, bias))
    y = ELEMENTWISE[activation](y)
    return y if gate is None else y * gate


def _plain(x: jax.Array, kernel: jax.Array, factors: Any) -> jax.Array:
    if factors != x.dtype:
        bits = jnp.finfo(factors)
        x, kernel = (jax.lax.reduce_precision(a, bits.nexp, bits.nmant) for a in (x, kernel))
    return x @ kernel


def _xla(x: jax.Array, kernel: jax.Array, factors: Any) -> jax.Array:
    rows = x.reshape(-1, x.shape[-1])
    product = with_forward_mode(
        lambda rows, kernel: _product(rows, kernel, factors), partial(_plain, factors=factors)
    )
    return product(rows, kernel).reshape(*x.shape[:-1], kernel.shape[-1])


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _product(rows: jax.Array, kernel: jax.Array, factors: Any) -> jax.Array:
    return _forward(rows, kernel, factors)[0]


def _forward(rows: jax.Array, kernel: jax.Array, factors: Any) -> tuple[jax.Array, _Operands]:
    saved = rows.astype(factors), kernel.astype(factors)
    return dot("ri,io->ro", *saved, rows.dtype), saved


def _backward(factors: Any, saved: _Operands, dy: jax.Array) -> _Operands:
    rows, kernel = saved
    dtype = dy.dtype
    dy = dy.astype(factors)
    # XLA's fast CPU product cannot transpose its left operand; a copy beats the fallback.
    dkernel = dot("ir,ro->io", pinned(rows.T), dy, dtype, like=kernel)
    return dot("ro,io->ri", dy, kernel, dtype, like=rows), dkernel


_product.defvjp(_forward, _backward)


LINEAR = Operation(
    {
        "plain": Candidate(partial(_unfused, _plain)),
        "xla": Candidate(partial(_unfused, _xla)),
        "native_training": ForGradients(cpu_linear.linear, cpu_linear.obstacle),
        **kernels("linear", _fused_linear.fused, obstacle=_fused_linear.obstacle),
    }
)
