"""`ops.linear` as three products that need no transposed copy, the first with what follows."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from nnjax._cores import processor_features
from nnjax.native.loading import ACTIVATIONS
from nnjax.native.training import Shape, library
from nnjax.ops._gelu import gelu
from nnjax.ops.common import ELEMENTWISE
from nnjax.ops.cpu import fitness, portable
from nnjax.ops.products import dot, pinned

_FUNCTIONS: dict[str, Any] = ELEMENTWISE | {
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate=True),
}


def obstacle(
    x: Any, kernel: Any, bias: Any, gate: Any, *, precision: str, transposed: bool = False, **_: Any
) -> str | None:
    """Why XLA should take this call."""
    if jnp.ndim(kernel) != 2 or precision == "fp16":
        return "it takes one matrix, in f32 or bf16"
    if precision == "bf16" and "amx_bf16" in processor_features():
        return "it cannot use this processor's matrix unit"
    shape = (*jnp.shape(x)[:-1], kernel.shape[0 if transposed else 1])
    if bias is not None and jnp.shape(bias) not in (shape[-1:], shape):
        return "it takes a bias for all rows, or one for each"
    if gate is not None and jnp.shape(gate) != shape:
        return "it takes a gate in the shape of the result"
    return fitness.obstacle(math.prod(shape[:-1]) * math.prod(kernel.shape), x, kernel, bias, gate)


def linear(
    x: jax.Array,
    kernel: jax.Array,
    bias: Any,
    gate: Any,
    *,
    activation: str,
    precision: str,
    transposed: bool = False,
) -> jax.Array:
    """It also knows the activations `gelu` and `gelu_tanh`."""
    rows = x.reshape(-1, x.shape[-1])
    outputs = kernel.shape[0 if transposed else 1]
    bias = bias if bias is None or bias.ndim == 1 else bias.reshape(-1, outputs)
    gate = gate if gate is None else gate.reshape(-1, outputs)
    y = _linear(rows, kernel, bias, gate, activation, precision == "bf16", transposed)
    return y.reshape(*x.shape[:-1], -1)


@partial(jax.custom_vjp, nondiff_argnums=(4, 5, 6))
def _linear(x: jax.Array, kernel: jax.Array, bias: Any, gate: Any, *options: Any) -> jax.Array:
    return _forward(x, kernel, bias, gate, *options)[0]


def _forward(
    x: jax.Array,
    kernel: jax.Array,
    bias: Any,
    gate: Any,
    activation: str,
    narrow: bool,
    transposed: bool,
) -> Any:
    options = {"activation": activation, "narrow": narrow}
    y, slope, ungated = _product(x, kernel, bias, gate, transposes=(False, transposed), **options)
    return y, (x, kernel, bias, gate, slope, ungated)


def _backward(activation: str, narrow: bool, transposed: bool, saved: Any, dy: jax.Array) -> Any:
    x, kernel, bias, gate, slope, ungated = saved

    def product(a: jax.Array, b: jax.Array, *transposes: bool) -> jax.Array:
        return _product(
            a, b, None, None, transposes=transposes, activation="identity", narrow=narrow
        )[0]

    dz = dy if gate is None else dy * gate
    dz = dz if slope is None else dz * slope
    dx = product(dz, kernel, False, not transposed)
    dkernel = product(dz, x, True, False) if transposed else product(x, dz, True, False)
    dbias = None
    if bias is not None:
        dbias = dz.sum(axis=0) if bias.ndim == 1 else dz
    return dx, dkernel, dbias, None if gate is None else dy * ungated


_linear.defvjp(_forward, _backward)


def _shapes(
    a: Any, b: Any, bias: Any, gate: Any, *, transposes: Any, activation: str, narrow: bool
) -> list[Shape]:
    """Of the result, the activation's slope, and the result before its gate."""
    shape = a.shape[1 if transposes[0] else 0], b.shape[0 if transposes[1] else 1]
    return [shape, None if activation == "identity" else shape, None if gate is None else shape]


def _natively(*arrays: Any, transposes: Any, activation: str, narrow: bool) -> Any:
    shapes = _shapes(*arrays, transposes=transposes, activation=activation, narrow=narrow)
    settings = {"a_transposed": transposes[0], "b_transposed": transposes[1], "narrow": narrow}
    return library().run(
        "product", arrays, shapes, activation=ACTIVATIONS.index(activation), **settings
    )


def _in_xla(
    a: Any, b: Any, bias: Any, gate: Any, *, transposes: Any, activation: str, narrow: bool
) -> Any:
    a, b = (x.astype(jnp.bfloat16 if narrow else jnp.float32) for x in (a, b))
    spec = "ri,oi->ro" if transposes[1] else "ri,io->ro"
    y = dot(spec, pinned(a.T) if transposes[0] else a, b, jnp.float32)
    y = y if bias is None else y + bias
    slope = None
    if activation != "identity":
        y, slope = jax.jvp(_FUNCTIONS[activation], (y,), (jnp.ones_like(y),))
    return (y, slope, None) if gate is None else (y * gate, slope, y)


_product = portable.Portable(_shapes, _natively, _in_xla)
