# %% [markdown]
# # Which words tell a classifier what a text is about?
#
# A Transformer *encoder* turns each word into a vector $h_t$ that also depends on the words around
# it. For now it is a box, which lesson 13 opens. A classifier averages those vectors and applies
# one linear layer. Both steps are linear, so their order does not matter:
#
# $$\text{logits} = \Big(\frac{1}{T} \sum_t h_t\Big) W + b = \frac{1}{T} \sum_t \big(h_t W +
# b\big).$$
#
# The verdict is therefore exactly the mean of one *vote* from each place, and we can read the
# votes.
#
# The task is again the topic of a docstring of Python's standard library, by the Python Software
# Foundation.

# %%
import jax
import numpy as np
import optax

import nnjax
from nnjax import course, data
from nnjax.models import Encoder, TextClassifier

SEED = course.seed()
train, test = course.docstrings(SEED, with_topic=True)
tokenizer = data.WordTokenizer.train(train["text"], 3000)


def as_ids(part):
    tokens, mask = data.pad([tokenizer.encode(text)[:32] for text in part["text"]], 32)
    return {"tokens": tokens, "mask": mask, "topic": part["topic"]}


seen, held_out = as_ids(train), as_ids(test)
print(len(train["text"]), "docstrings to learn from, on:", ", ".join(course.TOPICS))

# %% [markdown]
# ## Training
#
# With so few texts, the model could learn each by one rare word. So in training we hide a random
# part of the words, by switching their mask off.

# %%
encoder = Encoder(vocab=tokenizer.vocab_size, width=32, depth=1, heads=2, context=32, hidden=64)
model = TextClassifier(encoder, classes=len(course.TOPICS))


def loss_fn(params, batch, key):
    kept = batch["mask"] & jax.random.bernoulli(key, 0.6, batch["mask"].shape)
    logits = model.apply(params, batch["tokens"], mask=kept)
    return nnjax.losses.cross_entropy(logits, batch["topic"])


first, key = jax.random.split(jax.random.key(SEED))
start, batches = jax.jit(model.init)(first), data.random_batches(**seen, batch=64, seed=SEED)
optimizer = optax.adam(optax.linear_schedule(3e-3, 0, 400))
with course.watch("Training"):
    run = nnjax.fit(loss_fn, start, optimizer, batches, steps=400, key=key, log_every=100)
logits = np.asarray(jax.jit(model.apply)(run.params, held_out["tokens"], mask=held_out["mask"]))

# %% [markdown]
# ## Against two baselines
#
# The model must beat always naming the most common topic. It is only honest to compare it also with
# *naive Bayes*, which only counts how often each topic used each word.

# %%
counts = np.full((tokenizer.vocab_size, model.classes), 0.2)
np.add.at(counts, (seen["tokens"], seen["topic"][:, None]), seen["mask"])
evidence = np.log(counts / counts.sum(axis=0))[held_out["tokens"]] * held_out["mask"][..., None]
guesses = {
    "the most common topic": np.bincount(seen["topic"]).argmax(),
    "naive Bayes": evidence.sum(axis=1).argmax(axis=1),
    "the encoder": logits.argmax(axis=1),
}
accuracy = {name: np.mean(guess == test["topic"]) for name, guess in guesses.items()}
course.table("Held-out accuracy", accuracy, ".1%")
course.claim(accuracy["the encoder"] > 2 * accuracy["the most common topic"], "It beats the first.")
course.claim(
    abs(accuracy["the encoder"] - accuracy["naive Bayes"]) < 0.08,
    "Counting words comes within a few points of it, above or below.",
)

# %% [markdown]
# That is usual. A topic is mostly a matter of vocabulary, and a couple of thousand texts cannot
# teach grammar. An encoder pulls ahead when it has first been trained on far more text without
# labels.
#
# ## Reading the votes

# %%
tokens = np.array([tokenizer.encode("Write the mail header to a socket or a tar archive")])
vectors = jax.jit(encoder.apply)(run.params["encoder"], tokens)[0]  # [time, width]
votes = np.asarray(vectors @ run.params["head"]["kernel"] + run.params["head"]["bias"])
verdict = jax.jit(model.apply)(run.params, tokens)[0]
course.claim(np.allclose(votes.mean(axis=0), verdict, atol=1e-2), "The verdict is the mean vote.")

confusion = np.zeros((model.classes, model.classes), int)
np.add.at(confusion, (test["topic"], guesses["the encoder"]), 1)
with course.figure("Mistakes and reasons", 2, height=3.4) as (left, right):
    course.plot_matrix(left, confusion, course.TOPICS, course.TOPICS, "d", title="held-out texts")
    left.set(xlabel="guessed", ylabel="true")
    words = tokenizer.decode(tokens[0]).split()
    course.plot_matrix(right, votes.T, course.TOPICS, words, title="votes in a mixed sentence")

# %% [markdown]
# A vote belongs to a place, not to a word alone: the encoder has already mixed in its neighbours.
#
# ## Exercises
#
# 1. Print ten held-out texts that it gets wrong. How many could you have placed?
# 2. Keep every word in training, and compare the last training loss and the held-out accuracy.
# 3. Shuffle the words of each held-out text. How much did the model care about order?
#
# ## Source
#
# Devlin, Chang, Lee and Toutanova, *BERT*, 2019. Iyyer and others, *Deep Unordered Composition
# Rivals Syntactic Methods for Text Classification*, 2015, hide words in the same way.
