# %% [markdown]
# # Can a search find a text that shares no word with the query?
#
# Keyword search cannot. A *dual encoder* maps queries and documents to unit vectors, so that a
# match lies near, and search is then a matrix product. To train it, take a batch of $n$ matching
# pairs and all their cosines $s_{ij}$. Each query should pick its own document out of the batch:
#
# $$L = -\frac{1}{n} \sum_i \log \frac{e^{s_{ii} / \tau}}{\sum_j e^{s_{ij} / \tau}},$$
#
# and each document its own query. This is *InfoNCE*. The other pairs serve as wrong answers, for
# free; the *temperature* $\tau$ stretches the cosines, which lie between -1 and 1.
#
# A query is the name of a function in Python's standard library, and its document is its docstring,
# by the Python Software Foundation.

# %%
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax

import nnjax
from nnjax import course, data
from nnjax.models import DualEncoder, Encoder

SEED = course.seed()
train, test = course.docstrings(SEED)


def as_words(name):
    return re.sub("([a-z])([A-Z])", r"\1 \2", name).replace("_", " ").strip()


tokenizer = data.WordTokenizer.train([*map(as_words, train["name"]), *train["text"]], 4000)


def as_ids(part):
    names = [[id for id in tokenizer.encode(as_words(name)) if id][:4] for name in part["name"]]
    texts = [[id for id in tokenizer.encode(text) if id][:20] for text in part["text"]]
    (queries, query_mask), (documents, document_mask) = data.pad(names, 4), data.pad(texts, 20)
    columns = {"queries": queries, "query_mask": query_mask}
    return columns | {"documents": documents, "document_mask": document_mask}


seen, held_out = as_ids(train), as_ids(test)

# %% [markdown]
# ## Training
#
# One encoder serves both sides, so a word starts out near itself. Hiding some of each document's
# words makes the model look past the one that gives the name away. In `nnjax lab`, the callback
# `course.live` shows the diagonal of eight held-out pairs coming out.

# %%
encoder = Encoder(vocab=tokenizer.vocab_size, width=64, depth=1, heads=2, context=20, hidden=64)
model = DualEncoder(encoder)
compare = jax.jit(model.apply)
TEMPERATURE = course.setting("temperature", 0.1, low=0.01, high=1.0)
STEPS = course.setting("steps", 400, low=40, high=2000)


def loss_fn(params, batch, key):
    kept = batch["document_mask"] & jax.random.bernoulli(key, 0.7, batch["document_mask"].shape)
    cosines = model.apply(params, **batch | {"document_mask": kept})  # [queries, documents]
    logits = cosines / TEMPERATURE
    by_query, by_document = jax.nn.log_softmax(logits, axis=1), jax.nn.log_softmax(logits, axis=0)
    return -jnp.mean(jnp.diag(by_query + by_document)) / 2  # packaged as nnjax.losses.info_nce


def draw(params, axes, rows=None):
    rows = np.flatnonzero(held_out["query_mask"][:, 1])[:8] if rows is None else rows
    cosines = compare(params, **{name: x[rows] for name, x in held_out.items()})
    names, texts = test["name"][rows], [text[:36] for text in test["text"][rows]]
    course.plot_matrix(axes, jax.device_get(cosines).T, texts, names, ".1f")


first, key = jax.random.split(jax.random.key(SEED))
useful = {name: x[seen["query_mask"][:, 0]] for name, x in seen.items()}
start, batches = jax.jit(model.init)(first), data.random_batches(**useful, batch=128, seed=SEED)
optimizer = optax.adam(optax.linear_schedule(3e-3, 0, STEPS))
logging = {"log_every": STEPS // 40, "callback": course.live(draw)}
with course.watch("Training"):
    run = nnjax.fit(loss_fn, start, optimizer, batches, steps=STEPS, key=key, **logging)

# %% [markdown]
# ## Searching, on either side of the boundary
#
# We search all the held-out docstrings. The host can do it after **one readback of all the
# vectors**. The device can do it too, and send back only the winners.

# %%
embed = jax.jit(model.embed, static_argnums=2)
queries = embed(run.params, held_out["queries"], "query", mask=held_out["query_mask"])
documents = embed(run.params, held_out["documents"], "document", mask=held_out["document_mask"])

with course.watch("On the host"):
    on_host = jax.device_get((queries, documents))
    best, _ = nnjax.algorithms.search(*on_host, 10)
with course.watch("On the device"):
    device_best, _ = jax.device_get(
        jax.jit(nnjax.ops.search, static_argnums=2)(queries, documents, 10)
    )
course.claim(np.allclose(best, device_best, atol=1e-4), "Both find the same ten best scores.")

# %% [markdown]
# ## Against keywords
#
# The baseline is TF-IDF: a text is its word counts, with rare words weighted up. It reads the same
# words as the encoder. We also try the sum of the two scores.


# %%
def counts(ids, mask):
    total = np.zeros((len(ids), tokenizer.vocab_size), np.float32)
    np.add.at(total, (np.arange(len(ids))[:, None], ids), mask)
    return total


def unit(x):
    return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-9)


asked = counts(held_out["queries"], held_out["query_mask"])
offered = counts(held_out["documents"], held_out["document_mask"])
rarity = np.log(len(offered) / (1 + (offered > 0).sum(axis=0)))
scores = {"keywords": unit(asked * rarity) @ unit(offered * rarity).T}
scores["dual encoder"] = on_host[0] @ on_host[1].T
scores["both"] = scores["keywords"] + scores["dual encoder"]

known, shared = asked.any(axis=1), (asked * offered).any(axis=1)
groups = {"a word in common": shared, "no word in common": known & ~shared, "all": known}
ties = np.random.default_rng(SEED).uniform(0, 1e-6, len(offered))  # broken by chance
ranks = {n: np.sum(s + ties > np.diag(s + ties)[:, None], axis=1) for n, s in scores.items()}
found = {g: {n: np.mean(r[rows] < 10) for n, r in ranks.items()} for g, rows in groups.items()}
for group, rows in groups.items():
    course.table(
        f"In the first 10 of {len(offered):,}: {group} ({rows.sum()} queries)", found[group], ".0%"
    )
hard = found["no word in common"]
course.claim(hard["dual encoder"] > hard["keywords"] + 0.1, "It finds texts that keywords cannot.")
course.claim(
    found["all"]["both"] > found["all"]["keywords"], "Together they beat keywords overall."
)

# %%
hits = np.flatnonzero(groups["no word in common"] & (ranks["dual encoder"] < 3))[:8]
with course.figure("Cosines of some matches found with no word in common", height=3.6) as axes:
    draw(run.params, axes, hits)

# %% [markdown]
# These are its successes; the table has the rate. Where a word *is* shared, keywords are hard to
# beat with so little training, which is why real search engines use both. For a model trained on a
# billion pairs, see `nnjax.EmbeddingSession`.
#
# ## Exercises
#
# 1. Embed a query of your own, and print the five nearest docstrings.
# 2. Try temperatures of 1 and 0.01. With 1, what is the least loss that a batch of 128 allows?
# 3. Two functions in one batch may both be called `close`. What does the loss ask for then? Mend
#    it.
#
# ## Source
#
# Van den Oord, Li and Vinyals, *Representation Learning with Contrastive Predictive Coding*, 2018.
# Karpukhin and others, *Dense Passage Retrieval for Open-Domain Question Answering*, 2020.
