"""A Flax NNX model with BatchNorm and dropout, trained by `nnjax.fit`."""

import numpy as np
import optax
from flax import nnx

import nnjax


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(4, momentum=0.9, rngs=rngs)
        self.hidden, self.out = nnx.Linear(4, 32, rngs=rngs), nnx.Linear(32, 2, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        return self.out(self.dropout(nnx.relu(self.hidden(self.norm(x)))))


# Whatever is not a parameter, random streams included, is carried as the model's state.
graph, params, model_state = nnx.split(Classifier(nnx.Rngs(params=0, dropout=1)), nnx.Param, ...)


def loss_fn(params, rest, batch, key):
    model = nnx.merge(graph, params, rest, copy=True)  # a copy may change under `grad`
    if key is None:  # as from `evaluate`
        model.eval()
    else:
        nnx.reseed(model, dropout=key)
    loss = nnjax.losses.cross_entropy(model(batch["x"]), batch["y"])
    return loss, ({}, nnx.state(model, nnx.Not(nnx.Param)))


x = np.random.default_rng(0).normal(5, 3, (512, 4))
batches = nnjax.data.random_batches(x=x, y=(x[:, 0] > x[:, 1]).astype(int), batch=64)
optimizer = optax.adamw(1e-2, mask=nnjax.training.decay_mask)

if __name__ == "__main__":
    run = nnjax.fit(loss_fn, params, optimizer, batches, steps=100, model_state=model_state)
    trained = nnx.merge(graph, run.params, run.state.model_state)
    trained.eval()
    print(run.history[-1]["loss"], trained(x[:2]))
