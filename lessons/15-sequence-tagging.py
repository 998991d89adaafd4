# %% [markdown]
# # Why label a sequence as a whole, and not place by place?
#
# Put the spaces back into `openthefile`. Chinese and Thai pose this problem for real. One way is to
# tag each letter: it **B**egins a word, is in the **M**iddle, **E**nds it, or is a **S**ingle. A
# network can score each tag at each place, but the best tags, taken one by one, may make no sense
# together: B cannot follow B.
#
# A *conditional random field* (CRF) scores a whole path $y$. It adds the network's *emissions* $e$
# and a learned *transition* $A$ for each pair of neighbours, and normalises over all paths:
#
# $$s(y) = \sum_t e_{t, y_t} + \sum_t A_{y_{t-1}, y_t}, \qquad
# p(y) = \frac{e^{s(y)}}{\sum_{y'} e^{s(y')}}.$$
#
# The text is the docstrings of Python's standard library, by the Python Software Foundation.

# %%
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax

import nnjax
from nnjax import course, data
from nnjax.algorithms import CRF
from nnjax.layers import Embedding

SEED = course.seed()
train, test = course.docstrings(SEED, with_topic=True)
TAGS, LONGEST = "BMES", 32


def tagged(texts):
    """Each text's first words, run together, and the tag of each letter."""
    letters, tags = [], []
    for text in texts:
        words = re.findall("[a-z]+", text.lower())
        words = [w for n, w in enumerate(words[:12]) if len("".join(words[: n + 1])) <= LONGEST]
        path = "".join("B" + "M" * (len(w) - 2) + "E" if w[1:] else "S" for w in words)
        letters.append([ord(c) - ord("a") + 1 for c in "".join(words)])
        tags.append(list(map(TAGS.index, path)))
    ids, mask = data.pad(letters, LONGEST)
    return {"letters": ids, "tags": data.pad(tags, LONGEST)[0], "mask": mask}


seen, held_out = tagged(train["text"]), tagged(test["text"])

# %% [markdown]
# ## Summing over every path
#
# There are $4^{32}$ paths. But a path's future depends only on its last tag, so it is enough to
# carry four numbers: the total over all ways to reach each tag. That is the *forward algorithm*.
# With a maximum in place of the sum it is *Viterbi's*, which finds the best path. The last row of
# the transitions is for starting, and the last column for ending.


# %%
def log_total(e, a):
    totals = a[-1, :-1] + e[0]
    for scores in e[1:]:
        totals = np.logaddexp.reduce(totals[:, None] + a[:-1, :-1], axis=0) + scores
    return np.logaddexp.reduce(totals + a[:-1, -1])


def score(e, a, path):
    return e[range(len(e)), path].sum() + a[(-1, *path), (*path, -1)].sum()


rng, toy = np.random.default_rng(SEED), CRF(4)
e, toy.transitions = rng.normal(size=(5, 4)), rng.normal(size=(5, 5))
paths = {path: score(e, toy.transitions, path) for path in itertools.product(range(4), repeat=5)}
total, best = log_total(e, toy.transitions), max(paths, key=paths.get)
course.claim(
    np.isclose(total, np.logaddexp.reduce(list(paths.values()))), "It sums all 1,024 paths."
)
course.claim(
    tuple(toy.viterbi([e])[0]) == best
    and np.isclose(toy.log_likelihood([e], [best]), paths[best] - total),
    "nnjax's CRF agrees on the best path and on its probability.",
)

# %% [markdown]
# ## Training across the boundary
#
# The network sees a window of five letters, on the device. The CRF runs on the host, in NumPy. So
# every step **reads the emissions back**, and sends their gradient up again; `jax.vjp` carries it
# on through the network, as `backward` did in the first lesson. The baseline is the same network,
# trained to guess each tag alone.

# %%
table, dense = Embedding(27, 16), nnjax.models.MLP((5 * 16, 128, 4), "relu")
first, second = jax.random.split(jax.random.key(SEED))
start = {"table": table.init(first), "dense": dense.init(second)}
STEPS, batches = 600, data.random_batches(**seen, batch=32, seed=SEED)
optimizer = optax.adam(optax.linear_schedule(0.02, 0, STEPS))


