"""A clean training script in Flax Linen."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from flax.training.train_state import TrainState

rng = np.random.default_rng(0)
X = rng.standard_normal((2048, 512), np.float32)
Y = np.tanh(X[:, :64])
DONATE = True


class Model(linen.Module):
    @linen.compact
    def __call__(self, x):
        return jnp.tanh(linen.Dense(512)(x))


def loss_fn(params, x, y, projection, scale):
    error = Model().apply(params, x) @ projection - y
    return scale * jnp.mean(error**2)


def make_step():
    def step(state, x, y, projection, scale):
        loss, grads = jax.value_and_grad(loss_fn)(state.params, x, y, projection, scale)
        return state.apply_gradients(grads=grads), loss

    return jax.jit(step, static_argnums=4, donate_argnums=[0] * DONATE)


params = Model().init(jax.random.key(0), X[:1])
state = TrainState.create(apply_fn=None, params=params, tx=optax.adam(1e-3))

projection = rng.standard_normal((512, 64), np.float32) / 20
projection = jax.device_put(projection)
step, kept = make_step(), []
for n in range(24):
    rows = rng.integers(len(X), size=64)
    x, y = X[rows], Y[rows]
    state, loss = step(state, x, y, projection, 1.0)
    if n % 10 == 0:
        print(n, float(loss))
