"""A Flax Linen model with BatchNorm and dropout, trained by `nnjax.fit`."""

import flax.linen as nn
import jax
import numpy as np
import optax

import nnjax


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
        x = nn.Dropout(0.2, deterministic=not train)(nn.relu(nn.Dense(32)(x)))
        return nn.Dense(2)(x)


model = Classifier()
variables = model.init(jax.random.key(0), np.zeros((1, 4)), train=False)
params, model_state = variables["params"], variables["batch_stats"]


def loss_fn(params, statistics, batch, key):
    train = key is not None  # `evaluate` gives no key
    logits, changed = model.apply(
        {"params": params, "batch_stats": statistics},
        batch["x"],
        train,
        rngs={"dropout": key} if train else None,
        mutable="batch_stats",
    )
    return nnjax.losses.cross_entropy(logits, batch["y"]), ({}, changed["batch_stats"])


x = np.random.default_rng(0).normal(5, 3, (512, 4))
batches = nnjax.data.random_batches(x=x, y=(x[:, 0] > x[:, 1]).astype(int), batch=64)
optimizer = optax.adamw(1e-2, mask=nnjax.training.decay_mask)

if __name__ == "__main__":
    run = nnjax.fit(loss_fn, params, optimizer, batches, steps=100, model_state=model_state)
    trained = {"params": run.params, "batch_stats": run.state.model_state}
    print(run.history[-1]["loss"], model.apply(trained, x[:2], train=False))
