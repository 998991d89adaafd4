# %% [markdown]
# # Can a word's meaning be learned from its neighbours alone?
#
# Words that mean alike are used alike. *Skip-gram* turns that into a game: given a word $w$, tell a
# word $c$ that really stood near it from $k$ words $n_i$ drawn at random. Each word has a vector
# $v$ for when it is given, and a vector $u$ for when it is a candidate. The loss is
#
# $$-\log \sigma(u_c \cdot v_w) - \sum_{i=1}^{k} \log \sigma(-u_{n_i} \cdot v_w),$$
#
# where the sigmoid $\sigma$ turns a score into a probability. This *negative sampling* looks at
# $k + 1$ words, where a softmax would look at all of them. Two words with the same neighbours are
# pulled towards the same $u$, and so towards each other.
#
# The text is the docstrings of Python's standard library, by the Python Software Foundation.

# %%
import jax
import jax.numpy as jnp
import numpy as np
import optax

import nnjax
from nnjax import course, data

SEED = course.seed()
train, test = course.docstrings(SEED)
tokenizer = data.WordTokenizer.train(train["text"], 2000)


def games(part, batch):
    """Each row is a word and six candidates, of which the first is its true neighbour."""
    sentences = [[id for id in tokenizer.encode(text) if id] for text in part["text"]]
    return data.skip_grams(sentences, batch=batch, window=3, negatives=5, seed=SEED)


batches = games(train, 1024)
for word, candidates in list(zip(*batches(0).values(), strict=True))[:3]:
    print(f"{tokenizer.words[word]:>12}:", tokenizer.decode(candidates))

# %% [markdown]
# ## The model is two tables

# %%
model = nnjax.models.SkipGram(tokenizer.vocab_size, width=32)
start = model.init(jax.random.key(SEED))


def scores(params, batch):
    v = params["words"]["embedding"][batch["words"]]  # [batch, width]
    u = params["contexts"]["embedding"][batch["contexts"]]  # [batch, 6, width]
    return jnp.sum(v[:, None] * u, axis=-1)


def loss_fn(params, batch, key):
    found = scores(params, batch)
    return -jnp.mean(
        jax.nn.log_sigmoid(found[:, 0]) + jax.nn.log_sigmoid(-found[:, 1:]).sum(axis=1)
    )


optimizer = optax.adam(optax.linear_schedule(0.02, 0, 1200))
with course.watch("Training"):
    run = nnjax.fit(loss_fn, start, optimizer, batches, steps=1200, log_every=50)

# %% [markdown]
# ## Does it know who belongs with whom?
#
# We play the game on held-out docstrings. A blind guess wins one in six. A fairer baseline ignores
# the given word, and picks the candidate that was most often true in training.

# %%
held_out = games(test, 20_000)(0)
found = np.asarray(scores(run.params, held_out))
packaged = nnjax.losses.negative_sampling(model.apply(run.params, **held_out))
course.claim(np.isclose(packaged, loss_fn(run.params, held_out, None)), "nnjax's loss is ours.")

seen = np.concatenate([batches(step)["contexts"] for step in range(200)])
true, drawn = (np.bincount(x.ravel(), minlength=model.vocab) + 1 for x in (seen[:, 0], seen))


def wins(found):
    return np.mean(found[:, 0] > found[:, 1:].max(axis=1))


won = {"word counts alone": wins((true / drawn)[held_out["contexts"]]), "skip-gram": wins(found)}
course.table("Held-out games won", won, ".1%")
course.claim(
    won["skip-gram"] > 1.5 * won["word counts alone"], "The vectors know more than counts."
)

# %% [markdown]
# ## Neighbourhoods
#
# The game was only a means. What we keep is $v$, and we compare words by the angle between them.

# %%
vectors = np.asarray(run.params["words"]["embedding"])
vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
ASKED = ["directory", "socket", "integer", "exception", "thread"]
_, nearest = nnjax.algorithms.search(vectors[tokenizer.encode(" ".join(ASKED))], vectors, 5)
for word, *others in nearest:
    print(f"{tokenizer.words[word]:>12}:", tokenizer.decode(others))

with course.figure("Five words and their nearest", 2, height=4.2) as (left, right):
    course.plot_curves(left, {"skip-gram": run.history})
    shown = nearest[:, :4].ravel()
    names = [tokenizer.words[id] for id in shown]
    course.plot_matrix(right, vectors[shown] @ vectors[shown].T, names, title="cosine similarity")
    right.set_xticks(range(len(names)), names, rotation=90)

# %% [markdown]
# Nobody told the model what a directory is. Its neighbours are *related*, though, and not always
# alike: opposites keep the same company too.
#
# ## Exercises
#
# 1. Look up the nearest words to "true", "read" and "left". What can this method not tell apart?
# 2. Train with `window=1` and with `window=10`. Which finds words of one kind, and which of one
#    topic?
# 3. Try `reader - read + write`. These docstrings hold about 150,000 words, and the paper
#    used billions. Do analogies work yet?
#
# ## Source
#
# Mikolov, Sutskever, Chen, Corrado and Dean, *Distributed Representations of Words and Phrases and
# their Compositionality*, 2013.
