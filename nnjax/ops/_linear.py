"""The affine map."""

import jax

from nnjax.ops._common import choose


def linear(
    x: jax.Array, kernel: jax.Array, bias: jax.Array | None = None, *, implementation: str = "auto"
) -> jax.Array:
    """`x @ kernel + bias`, for x [..., inputs] and kernel [inputs, outputs].

    >>> linear(jnp.ones((5, 2)), jnp.ones((2, 3))).shape
    (5, 3)
    """
    y = choose("linear", implementation, plain=_plain, xla=_xla)(x, kernel)
    return y if bias is None else y + bias


def _plain(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel


def _xla(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return _product(x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], kernel.shape[-1])


@jax.custom_vjp
def _product(rows: jax.Array, kernel: jax.Array) -> jax.Array:
    return rows @ kernel


def _forward(rows: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return rows @ kernel, (rows, kernel)


def _backward(saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    # XLA's fast CPU product cannot transpose its left operand, and a copy costs less than the
    # fallback does. The barrier keeps XLA from folding that copy back into the product.
    rows, kernel = saved
    return (dy @ kernel.T).astype(rows.dtype), (_cpu_barrier(rows.T) @ dy).astype(kernel.dtype)


_product.defvjp(_forward, _backward)


@jax.custom_jvp
def _cpu_barrier(x: jax.Array) -> jax.Array:
    return jax.lax.platform_dependent(x, cpu=jax.lax.optimization_barrier, default=lambda x: x)


_cpu_barrier.defjvps(lambda dx, _, x: dx)  # jax 0.5 has no derivative for the barrier
