"""An Equinox model with BatchNorm and dropout, trained by `nnjax.fit`."""

import equinox as eqx
import jax
import numpy as np
import optax

import nnjax


class Classifier(eqx.Module):
    norm: eqx.nn.BatchNorm
    hidden: eqx.nn.Linear
    dropout: eqx.nn.Dropout
    out: eqx.nn.Linear

    def __init__(self, key):
        first, second = jax.random.split(key)
        self.norm = eqx.nn.BatchNorm(4, axis_name="rows", momentum=0.9, mode="batch")
        self.hidden, self.out = eqx.nn.Linear(4, 32, key=first), eqx.nn.Linear(32, 2, key=second)
        self.dropout = eqx.nn.Dropout(0.2)

    def __call__(self, row, state, key):
        row, state = self.norm(row, state)
        return self.out(self.dropout(jax.nn.relu(self.hidden(row)), key=key)), state


model, model_state = eqx.nn.make_with_state(Classifier)(jax.random.key(0))
params, static = eqx.partition(model, eqx.is_inexact_array)


def predict(params, state, x, key=None):
    model = eqx.nn.inference_mode(eqx.combine(params, static), key is None)
    keys = None if key is None else jax.random.split(key, len(x))
    return jax.vmap(model, (0, None, 0), (0, None), axis_name="rows")(x, state, keys)


def loss_fn(params, state, batch, key):
    logits, state = predict(params, state, batch["x"], key)
    return nnjax.losses.cross_entropy(logits, batch["y"]), ({}, state)


x = np.random.default_rng(0).normal(5, 3, (512, 4))
batches = nnjax.data.random_batches(x=x, y=(x[:, 0] > x[:, 1]).astype(int), batch=64)
optimizer = optax.adam(1e-2)

if __name__ == "__main__":
    run = nnjax.fit(loss_fn, params, optimizer, batches, steps=100, model_state=model_state)
    print(run.history[-1]["loss"], predict(run.params, run.state.model_state, x[:2])[0])