@jax.jit
def emit(params, letters):  # [batch, time] -> [batch, time, tags]
    x = table.apply(params["table"], jnp.pad(letters, [(0, 0), (2, 2)]))
    return dense.apply(params["dense"], jnp.dstack([x[:, n : n + LONGEST] for n in range(5)]))


@jax.jit
def learn(params, state, letters, slopes):
    _, backward = jax.vjp(lambda params: emit(params, letters), params)
    updates, state = optimizer.update(backward(slopes)[0], state)
    return optax.apply_updates(params, updates), state


def alone(params, batch, key):
    logits = emit(params, batch["letters"])
    return nnjax.losses.cross_entropy(logits, batch["tags"], mask=batch["mask"])


crf, params, state = CRF(4), start, optimizer.init(start)
with course.watch("Training with the CRF"):
    for batch in map(batches, range(STEPS)):
        letters = jax.device_put(batch["letters"])
        emissions = jax.device_get(emit(params, letters))
        _, slopes, transition_slopes = crf.gradients(emissions, batch["tags"], batch["mask"])
        crf.transitions -= 0.1 * transition_slopes
        params, state = learn(params, state, letters, jax.device_put(np.float32(slopes)))
with course.watch("Training place by place"):
    baseline = nnjax.fit(alone, start, optimizer, batches, steps=STEPS, log_every=STEPS)

# %% [markdown]
# ## Whole words
#
# A word counts as found if all its tags are right.

# %%
emissions, mask = np.asarray(emit(params, held_out["letters"])), held_out["mask"]
found = {
    "place by place": np.argmax(emit(baseline.params, held_out["letters"]), axis=-1),
    "CRF": crf.viterbi(emissions, mask),
}


def as_text(tags):
    return [" " + "".join(TAGS[t] for t in row[real]) for row, real in zip(tags, mask, strict=True)]


def words_in(tags):
    return {word.span() for word in re.finditer("BM*E|S", "".join(as_text(tags)))}


truth = words_in(held_out["tags"])
recall = {name: len(words_in(tags) & truth) / len(truth) for name, tags in found.items()}
senseless = {
    name: np.mean([not re.fullmatch(" (BM*E|S)*", row) for row in as_text(tags)])
    for name, tags in found.items()
}
course.table("Held-out words found", recall, ".1%")
course.table("Texts whose tags make no sense", senseless, ".1%")
course.claim(recall["CRF"] > recall["place by place"] + 0.02, "The CRF finds more words.")
course.claim(
    senseless["CRF"] < senseless["place by place"] / 5, "It has learned the tags' grammar."
)

# %%
row = mask.sum(axis=1).argmax()
text = [chr(ord("a") - 1 + id) for id in held_out["letters"][row, mask[row]]]
print("".join(c + " " * (TAGS[t] in "ES") for c, t in zip(text, found["CRF"][row], strict=False)))
with course.figure("Learned transitions", height=2.4) as axes:
    course.plot_matrix(axes, crf.transitions, [*TAGS, "start"], [*TAGS, "end"], ".1f")
    axes.set(xlabel="to", ylabel="from")
with course.figure("Each tag's probability over all paths", height=1.6) as axes:
    course.plot_matrix(axes, crf.marginals(emissions, mask)[row, mask[row]].T, TAGS, text)

# %% [markdown]
# ## Exercises
#
# 1. Forbid the impossible transitions by setting them to `-np.inf`, and decode the *baseline's*
#    emissions with Viterbi. How much of the gap is decoding, and how much training?
# 2. Widen the window to nine letters. Does the CRF matter more, or less?
# 3. Write `log_total` with `jax.lax.scan`, let `jax.grad` do the rest, and count the readbacks.
#
# ## Source
#
# Lafferty, McCallum and Pereira, *Conditional Random Fields*, 2001. Collobert and others, *Natural
# Language Processing (Almost) from Scratch*, 2011.
