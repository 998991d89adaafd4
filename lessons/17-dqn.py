# %% [markdown]
# # Can a network learn to act when nobody shows it the right move?
#
# A pole stands on a cart. Push left or right; each step before it falls earns 1. *Q-learning*
# estimates $Q(s, a)$, the reward still to come after action $a$ in state $s$, with later rewards
# discounted by $\gamma$. The true $Q$ obeys Bellman's equation,
#
# $$Q(s, a) = r + \gamma \max_{a'} Q(s', a'),$$
#
# so a network can learn by regression on targets that it makes itself. Two things keep that from
# chasing its own tail: a *replay buffer* of old steps, drawn at random, and a *target network*, a
# slowly moving copy that supplies the right-hand side.
#
# The cart is Gymnasium's CartPole, by the Farama Foundation, after Barto, Sutton and Anderson
# (1983).

# %%
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax

import nnjax
from nnjax import course
from nnjax.algorithms import ReplayBuffer, bellman_targets

SEED = course.seed()
CARTS, STEPS, DISCOUNT = 32, 4000, 0.99
model = nnjax.models.MLP((4, 64, 64, 2), "relu")
optimizer = optax.adam(optax.linear_schedule(2e-3, 1e-4, STEPS))
SCALE = np.float32([2, 2, 10, 2])  # place, speed, angle, spin; brought to like sizes


def carts(count):
    return gymnasium.make_vec("CartPole-v1", count, vectorization_mode="vector_entry_point")


# %% [markdown]
# ## The device's half


# %%
@jax.jit
def q_values(params, states):
    return model.apply(params, states * SCALE) * 10  # true values reach 100


@jax.jit
def learn(params, slow, state, states, actions, targets):
    def loss_fn(params):
        chosen = q_values(params, states)[jnp.arange(len(actions)), actions]
        return nnjax.losses.squared_error(chosen, targets)

    updates, state = optimizer.update(jax.grad(loss_fn)(params), state)
    params = optax.apply_updates(params, updates)
    return params, optax.incremental_update(params, slow, 0.05), state


# %% [markdown]
# ## The host's half
#
# The simulator lives on the host, so this loop cannot stay on the device. It **reads Q values back
# twice a step**: to choose actions, and to make the targets. That is its boundary, and it crosses
# on purpose. Early on it acts mostly at random, to see what there is.
#
# An episode ends in two ways. If the pole fell (*terminated*), nothing is to come. If only the time
# limit of 500 ran out (*truncated*), the state still had a future, and its target must keep it.


# %%
def train(params, state):
    world, buffer = carts(CARTS), ReplayBuffer(200_000, seed=SEED)
    rng, slow, lengths = np.random.default_rng(SEED), params, []
    (states, _), ages = world.reset(seed=SEED), np.zeros(CARTS, int)
    playing = np.ones(CARTS, bool)
    for step in range(STEPS):
        best = jax.device_get(q_values(params, jax.device_put(states))).argmax(axis=1)
        explore = rng.random(CARTS) < max(1 - 3 * step / STEPS, 0.1)
        actions = np.where(explore, rng.integers(2, size=CARTS), best).astype(np.int32)
        after, rewards, fell, timed_out, _ = world.step(actions)

        rows = {"state": states, "action": actions, "reward": rewards, "after": after, "fell": fell}
        buffer.add(**{name: x[playing] for name, x in rows.items()})
        ages += playing
        states, playing = after, ~(fell | timed_out)  # an ended cart spends its next step resetting
        lengths += [(step, age) for age in ages[~playing]]
        ages *= playing

        old = buffer.sample(128)
        ahead = jax.device_get(q_values(slow, jax.device_put(old["after"])))
        targets = bellman_targets(old["reward"], ahead, old["fell"], discount=DISCOUNT)
        batch = jax.device_put((old["state"], old["action"], targets))
        params, slow, state = learn(params, slow, state, *batch)
    return params, np.array(lengths)


start = model.init(jax.random.key(SEED))
state = optimizer.init(start)
with course.watch("Training"):
    params, lengths = train(start, state)

# %% [markdown]
# ## Fifty new episodes
#
# One baseline pushes at random. The other pushes the way that the pole leans, as a person might.


# %%
def mean_length(policy):
    world, standing, total = carts(50), np.ones(50, bool), 0
    states, _ = world.reset(seed=SEED + 1)
    while standing.any():
        states, _, fell, timed_out, _ = world.step(np.asarray(policy(states), np.int32))
        total += standing.sum()
        standing &= ~(fell | timed_out)
    return total / 50


rng = np.random.default_rng(SEED)
result = {
    "at random": mean_length(lambda states: rng.integers(2, size=len(states))),
    "with the lean": mean_length(lambda states: states[:, 2] > 0),
    "DQN": mean_length(lambda states: np.argmax(q_values(params, states), axis=1)),
}
course.table("Mean steps before the fall, of at most 500", result, ".0f")
course.claim(
    result["DQN"] > 2 * max(result["at random"], result["with the lean"]),
    "It lasts over twice as long as either baseline.",
)

# %%
angle, spin = np.meshgrid(np.linspace(-0.2, 0.2, 60), np.linspace(-1.5, 1.5, 60))
q = np.asarray(q_values(params, np.stack([0 * angle, 0 * angle, angle, spin], axis=-1)))
with course.figure("Learning to balance", 2) as (left, right):
    left.scatter(*lengths.T, s=5)
    left.set(xlabel="step", ylabel="length of a training episode")
    lead = q[..., 1] - q[..., 0]
    right.contourf(angle, spin, lead, [-np.inf, 0, np.inf], colors=["C0", "C1"], alpha=0.4)
    right.set(xlabel="angle", ylabel="spin", title="push left (blue) or right (orange)")

# %% [markdown]
# The border slants: the network pushes to where the pole is *going*, which the second baseline
# ignores. DQN is famously unsteady, and its score can fall as well as rise. Try several seeds
# before you believe a change helped.
#
# ## Exercises
#
# 1. Take the targets from `params` instead of `slow`. Then shrink the buffer to 200 rows.
# 2. With a reward of 1 and this discount, what is the most that $Q$ can truly be? Does the network
#    overestimate it?
# 3. Move the targets into `learn`. Which readback is left, and what would it take to remove that
#    too?
#
# ## Source
#
# Mnih and others, *Human-level control through deep reinforcement learning*, 2015.
