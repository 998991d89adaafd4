"""A clean training script in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(0)
X = rng.standard_normal((2048, 512), np.float32)
Y = np.tanh(X[:, :64])
DONATE = True


def loss_fn(params, x, y, projection, scale):
    error = jnp.tanh(x @ params["w"] + params["b"]) @ projection - y
    return scale * jnp.mean(error**2)


def make_step():
    def step(params, x, y, projection, scale):
        loss, grads = jax.value_and_grad(loss_fn)(params, x, y, projection, scale)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), loss

    return jax.jit(step, static_argnames="scale", donate_argnums=[0] * DONATE)


params = {"w": 0.02 * jax.random.normal(jax.random.key(0), (512, 512)), "b": jnp.zeros(512)}

projection = rng.standard_normal((512, 64), np.float32) / 20
projection = jax.device_put(projection)
step, kept = make_step(), []
for n in range(24):
    rows = rng.integers(len(X), size=64)
    x, y = X[rows], Y[rows]
    params, loss = step(params, x, y, projection, 1.0)
    if n % 10 == 0:
        print(n, float(loss))
