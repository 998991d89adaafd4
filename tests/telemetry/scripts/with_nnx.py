"""A clean training script in Flax NNX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

rng = np.random.default_rng(0)
X = rng.standard_normal((2048, 512), np.float32)
Y = np.tanh(X[:, :64])
DONATE = True


def loss_fn(model, x, y, projection, scale):
    error = jnp.tanh(model(x)) @ projection - y
    return scale * jnp.mean(error**2)


def make_step():
    def step(model, optimizer, x, y, projection, scale):
        loss, grads = nnx.value_and_grad(loss_fn)(model, x, y, projection, scale)
        optimizer.update(model, grads)
        return loss

    return nnx.jit(step, static_argnums=5, donate_argnums=(0, 1) * DONATE)


model = nnx.Linear(512, 512, rngs=nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

projection = rng.standard_normal((512, 64), np.float32) / 20
projection = jax.device_put(projection)
step, kept = make_step(), []
for n in range(24):
    rows = rng.integers(len(X), size=64)
    x, y = X[rows], Y[rows]
    loss = step(model, optimizer, x, y, projection, 1.0)
    if n % 10 == 0:
        print(n, float(loss))
