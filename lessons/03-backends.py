# %% [markdown]
# # What moves when training leaves the host?
#
# Python and NumPy run on the *host*. JAX computes on a *device*, which a *backend* provides: a GPU,
# or the CPU under another name. A GPU has its own memory, behind a link that is far slower than
# either side's, so where the weights live matters as much as where the sums are done.
#
# Take a network with $P$ bytes of weights and as many of momentum, and $S$ steps on batches of $B$
# bytes. If the host keeps the weights, each step sends them out and fetches them back:
# $S(4P + B)$ bytes. If the device keeps them, they travel once each way: $4P + SB$. We train one
# network in NumPy and in both these ways, and count.
#
# The data are 1,797 handwritten digits by E. Alpaydin and C. Kaynak, as scikit-learn ships them.

# %%
import jax
import numpy as np

import nnjax
from nnjax import bridge, course, reference
from nnjax.telemetry import Counts

SEED = course.seed()
train, test = course.digits(SEED)
print("Backend:", nnjax.runtime.select_backend("auto"))

# %% [markdown]
# ## The boundary
#
# In nnjax, data crosses at one place. `put` sends arrays to the device. `fetch` asks for them back,
# and returns at once: the device works while Python goes on. Only the end of the block waits.

# %%
with nnjax.batch("auto") as boundary:
    pixels = boundary.put(train["x"])
    ink = boundary.fetch(jax.jit(lambda x: x.mean())(pixels))
print(f"Mean ink {ink.value:.3f}; {boundary.counts}")

# %% [markdown]
# ## Three ways to take the same steps
#
# 1. `reference.Network` is the last lessons' NumPy, with gradients by hand.
# 2. `bridge.step` computes a step on the device, but hands the weights back to that network.
# 3. `nnjax.fit` trains the same weights as a JAX model, and leaves them on the device.

# %%
STEPS, SETTINGS = 300, {"learning_rate": 0.1, "momentum": 0.9}
batches = nnjax.data.random_batches(**train, batch=32, seed=SEED)


def fresh():
    return reference.Network([64, 128, 10], "tanh", loss="cross_entropy", seed=SEED)


def in_numpy():
    network = fresh()
    for step in range(STEPS):
        network.step(**batches(step), **SETTINGS)
    return network


def by_round_trips(counts):
    network = fresh()
    for step in range(STEPS):
        bridge.step(network, **batches(step), **SETTINGS, counts=counts)
    return network


def resident(counts):
    model, params = bridge.to_jax(fresh())

    def loss_fn(params, batch, key):
        return nnjax.losses.cross_entropy(model.apply(params, batch["x"]), batch["y"])

    sgd = nnjax.training.make_optimizer("momentum", SETTINGS["learning_rate"])
    run = nnjax.fit(loss_fn, params, sgd, batches, steps=STEPS, log_every=100, counts=counts)
    with nnjax.batch("auto", counts=counts) as boundary:
        learned = boundary.fetch(run.params)
    return bridge.from_jax(model, learned.value)


counts, networks = {"round trips": Counts(), "resident": Counts()}, {}
with jax.default_matmul_precision("highest"):  # a GPU would otherwise round the products
    with course.watch("NumPy"):
        networks["NumPy"] = in_numpy()
    with course.watch("Round trips"):
        networks["round trips"] = by_round_trips(counts["round trips"])
    with course.watch("Resident"):
        networks["resident"] = resident(counts["resident"])

# %% [markdown]
# ## The same network, at different costs
#
# The baseline names the digit whose mean picture is nearest.

# %%
logits = {name: network.predict(test["x"]) for name, network in networks.items()}
means = np.stack([train["x"][train["y"] == digit].mean(axis=0) for digit in range(10)])
scores = {"nearest mean": -((test["x"][:, None] - means) ** 2).sum(axis=2)} | logits
accuracy = {name: np.mean(x.argmax(axis=1) == test["y"]) for name, x in scores.items()}
course.table("Held-out accuracy", accuracy, ".1%")
course.claim(accuracy["resident"] > accuracy["nearest mean"], "The network beats the baseline.")
course.claim(
    all(np.allclose(x, logits["NumPy"], atol=1e-2) for x in logits.values()),
    "All three ways reach the same network, but for rounding.",
)

moved = {name: (c.upload_bytes + c.readback_bytes) / 1e6 for name, c in counts.items()}
course.claim(moved["resident"] < moved["round trips"] / 10, "Staying put moves under a tenth.")

# %%
with course.figure(f"The cost of {STEPS} steps", 2, height=1.7) as (left, right):
    course.plot_bars(left, moved, ".1f", title="megabytes across the boundary")
    waits = {name: c.syncs for name, c in counts.items()}
    course.plot_bars(right, waits, "d", title="times that Python waited")

# %% [markdown]
# On a CPU a crossing is a copy within one memory, and costs little. The counts are the same on a
# GPU, where each wait also leaves the device idle. So a laptop can show that code is ready for one.
#
# Prediction follows the same rule. A `DenseSession` sends the weights once; after that only rows go
# in and results come out.

# %%
session = nnjax.DenseSession(networks["resident"])
with course.watch("Predicting"):
    guesses = session.predict(test["x"][:16]).argmax(axis=1)
print("Guessed:", *guesses, "\nWritten:", *test["y"][:16])
with course.figure("The digits that were guessed", height=1.0) as axes:
    course.plot_images(axes, {"held out": test["x"][:16].reshape(-1, 8, 8)})

# %% [markdown]
# ## Exercises
#
# 1. Work out $P$ and $B$, at 4 bytes a number, and predict both bars. Why does the resident run
#    move about $2P$ less than the formula says?
# 2. Most of what the resident run still moves is batches. Put all the digits on the device once,
#    and send only each batch's row numbers.
# 3. Set `log_every=1`. What happens to the bytes, and what to the waits?
#
# ## Source
#
# Raina, Madhavan and Ng, *Large-scale Deep Unsupervised Learning using Graphics Processors*, 2009,
# which found transfers to be the bottleneck and kept the weights on the GPU.
