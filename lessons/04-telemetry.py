# %% [markdown]
# # Where does a correct training loop lose its time?
#
# A call to a compiled function returns before its result exists. Python runs ahead and prepares the
# next step while the device works, so a step takes $\max(t_\text{host}, t_\text{device})$. Two
# innocent-looking things spoil that.
#
# - A **readback**. If Python needs a value, it must wait for it, and the device then waits for
#   Python. The step now takes $t_\text{host} + t_\text{device}$, plus the trip.
# - A **recompilation**. A program is built for fixed shapes, types and *static* arguments. Change
#   one, and JAX builds another, which can take as long as thousands of steps.
#
# Neither changes the result, so no ordinary test finds them. The loop below has one of each. Try to
# spot them before telemetry does. This lesson needs jax 0.10 or newer.
#
# The data are handwritten digits by E. Alpaydin and C. Kaynak, as scikit-learn ships them.

# %%
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import nnjax
from nnjax import course, telemetry

SEED = course.seed()
train, test = course.digits(SEED)
model = nnjax.models.MLP((64, 32, 10), "tanh")
start, data = jax.device_put((model.init(jax.random.key(SEED)), train))
RATES = [1.0] * 40 + [0.5] * 40 + [0.25] * 40 + [0.125] * 40


def descend(params, data, rate):
    def loss_fn(params):
        return nnjax.losses.cross_entropy(model.apply(params, data["x"]), data["y"])

    loss, slopes = jax.value_and_grad(loss_fn)(params)
    return jax.tree.map(lambda weight, slope: weight - rate * slope, params, slopes), loss


def leaky_loop():
    step = jax.jit(partial(descend), static_argnames="rate")  # a new function: nothing is cached
    params, best = start, None
    for rate in RATES:
        params, loss = step(params, data, rate=rate)
        best = loss if best is None else min(best, loss)
    return params, best


# %% [markdown]
# ## Find them
#
# `telemetry.record` notes everything that JAX moves, compiles and runs, under the line that caused
# it. A transfer is *implicit* if no `device_put` or `device_get` asked for it.

# %%
with telemetry.record() as leaky:
    leaky_params, leaky_best = leaky_loop()
print(leaky)

reads = [event for event in leaky.of("readback") if event.implicit]
causes = [event.detail for event in leaky.of("compile") if "static" in event.detail]
course.claim(
    len(reads) == len(RATES) - 1 and all("min(" in event.source.code for event in reads),
    "Python's min reads a value back at every step but the first.",
)
course.claim(len(causes) == 3, "Each new rate compiles the step again.")

# %% [markdown]
# `min` has to know which of two numbers is smaller, and both are on the device. The rate was
# declared static, so it is part of the program. A strict scope stops at the first such read:

# %%
try:
    with telemetry.record(strict=True):
        leaky_loop()
except nnjax.errors.TransferError as error:
    print(error)

# %% [markdown]
# ## Mend them
#
# Keep the comparison on the device, inside the step, and send the rate as data. Read the answer
# once, on purpose, at the end.


# %%
def mended_loop():
    @jax.jit
    def step(params, best, data, rate):
        params, loss = descend(params, data, rate)
        return params, jnp.minimum(best, loss)

    params, best = start, jax.device_put(np.float32(np.inf))
    for rate in RATES:
        params, best = step(params, best, data, jax.device_put(np.float32(rate)))
    return params, jax.device_get(best)


with telemetry.record() as mended, course.watch("The mended loop"):
    params, best = mended_loop()
course.claim((mended.readbacks, mended.compiles) == (1, 1), "It compiles once and reads once.")
course.claim(abs(best - leaky_best) < 1e-3, "It reaches the same loss.")

guesses = np.asarray(model.apply(params, test["x"])).argmax(axis=1)
accuracy = {
    "the most common digit": np.mean(test["y"] == np.bincount(train["y"]).argmax()),
    "the network": np.mean(test["y"] == guesses),
}
course.table("Held-out accuracy", accuracy, ".1%")
course.claim(accuracy["the network"] > 0.9 > accuracy["the most common digit"], "And it learned.")


# %%
def running_total(recording, kind):
    """How many events of a kind had happened when each step began, and at the end."""
    totals = np.cumsum([event.kind == kind for event in recording.events])
    steps = [e.kind == "execution" and "step(" in e.source.code for e in recording.events]
    return [*totals[steps], totals[-1]]


with course.figure("Before and after", 2, height=2.6) as panels:
    for axes, kind in zip(panels, ("readback", "compile"), strict=True):
        curves = {"leaky": running_total(leaky, kind), "mended": running_total(mended, kind)}
        course.plot_curves(axes, curves, ylabel=f"{kind}s so far", ylim=0)

# %% [markdown]
# To keep a loop mended, give it a budget in a test:
# `with telemetry.budget(readbacks=1, compiles=1):` raises, and names the lines, if the block does
# more.
#
# ## Exercises
#
# 1. Put that budget around each loop, and read the error.
# 2. Pass `rate` to the mended step as a plain Python number. What does telemetry report now?
# 3. Train on batches of 100 rows, so that the last one is shorter. Find the extra compilation, and
#    think of two ways to be rid of it.
#
# ## Source
#
# Frostig, Johnson and Leary, *Compiling machine learning programs via high-level tracing*, 2018.
