"""`activation(x @ kernel + bias) * gate`, finished before a tile of the product leaves registers.

A program computes `rows` by `columns` outputs. The backward pass is XLA's: two plain products, and
one fusion for the rest.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.launch import Launch
from pallas_kernels.program import COLUMNS, Fold, Named, Program, Ref, View, tile
from pallas_kernels.spmd import BATCH, SHARED, Arrays
from pallas_kernels.target import current_target
from pallas_kernels.visibility import Walk, across

_STEP_BYTES = 128  # of each row of `x`, at each step of the sum
# Abramowitz and Stegun's formula 7.1.26, within 1.5e-7 of erf, which Triton cannot lower.
_ERF_P = 0.3275911
_ERF_A = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


@partial(jax.custom_vjp, nondiff_argnums=(4, 5, 6))
def linear(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    gate: jax.Array | None,
    activation: str,
    factors: Any,
    launch: Launch,
) -> jax.Array:
    """For x [rows, inputs] and kernel [inputs, outputs], both rounded to the dtype `factors`."""
    return _forward(x, kernel, bias, gate, activation, factors, launch, results=1)[0]


def _forward(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    gate: jax.Array | None,
    activation: str,
    factors: Any,
    launch: Launch,
    results: int = 2,  # the second is the activation's input, which only the backward pass needs
) -> tuple[jax.Array, Any]:
    fit = launch.program.fit
    tiles = launch.tiles
    step = _step(factors)

    def forward(by_row: Any, weights: Arrays) -> Arrays:
        rows, gate = by_row
        matrix, shift = weights
        inputs = (
            fit(rows, tiles.rows, step),
            fit(matrix, step, tiles.columns),
            fit(shift, tiles.columns),
            None if gate is None else fit(gate, tiles.rows, tiles.columns),
        )
        y = jax.ShapeDtypeStruct((len(inputs[0]), len(inputs[2])), x.dtype)
        # Neighbouring programs share their rows of `x`, and find them in the cache.
        grid = pl.cdiv(y.shape[1], tiles.columns), pl.cdiv(y.shape[0], tiles.rows)
        outs = launch.call(_linear, grid, *[y] * results, activation=activation)(*inputs)
        return tuple(out[: len(rows), : len(shift)] for out in outs)

    rows, weights = x.astype(factors), (kernel.astype(factors), bias)
    operands = ((rows, gate), BATCH), (weights, SHARED)
    y, *z = launch.batchwise(forward, *operands, out=[BATCH] * results)
    return y, (rows, *weights, gate, *z)


def _backward(activation: str, factors: Any, launch: Launch, saved: Any, dy: jax.Array) -> Any:
    x, kernel, bias, gate, z = saved
    finish = partial(_finish, activation, jax.lax.erf)
    dz, dgate = jax.vjp(finish, z.astype(jnp.float32), gate)[1](dy.astype(jnp.float32))
    dx, dkernel = _product("ro,io->ri", dz, kernel), _product("ro,ri->io", dz, x)
    return dx.astype(dy.dtype), dkernel.astype(dy.dtype), dz.sum(0).astype(bias.dtype), dgate


linear.defvjp(_forward, _backward)


def _linear(program: Program, *refs: Ref, activation: str) -> None:
    x, kernel, bias, gate, *outputs = refs
    columns = tile(program.index[0], program.tiles.columns)
    rows = program.own_rows(program.index[1])
    size = _step(x.dtype)

    def walked(step: jax.Array) -> dict[str, View]:
        inputs = tile(step, size)
        return {"x": View(x, rows, inputs), "kernel": View(kernel, inputs, columns)}

    def add(tiles: Named, step: jax.Array, total: jax.Array, masked: bool) -> jax.Array:
        return program.multiply((total, tiles["x"], tiles["kernel"]))[0]

    def compute(held: Named, fold: Fold) -> Arrays:
        z = fold(add, program.full((rows.size, columns.size), 0))
        z += across(program.vector(View(bias, columns), COLUMNS).astype(jnp.float32), z, COLUMNS)
        gate_tile = None if gate is None else program.load(View(gate, rows, columns))
        return (_finish(activation, _erf, z, gate_tile), z)[: len(outputs)]

    walk = Walk.straight(pl.cdiv(x.shape[1], size))
    program.pipeline(compute, walk, {}, walked, [View(ref, rows, columns) for ref in outputs])


def _step(dtype: Any) -> int:
    return _STEP_BYTES // jnp.dtype(dtype).itemsize


def _finish(activation: str, erf: Callable[..., jax.Array], z: jax.Array, gate: Any) -> jax.Array:
    """From primitives alone, since Mosaic lowers no function with a derivative of its own."""
    logistic = jax.lax.logistic

    def positive() -> jax.Array:
        return jnp.where(z <= 0, 0, z)

    y = {
        "identity": lambda: z,
        "relu": positive,
        "relu_squared": lambda: jnp.square(positive()),
        "silu": lambda: z * logistic(z),
        "sigmoid": lambda: logistic(z),
        "tanh": lambda: jnp.tanh(z),
        "gelu": lambda: 0.5 * z * (1 + erf(z * math.sqrt(0.5))),
        # (1 + tanh(u)) / 2 is the logistic function of 2u.
        "gelu_tanh": lambda: z * logistic(math.sqrt(8 / math.pi) * z * (1 + 0.044715 * z * z)),
    }[activation]()
    return y if gate is None else y * gate.astype(jnp.float32)


def _erf(x: jax.Array) -> jax.Array:
    t = 1 / (1 + _ERF_P * jnp.abs(x))
    series = _ERF_A[-1] * t
    for coefficient in reversed(_ERF_A[:-1]):
        series = (series + coefficient) * t
    size = 1 - series * jnp.exp(-x * x)
    return jnp.where(x < 0, -size, size)


def _product(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    a = a.astype(b.dtype)
    if not current_target().is_gpu:  # XLA's CPU backend lacks some products of 16-bit factors
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    return jnp.einsum(spec, a, b, preferred_element_type=jnp.float32)
