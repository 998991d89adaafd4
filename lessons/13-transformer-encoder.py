# %% [markdown]
# # How does a letter find out about its neighbours?
#
# By *attention*. Each place in a sequence makes three vectors: a query $q$ (what I look for), a key
# $k$ (what I offer) and a value $v$ (what I pass on). A place takes an average of all values,
# weighted by how well their keys match its query:
#
# $$\mathrm{attention}(Q, K, V) = \mathrm{softmax}\Big(\frac{Q K^\top}{\sqrt{d}}\Big) V.$$
#
# Dividing by the root of the vectors' length $d$ keeps the softmax from starting out sure of
# itself. Several *heads* do this side by side, each free to look elsewhere. Notice what is missing:
# nothing in the formula knows the *order* of the places. That has to be added to the input.
#
# The task is BERT's in small: guess a hidden letter. The words are from Carnegie Mellon
# University's pronouncing dictionary, and many are surnames.

# %%
import jax
import jax.numpy as jnp
import numpy as np
import optax

import nnjax
from nnjax import course, data, ops
from nnjax.layers import Embedding, FeedForward, LayerNorm, Linear

SEED = course.seed()
train, test = course.pronunciations(SEED)
LETTERS = "abcdefghijklmnopqrstuvwxyz_."  # a hidden letter, and the end of the word


def puzzles(words, places):
    tokens, mask = data.pad([[LETTERS.index(c) for c in word + "."] for word in words], 9)
    answer = tokens[np.arange(len(words)), places]
    tokens[np.arange(len(words)), places] = LETTERS.index("_")
    return {"tokens": tokens, "mask": mask, "place": np.array(places), "answer": answer}


rng = np.random.default_rng(SEED)
seen, held_out = (
    puzzles(p["word"], rng.integers(list(map(len, p["word"])))) for p in (train, test)
)

# %% [markdown]
# ## An encoder, by hand
#
# Attention moves information between places, and a small dense network then works on each place
# alone. Each *adds* its result to the running vector, so gradients have a short way back, and each
# reads that vector through a *norm*, which keeps its size steady.

# %%
WIDTH, HEADS, DEPTH = 48, 4, 2
norm, qkv, out = LayerNorm(WIDTH), Linear(WIDTH, 3 * WIDTH), Linear(WIDTH, WIDTH)
dense, head = FeedForward(WIDTH, 2 * WIDTH), Linear(WIDTH, 26)
letters, places = Embedding(len(LETTERS), WIDTH), Embedding(9, WIDTH)


def attend(params, x, mask):  # x: [batch, time, width]
    q, k, v = jnp.split(qkv.apply(params["qkv"], x), 3, axis=-1)
    q, k, v = (ops.split_heads(part, HEADS) for part in (q, k, v))  # [batch, heads, time, d]
    scores = ops.batched_matmul(q, k.mT) / np.sqrt(q.shape[-1])  # [batch, heads, time, time]
    weights = ops.softmax(scores, mask[:, None, None])  # nobody looks at padding
    return out.apply(params["out"], ops.merge_heads(ops.batched_matmul(weights, v))), weights


def guess(params, batch):
    x = letters.apply(params["letters"], batch["tokens"]) + params["places"]["embedding"]
    looks = []
    for block in params["blocks"]:
        news, weights = attend(block, norm.apply(block["norm_1"], x), batch["mask"])
        x = x + news
        x = x + dense.apply(block["dense"], norm.apply(block["norm_2"], x))
        looks.append(weights)
    return head.apply(params["head"], x[jnp.arange(len(x)), batch["place"]]), looks


@jax.jit
def init(key):
    keys = iter(jax.random.split(key, 3 + 5 * DEPTH))

    def fresh(**layers):
        return {name: layer.init(next(keys)) for name, layer in layers.items()}

    blocks = [fresh(norm_1=norm, qkv=qkv, out=out, norm_2=norm, dense=dense) for _ in range(DEPTH)]
    return fresh(letters=letters, places=places, head=head) | {"blocks": blocks}


# %% [markdown]
# ## With and without order
#
# The baseline is the same network with its position vectors frozen at zero. It still sees every
# letter of the word, as a heap.


# %%
def loss_fn(params, batch, key):
    return nnjax.losses.cross_entropy(guess(params, batch)[0], batch["answer"])


def fit(params, **options):
    optimizer = optax.adam(nnjax.training.make_schedule("linear", 0.01, 600, warmup=30))
    batches = data.random_batches(**seen, batch=128, seed=SEED)
    return nnjax.fit(loss_fn, params, optimizer, batches, steps=600, log_every=20, **options)


start = init(jax.random.key(SEED))
blind = start | {"places": {"embedding": np.zeros((9, WIDTH), np.float32)}}
with course.watch("Training"):
    runs = {"no positions": fit(blind, frozen=["places/*"]), "positions": fit(start)}

guesses = {"the most common letter": np.bincount(seen["answer"]).argmax()}
guesses |= {n: np.argmax(jax.jit(guess)(run.params, held_out)[0], 1) for n, run in runs.items()}
accuracy = {name: np.mean(x == held_out["answer"]) for name, x in guesses.items()}
course.table("Hidden letters guessed in held-out words", accuracy, ".1%")
course.claim(accuracy["positions"] > 1.5 * accuracy["no positions"], "Order is worth half again.")

# %%
anagrams = puzzles(["listen", "silent"], [3, 5])  # both hide the t
for name, run in runs.items():
    first, second = np.asarray(jax.jit(guess)(run.params, anagrams)[0])
    same = np.allclose(first, second, atol=1e-2)
    verb = "cannot" if name == "no positions" else "can"
    course.claim(same == (verb == "cannot"), f"With {name}, it {verb} tell lis_en from silen_.")

# %% [markdown]
# ## Where the heads look
#
# Each map is one head of the first block, averaged over the held-out words of eight letters. A row
# is the hidden letter's place; a dark cell is a place that it takes from.

# %%
looks = np.asarray(jax.jit(guess)(runs["positions"].params, held_out)[1][0])
with course.figure("Training", height=2.6) as axes:
    course.plot_curves(axes, {name: run.history for name, run in runs.items()})
with course.figure("Attention from the hidden letter", HEADS, height=2.6) as panels:
    for n, axes in enumerate(panels):
        rows = [held_out["mask"].all(axis=1) & (held_out["place"] == place) for place in range(8)]
        means = [looks[chosen, n, place].mean(axis=0) for place, chosen in enumerate(rows)]
        course.plot_matrix(axes, means, "12345678", "12345678.", title=f"head {n + 1}")

# %% [markdown]
# A stripe beside the diagonal is a head that has learned "the letter before me" or "the letter
# after me". Nobody built that in, as we did for the convolution. `nnjax.models.Encoder` is the
# packaged form, and `ops.attention` does the scores, the softmax and the average in one call.
#
# ## Exercises
#
# 1. Print the five best guesses for `qu_et`, `walk_ng` and a word of your own.
# 2. Train with one head of the same total width. Can it look both ways at once?
# 3. Drop the mask from the softmax, and pad with another letter at test time. What happens?
#
# ## Source
#
# Vaswani and others, *Attention Is All You Need*, 2017. Devlin, Chang, Lee and Toutanova, *BERT*,
# 2019.
