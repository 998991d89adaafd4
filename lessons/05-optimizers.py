# %% [markdown]
# # Given the same gradients, why do some optimizers learn faster?
#
# The gradient $g$ is the steepest way *here*. In a long narrow valley it points mostly at the near
# wall, so the rate $\eta$ must be small, and progress along the floor is slow. Every optimizer
# takes a step $w \leftarrow w - \eta d$; they differ in the direction $d$.
#
# | | Direction | Idea |
# | --- | --- | --- |
# | SGD | $g$ | Trust the slope. |
# | Momentum | $m \leftarrow 0.9 m + g$ | Zigzags cancel, and steady slopes add up. |
# | AdamW | $\hat{m} / \sqrt{\hat{v}} + \lambda w$ | Move every *weight* at a like pace. |
# | Muon | $UV^\top$, where $m = U S V^\top$ | Move every *direction* of a matrix at a like pace. |
#
# For AdamW, $\hat{m}$ and $\hat{v}$ are running means of $g$ and $g^2$, and $\lambda w$ shrinks the
# weights a little. Muon sets all singular values $S$ of the momentum near 1, with a few matrix
# products in place of a decomposition.
#
# We race all four from one start, on the made-up spirals, where the result can be seen.

# %%
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import nnjax
from nnjax import course

SEED = course.seed()
train, test = course.spirals(SEED)
WIDTH = course.setting("width", 32, low=4, high=64)
model = nnjax.models.MLP((2, WIDTH, WIDTH, 3), "tanh")
start = model.init(jax.random.key(SEED))

# %% [markdown]
# ## The four rules
#
# Each takes one array of weights `w`, its gradient, its two memories and the step's number `t`.


# %%
def sgd(w, g, m, v, t):
    return g, m, v


def momentum(w, g, m, v, t):
    m = 0.9 * m + g
    return m, m, v


def adamw(w, g, m, v, t):
    m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g**2
    mean, square = m / (1 - 0.9**t), v / (1 - 0.99**t)  # both memories began at zero
    return mean / (jnp.sqrt(square) + 1e-8) + 0.01 * w, m, v


def muon(w, g, m, v, t):
    if w.ndim != 2:  # a bias is no matrix
        return adamw(w, g, m, v, t)
    m = 0.9 * m + g
    x = m / (jnp.linalg.norm(m) + 1e-8)
    for _ in range(5):  # each round maps a singular value s to 3.4 s - 4.8 s^3 + 2.0 s^5
        gram = x.T @ x
        x = 3.4445 * x + x @ (-4.7750 * gram + 2.0315 * gram @ gram)
    return x, m, v


RULES = {"SGD": sgd, "momentum": momentum, "AdamW": adamw, "Muon": muon}

w, g = np.float32([1, -2, 3]), np.float32([0.001, 5, -0.3])
theirs = optax.adamw(1.0, b2=0.99, weight_decay=0.01)
update, _ = theirs.update(g, theirs.init(w), w)
course.claim(np.allclose(adamw(w, g, 0, 0, 1)[0], -update, atol=1e-4), "Our AdamW step is Optax's.")

# %% [markdown]
# ## A fair race
#
# Each rule likes another rate, so one shared rate would prove nothing. Each gets thirteen, and
# keeps the one with the lowest training loss. `jax.lax.scan` puts the whole loop in one program,
# and `jax.vmap` runs it for all the rates at once. Nothing returns to the host until the race is
# over.

# %%
STEPS = course.setting("steps", 60, low=10, high=300)
RATES = np.logspace(-2.5, 1.5, 13, dtype=np.float32)


def loss_fn(params, data):
    return nnjax.losses.cross_entropy(model.apply(params, data["x"]), data["y"])


def descend(rule, params, data, rate):
    def step(state, t):
        params, m, v = state
        loss, g = jax.value_and_grad(loss_fn)(params, data)
        results = jax.tree.map(partial(rule, t=t), params, g, m, v)
        d, m, v = jax.tree.transpose(jax.tree.structure(params), None, results)
        now = rate * (1 - t / STEPS)  # the rate falls to zero, for every rule alike
        params = jax.tree.map(lambda w, d: w - now * d, params, d)
        return (params, m, v), (params, loss)

    zeros = jax.tree.map(jnp.zeros_like, params)
    _, (path, losses) = jax.lax.scan(step, (params, zeros, zeros), jnp.arange(1, STEPS + 1))
    return path, losses  # the weights and the loss of every step


with course.watch("Training"), nnjax.batch() as boundary:
    arguments = boundary.put((start, train, RATES))
    sweeps = {
        name: boundary.fetch(jax.jit(jax.vmap(partial(descend, rule), (None, None, 0)))(*arguments))
        for name, rule in RULES.items()
    }

# %%
curves, finals, best = {}, {}, {}
for name, sweep in sweeps.items():
    _, losses = sweep.value
    best[name] = np.nanargmin(losses[:, -1])
    curves[name], finals[name] = losses[best[name]], losses[:, -1]


def weights(name, step):
    return jax.tree.map(lambda path: path[best[name], step], sweeps[name].value[0])


held_out = {name: float(loss_fn(weights(name, -1), test)) for name in RULES}
course.table(f"Held-out loss after {STEPS} steps, at each rule's best rate", held_out)
shares = [held_out[name] / held_out["SGD"] for name in ("momentum", "AdamW", "Muon")]
course.claim(max(shares) < 1, "Momentum, AdamW and Muon each beat SGD.")
course.claim(min(shares) < 0.5, "The best of them reaches less than half of its loss.")


# %%
def draw(step, *panels):
    for axes, name in zip(panels, RULES, strict=True):
        course.plot_boundary(axes, partial(model.apply, weights(name, step)), test, title=name)


course.replay(draw, curves, 4)  # `nnjax lab` shows it step by step

with course.figure("The race", 2) as (left, right):
    course.plot_curves(left, curves, yscale="log", title="at the best rate")
    for losses in finals.values():
        right.loglog(RATES, np.minimum(losses, 10), marker=".")
    right.set(xlabel="rate", ylabel="last training loss, cut at 10", title="at every rate")

with course.figure(f"Boundaries after {STEPS} steps", 4, height=2.8) as panels:
    draw(-1, *panels)

# %% [markdown]
# Look at the width of each dip in the second plot as well as its depth: a rule that works over many
# rates needs less tuning. SGD's best rate is often one that first throws it far uphill. The order
# of the three winners depends on the task and the seed. For real models,
# `nnjax.training.make_optimizer` builds all four from Optax.
#
# ## Exercises
#
# 1. Multiply the loss by 100. Whose best rate moves, and why do the others' not?
# 2. Print the singular values of `m` and of `x` in one call of `muon`, on a random matrix.
# 3. Give every rule 2,000 steps. Does SGD catch up? What happens to the winners' held-out loss?
#
# ## Source
#
# Polyak, *Some methods of speeding up the convergence of iteration methods*, 1964. Kingma and Ba,
# *Adam*, 2015. Loshchilov and Hutter, *Decoupled Weight Decay Regularization*, 2019. Jordan and
# others, *Muon: An optimizer for hidden layers in neural networks*, 2024.
