"""A clean training script in Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(0)
X = rng.standard_normal((2048, 512), np.float32)
Y = np.tanh(X[:, :64])
DONATE = True


def loss_fn(model, x, y, projection, scale):
    error = jnp.tanh(jax.vmap(model)(x)) @ projection - y
    return scale * jnp.mean(error**2)


def make_step():
    def step(inputs, model, state):
        loss, grads = eqx.filter_value_and_grad(loss_fn)(model, *inputs)
        updates, state = optimizer.update(grads, state)
        return eqx.apply_updates(model, updates), state, loss

    return eqx.filter_jit(step, donate="all-except-first" if DONATE else "none")


model, optimizer = eqx.nn.Linear(512, 512, key=jax.random.key(0)), optax.adam(1e-3)
state = optimizer.init(model)

projection = rng.standard_normal((512, 64), np.float32) / 20
projection = jax.device_put(projection)
step, kept = make_step(), []
for n in range(24):
    rows = rng.integers(len(X), size=64)
    x, y = X[rows], Y[rows]
    model, state, loss = step((x, y, projection, 1.0), model, state)
    if n % 10 == 0:
        print(n, float(loss))
