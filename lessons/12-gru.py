# %% [markdown]
# # How can a network remember something for fifty steps?
#
# A recurrent network reads a sequence into a state. The plain kind rewrites all of it at every
# step, $h' = \tanh(xW + hU)$. On the way back the gradient is multiplied by $U$ and by the slope of
# $\tanh$ once a step, so after many steps it has vanished or exploded. A *gated recurrent unit*
# (GRU) lets the network choose to leave its state alone:
#
# $$r = \sigma(xW_r + hU_r), \quad z = \sigma(xW_z + hU_z), \quad n = \tanh(xW_n + r \odot hU_n),$$
#
# $$h' = z \odot h + (1 - z) \odot n.$$
#
# Where the *update gate* $z$ is near 1, both the memory and its gradient pass untouched.
#
# The task is made up, to need memory and nothing else. Fifty random numbers go by, two of them
# flagged. At the end, give the sum of those two.

# %%
import jax
import jax.numpy as jnp
import numpy as np
import optax

import nnjax
from nnjax import course
from nnjax.layers import GRU, Linear

SEED = course.seed()
TIME, HIDDEN = 50, 16


def examples(count, rng):
    numbers, flags = rng.uniform(-1, 1, (count, TIME)), np.zeros((count, TIME))
    for start in (0, TIME // 2):  # one flag in each half
        flags[np.arange(count), start + rng.integers(TIME // 2, size=count)] = 1
    return {"x": np.stack([numbers, flags], axis=-1), "y": np.sum(numbers * flags, axis=1)}


test = examples(1000, np.random.default_rng([SEED, 1]))

# %% [markdown]
# ## Two cells
#
# A cell takes a state and an input, and gives the next state. `jax.lax.scan` runs it along the
# sequence on the device. The GRU's three pairs of matrices are stored side by side.


# %%
def linear(params, x):
    return x @ params["kernel"] + params["bias"]


def plain(params, h, x):
    return jnp.tanh(linear(params["input"], x) + linear(params["state"], h))


def gated(params, h, x):
    x_r, x_z, x_n = jnp.split(linear(params["input"], x), 3, axis=-1)
    h_r, h_z, h_n = jnp.split(linear(params["state"], h), 3, axis=-1)
    r, z = jax.nn.sigmoid(x_r + h_r), jax.nn.sigmoid(x_z + h_z)
    return z * h + (1 - z) * jnp.tanh(x_n + r * h_n)


def states(cell, params, x):  # [batch, time, 2] -> [time, batch, hidden]
    def step(h, x):
        h = cell(params, h, x)
        return h, h

    first = jnp.zeros((len(x), len(params["state"]["kernel"])))
    return jax.lax.scan(step, first, jnp.swapaxes(x, 0, 1))[1]


def answer(cell, params, x):
    return linear(params["head"], states(cell, params, x)[-1])[:, 0]


# %% [markdown]
# The plain cell gets a larger state, so that the two have about as many weights. The GRU's update
# gate starts with a bias towards remembering, as is usual.

# %%
keys, wide = jax.random.split(jax.random.key(SEED), 3), 30
shapes = {"input": Linear(2, wide), "state": Linear(wide, wide), "head": Linear(wide, 1)}
starts = {
    plain: {name: layer.init(key) for (name, layer), key in zip(shapes.items(), keys, strict=True)},
    gated: GRU(2, HIDDEN).init(keys[0]) | {"head": Linear(HIDDEN, 1).init(keys[1])},
}
starts[gated]["state"]["bias"] = np.repeat(np.float32([0, 2, 0]), HIDDEN)


def fit(cell):
    def loss_fn(params, batch, key):
        return nnjax.losses.squared_error(answer(cell, params, batch["x"]), batch["y"])

    def batches(step):
        return examples(64, np.random.default_rng([SEED, 2, step]))

    optimizer = optax.adam(optax.cosine_decay_schedule(0.01, 500))
    return nnjax.fit(loss_fn, starts[cell], optimizer, batches, steps=500, clip_norm=1.0)


with course.watch("Training"):
    runs = {cell: fit(cell) for cell in starts}

error = {"always 0": np.mean(test["y"] ** 2)}
for cell, run in runs.items():
    error[cell.__name__] = np.mean(
        (np.asarray(answer(cell, run.params, test["x"])) - test["y"]) ** 2
    )
course.table("Held-out squared error", error, ".4f")
course.claim(
    error["gated"] < min(error["plain"], error["always 0"]) / 10,
    "The GRU's error is under a tenth of the plain cell's.",
)

# %% [markdown]
# `nnjax.layers.GRU` is the same cell, with a mask for padding and a choice of direction. We use it
# to see what the network would answer if the sequence ended at each step.

# %%
learned, example = runs[gated].params, test["x"][:1]
outputs, _ = GRU(2, HIDDEN).apply(learned, example)
course.claim(
    np.allclose(outputs[0], states(gated, learned, example)[:, 0], atol=1e-2),
    "nnjax's GRU computes the same states.",
)

numbers, flags = example[0].T
with course.figure("Learning to remember", 2) as (left, right):
    curves = {cell.__name__: run.history for cell, run in runs.items()}
    course.plot_curves(left, curves, levels={"always 0": error["always 0"]}, yscale="log")
    right.plot(np.cumsum(numbers * flags), "k:", label="sum so far", drawstyle="steps-post")
    right.plot(linear(learned["head"], outputs[0]), "C1", label="the GRU's answer")
    right.scatter(range(TIME), numbers, c=["C4" if f else "0.8" for f in flags], s=8 + 30 * flags)
    right.set(xlabel="place in a held-out sequence", title="flagged numbers are red")
    right.legend()

# %% [markdown]
# The answer jumps at the two flags and ignores the other numbers. It may drift in between: only the
# last step was ever graded, so nothing requires it to be right on the way.
#
# ## Exercises
#
# 1. Lower `TIME` until the plain cell succeeds. Then raise it until the GRU fails.
# 2. For both untrained cells, plot the size of the answer's gradient for each step's input.
# 3. Start the update gate's bias at 0, and at -2. How long does learning take to begin?
#
# ## Source
#
# Cho and others, *Learning Phrase Representations using RNN Encoder-Decoder for Statistical Machine
# Translation*, 2014. The task is from Hochreiter and Schmidhuber, *Long Short-Term Memory*, 1997.
