# %% [markdown]
# # Can attention be computed without ever storing its scores?
#
# For $T$ tokens, attention makes $T \times T$ scores. At 32,768 tokens that is 4 GB for one head,
# and a GPU spends longer moving them than computing them. We would like to work through the keys a
# *tile* at a time, in the chip's small fast memory. The obstacle is the softmax. For one query with
# scores $s_j$,
#
# $$o = \frac{\sum_j e^{s_j - m} \, v_j}{\sum_j e^{s_j - m}}, \qquad m = \max_j s_j,$$
#
# where subtracting $m$ changes nothing but keeps $e^s$ from overflowing. And $m$ is not known until
# the last key has been seen.
#
# ## Online softmax
#
# Use the largest score *so far*, and correct when a larger one comes. Call the two sums $a$ and
# $\ell$. Since $e^{s - m'} = e^{s - m} e^{m - m'}$, one factor moves every old term to a new
# maximum $m'$:
#
# $$\ell' = \ell \, e^{m - m'} + \sum_{j \in \text{tile}} e^{s_j - m'}, \qquad
# a' = a \, e^{m - m'} + \sum_{j \in \text{tile}} e^{s_j - m'} v_j.$$
#
# At the end, $o = a / \ell$, exactly. The inputs here are random, and nothing is trained. This
# lesson needs jax 0.10 or newer.

# %%
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from nnjax import course, reference

SEED = course.seed()
rng = np.random.default_rng(SEED)


def online(scores, values):
    m, total, weighted = -np.inf, 0.0, 0.0
    for s, v in zip(np.split(scores, 8), np.split(values, 8), strict=True):
        new = max(m, s.max())
        shrink, p = np.exp(m - new), np.exp(s - new)
        m, total, weighted = new, total * shrink + p.sum(), weighted * shrink + p @ v
    return weighted / total


scores, values = rng.normal(1000, 3, 64), rng.normal(size=64)
with np.errstate(all="ignore"):
    careless = np.exp(scores) @ values / np.exp(scores).sum()
course.claim(np.isnan(careless), "Without the maximum, scores near 1,000 give NaN.")
course.claim(
    np.isclose(online(scores, values), reference.softmax(scores)[0] @ values),
    "One pass in tiles gives the softmax's answer.",
)

# %% [markdown]
# ## The kernel
#
# A Pallas *kernel* is a function that a GPU runs many times at once, one *program* for each point
# of a *grid*. It gets *references* to memory: indexing one loads, and assigning to one stores. Here
# a program owns one tile of queries and walks along the keys. The attention is causal, so it stops
# at its own tile, and skips half the work.

# %%
TILE = 64


def kernel(q_ref, k_ref, v_ref, out_ref):
    mine = pl.program_id(0)
    q = q_ref[...] / np.sqrt(q_ref.shape[-1])  # [TILE, d]
    rows = mine * TILE + jnp.arange(TILE)

    def visit(n, state):
        m, total, weighted = state
        keys = pl.ds(n * TILE, TILE)
        s = q @ k_ref[keys, :].T  # [TILE, TILE]: the only scores that ever exist
        s = jnp.where(rows[:, None] >= n * TILE + jnp.arange(TILE), s, -jnp.inf)
        new = jnp.maximum(m, s.max(axis=1))
        shrink, p = jnp.exp(m - new), jnp.exp(s - new[:, None])
        return new, total * shrink + p.sum(axis=1), weighted * shrink[:, None] + p @ v_ref[keys, :]

    empty = jnp.full(TILE, -jnp.inf), jnp.zeros(TILE), jnp.zeros(q.shape)
    _, total, weighted = jax.lax.fori_loop(0, mine + 1, visit, empty)
    out_ref[...] = weighted / total[:, None]


@jax.jit
def tiled(q, k, v):  # each [time, d], with time a multiple of TILE
    one_tile = pl.BlockSpec((TILE, q.shape[1]), lambda n: (n, 0))
    everything = pl.BlockSpec(k.shape, lambda n: (0, 0))
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid=(len(q) // TILE,),
        in_specs=[one_tile, everything, everything],
        out_specs=one_tile,
        interpret=True,  # run the programs in turn, as ordinary JAX, on any machine
    )(q, k, v)


@jax.jit
def plain(q, k, v):
    s = jnp.where(jnp.tri(len(q), dtype=bool), q @ k.T / np.sqrt(q.shape[1]), -jnp.inf)
    return jax.nn.softmax(s) @ v


# %% [markdown]
# ## Check it
#
# The oracle is NumPy in 64 bits. We try one tile and several, and scores large enough to overflow.

# %%
CASES = {"one tile": (64, 1), "five tiles": (320, 1), "huge scores": (256, 100)}
errors = {}
with course.watch("Checking"), jax.default_matmul_precision("highest"):
    for name, (time, scale) in CASES.items():
        q, k, v = rng.normal(size=(3, time, 32)).astype(np.float32)
        truth, _ = reference.attention(*(x[None, :, None] for x in (scale * q, k, v)), causal=True)
        found = jax.device_get(tiled(*jax.device_put((scale * q, k, v))))
        errors[name] = np.abs(found - truth[0, :, 0]).max()
course.table("Largest error", errors, ".0e")
course.claim(all(error < 1e-3 for error in errors.values()), "The kernel computes attention.")

# %% [markdown]
# ## What it saves
#
# The compiler can say how much scratch memory a program needs, without running it.


# %%
def megabytes(function, time):
    x = jax.ShapeDtypeStruct((time, 32), np.float32)
    return function.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes / 1e6


TIMES = [512, 2048, 8192, 32768]
memory = {f.__name__: list(map(partial(megabytes, f), TIMES)) for f in (plain, tiled)}
course.table("Scratch megabytes at 32,768 tokens", {n: x[-1] for n, x in memory.items()}, ",.2f")
course.claim(memory["tiled"][-1] < memory["plain"][-1] / 100, "It needs under a hundredth as much.")

with course.figure("Tiled attention", 2) as (left, right):
    for name, sizes in memory.items():
        left.semilogy([f"{time:,}" for time in TIMES], sizes, marker="o", label=name)
    left.set(xlabel="tokens", ylabel="scratch megabytes")
    left.legend()
    visits = np.kron(np.tri(6), np.ones((16, 16))) + np.tri(96)
    course.plot_matrix(right, visits, title="needed (dark), masked (light), skipped (white)")
    right.set(xlabel="keys", ylabel="queries", aspect="equal")

# %% [markdown]
# The interpreter checks the arithmetic, and says nothing about speed, nor about races between
# programs that a GPU would run at once. The kernels behind `nnjax.ops.attention` add the backward
# pass, padding, ragged lengths and shared heads to this same loop.
#
# ## Exercises
#
# 1. Leave out `shrink`. Which of the three cases still passes, and what does that say about tests?
# 2. Let each query see only the last 128 keys. Skip the tiles that it cannot see, and beware of a
#    row whose scores in a tile are all $-\infty$.
# 3. Also store $m + \log \ell$ for each query. Show that a backward pass can rebuild any tile of
#    probabilities from that, $q$ and $k$.
#
# ## Source
#
# Milakov and Gimelshein, *Online normalizer calculation for softmax*, 2018. Dao and others,
# *FlashAttention*, 2022.
