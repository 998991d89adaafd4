# %% [markdown]
# # What can a gate do that a ReLU cannot?
#
# A ReLU layer, $\max(xW + b, 0)$, bends space along flat creases, so a network of them is made of
# flat pieces. It can only imitate a product of two inputs, with many pieces, and only where it has
# seen data. A *gated* layer computes two things from its input and multiplies them:
#
# $$\mathrm{SwiGLU}(x) = (xV + c) \odot \mathrm{silu}(xW + b), \qquad
# \mathrm{silu}(g) = \frac{g}{1 + e^{-g}}.$$
#
# The second factor is the gate: it decides how much of the first gets through. Since
# $\mathrm{silu}(g) - \mathrm{silu}(-g) = g$, two gated units can multiply *exactly*. Most of
# today's language models have such a layer in every block. Will gradient descent find the product?
#
# The task is made up, to hold nothing but products: $y = x_1 x_2 + x_3 x_4$.

# %%
import jax
import numpy as np
import optax

import nnjax
from nnjax import course
from nnjax.layers import Linear

SEED = course.seed()
rng = np.random.default_rng(SEED)


def truth(x):
    return x[..., 0] * x[..., 1] + x[..., 2] * x[..., 3]


x_train, x_test = rng.uniform(-1, 1, (2, 2000, 4)).astype(np.float32)

# %% [markdown]
# ## Two networks of one size
#
# In nnjax a layer holds no weights. `init` makes them, as a dictionary of arrays, and `apply` takes
# them as an argument. A gated unit has two sets of input weights, so the ReLU network gets more
# units, to even the count.

# %%
LAYERS = {
    "ReLU": {"hidden": Linear(4, 30), "out": Linear(30, 1)},
    "SwiGLU": {"value": Linear(4, 16), "gate": Linear(4, 16), "out": Linear(16, 1)},
}


def apply(kind, params, x):
    def layer(name, x):
        return LAYERS[kind][name].apply(params[name], x)

    if kind == "ReLU":
        hidden = jax.nn.relu(layer("hidden", x))
    else:
        hidden = layer("value", x) * jax.nn.silu(layer("gate", x))
    return layer("out", hidden)[..., 0]


def init(kind):
    keys = iter(jax.random.split(jax.random.key(SEED), 3))
    return {name: layer.init(next(keys)) for name, layer in LAYERS[kind].items()}


starts = {kind: init(kind) for kind in LAYERS}
course.table("Weights", {k: nnjax.models.summary(p).parameters for k, p in starts.items()}, "d")

# %% [markdown]
# ## Training
#
# `nnjax.fit` is the loop of the last lesson, compiled. It takes a loss function, the first weights,
# an optimizer, and a function that gives each step's batch. The weights stay on the device; what
# comes back is the loss, now and then, and a flag that says whether anything became NaN.


# %%
def train(kind):
    def loss_fn(params, batch, key):
        return nnjax.losses.squared_error(apply(kind, params, batch["x"]), batch["y"])

    batches = nnjax.data.random_batches(x=x_train, y=truth(x_train), batch=128, seed=SEED)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, 1500))
    return nnjax.fit(loss_fn, starts[kind], optimizer, batches, steps=1500, log_every=50)


with course.watch("Training"):
    runs = {kind: train(kind) for kind in LAYERS}

# %% [markdown]
# ## Inside the training range, and outside it


# %%
def error(kind, x):
    return np.mean((np.asarray(apply(kind, runs[kind].params, x)) - truth(x)) ** 2)


inside = {kind: error(kind, x_test) for kind in runs}
outside = {kind: error(kind, 3 * x_test) for kind in runs}
course.table("Held-out squared error, inputs up to 1", inside, ".1e")
course.table("The same with inputs up to 3", outside, ".1e")
course.claim(inside["SwiGLU"] < inside["ReLU"] / 10, "The gate's error is under a tenth as large.")
course.claim(outside["SwiGLU"] < outside["ReLU"] / 3, "It stays well ahead far from the data.")

# %%
side = np.linspace(-3, 3, 121, dtype=np.float32)
line = np.stack([side, side, 0 * side, 0 * side], axis=1)
with course.figure("Learning to multiply", 2) as (left, right):
    course.plot_curves(left, {kind: run.history for kind, run in runs.items()}, yscale="log")
    for kind, run in runs.items():
        right.plot(side, apply(kind, run.params, line), label=kind)
    right.plot(side, truth(line), "k:", label="the truth")
    right.axvspan(-1, 1, color="0.92", zorder=0)
    right.set(
        xlabel="$x_1 = x_2$, with $x_3 = x_4 = 0$", ylabel="$y$", title="grey is the training range"
    )
    right.legend()

# %% [markdown]
# Past the data the ReLU network goes on in straight lines, as it must. This task was chosen to suit
# the gate; on text its lead is real but small.
#
# ## Exercises
#
# 1. Set the weights of four gated units by hand so that the error is zero everywhere.
# 2. Use `jax.nn.sigmoid` as the gate, which gives the original GLU. Why is it worse far out?
# 3. Make the target $|x_1| + |x_2|$. Which network wins now?
#
# ## Source
#
# Dauphin, Fan, Auli and Grangier, *Language Modeling with Gated Convolutional Networks*, 2017.
# Shazeer, *GLU Variants Improve Transformer*, 2020.
