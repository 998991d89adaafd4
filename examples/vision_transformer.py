"""A model that nnjax lacks: a vision Transformer (Dosovitskiy et al., 2021) for small digits.

It needs scikit-learn for the data. test_vision_transformer.py puts a transfer budget on it.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

import nnjax
from nnjax import ops
from nnjax.layers import Embedding, FeedForward, LayerNorm, Linear, SelfAttention


@dataclass(frozen=True)
class VisionTransformer:
    """Its fields are all that a checkpoint needs to build it again."""

    side: int = 8
    patch: int = 4
    width: int = 48
    depth: int = 2
    heads: int = 4
    classes: int = 10
    dropout: float = 0.1

    @property
    def layers(self):
        return {
            "patches": Linear(self.patch**2, self.width),
            "positions": Embedding((self.side // self.patch) ** 2, self.width),
            "final_norm": LayerNorm(self.width),
            "head": Linear(self.width, self.classes),
        }

    @property
    def block(self):
        return {
            "attention_norm": LayerNorm(self.width),
            "attention": SelfAttention(self.width, self.heads),
            "feed_forward_norm": LayerNorm(self.width),
            "feed_forward": FeedForward(self.width, 2 * self.width),
        }

    def init(self, key):
        def init_each(layers, key):
            keys = jax.random.split(key, len(layers))
            return {name: layers[name].init(key) for name, key in zip(layers, keys, strict=True)}

        key, *keys = jax.random.split(key, 1 + self.depth)
        return init_each(self.layers, key) | {"blocks": [init_each(self.block, k) for k in keys]}

    def apply(self, params, images, *, key=None):
        """Logits [batch, classes] for images [batch, side * side]. A key turns dropout on."""
        across, layers, block = self.side // self.patch, self.layers, self.block
        patches = images.reshape(-1, across, self.patch, across, self.patch).swapaxes(2, 3)
        x = layers["patches"].apply(params["patches"], patches.reshape(len(images), across**2, -1))
        x += layers["positions"].apply(params["positions"], jnp.arange(across**2))
        for own in params["blocks"]:
            for name in ("attention", "feed_forward"):
                key, now = (None, None) if key is None else jax.random.split(key)
                h = block[f"{name}_norm"].apply(own[f"{name}_norm"], x)
                x += ops.dropout(block[name].apply(own[name], h), self.dropout, now)
        pooled = layers["final_norm"].apply(params["final_norm"], x.mean(axis=1))
        return layers["head"].apply(params["head"], pooled)


model = VisionTransformer()
train, test = nnjax.course.digits()


def loss_fn(params, batch, key):
    return nnjax.losses.cross_entropy(model.apply(params, batch["x"], key=key), batch["y"])


def fit(params, steps, **options):
    rate = nnjax.training.make_schedule("cosine", 3e-3, steps, warmup=steps // 10)
    optimizer = nnjax.training.make_optimizer("adamw", rate, weight_decay=0.1)
    batches = nnjax.data.random_batches(**train, batch=64)
    return nnjax.fit(loss_fn, params, optimizer, batches, steps=steps, **options)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)  # before JAX is first used
    run = fit(jax.jit(model.init)(jax.random.key(0)), 400, backend="cpu", devices=4)
    print(f"{run.backend}: {run.telemetry}")
    nnjax.save("runs/digits", model, run.params)

    loaded = nnjax.load("runs/digits", model=VisionTransformer)
    guesses = jax.jit(loaded.model.apply)(loaded.params, test["x"]).argmax(axis=1)
    print(f"Held-out accuracy: {(guesses == test['y']).mean():.1%}")
