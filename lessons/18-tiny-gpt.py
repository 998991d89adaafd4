# %% [markdown]
# # How does guessing the next letter become writing?
#
# The probability of any text is a product of guesses, each made from what came before:
#
# $$p(x) = \prod_t p(x_t \mid x_1, \dots, x_{t-1}).$$
#
# A GPT is the encoder of lesson 13 with one change: a *causal mask* keeps each place from looking
# ahead. One pass over a window then makes a guess at every place, and all of them can be graded at
# once. To write, draw a letter from the last guess, append it, and repeat.
#
# The loss is minus the logarithm of the right letter's probability. Divided by $\ln 2$ it is in
# *bits*: what it would cost to store the text with the model's help.
#
# The text is Python's language reference, by the Python Software Foundation.

# %%
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np

import nnjax
from nnjax import course, data, ops

SEED = course.seed()
train, test = course.python_reference()
tokenizer = data.CharTokenizer.train(train + test)
ids, test_ids = tokenizer.encode(train), tokenizer.encode(test)

DEPTH = course.setting("depth", 2, low=1, high=4)
model = nnjax.models.Decoder.llama(
    vocab=tokenizer.vocab_size, width=64, depth=DEPTH, heads=2, context=48, tied_head=False
)
start = jax.jit(model.init)(jax.random.key(SEED))
print(nnjax.models.summary(model))

# %% [markdown]
# ## The whole model
#
# These lines are all that `Decoder.apply` computes, on the weights listed above; each weight under
# `blocks` is a stack, with one slice for each block. It is the design of Llama. Its dense layer is
# the gate of lesson 2. In place of position vectors, it *rotates* each query and key by an angle
# that grows with its place, so that their product depends on how far apart they are.


# %%
def norm(params, x):
    return (
        params["scale"] * x / jnp.sqrt(jnp.mean(x**2, axis=-1, keepdims=True) + model.norm_epsilon)
    )


def rotate(x):  # [batch, heads, time, d]
    (a, b), half = jnp.split(x, 2, axis=-1), x.shape[-1] // 2
    angles = jnp.arange(x.shape[-2])[:, None] * model.rope_theta ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def attend(params, x):
    parts = jnp.split(x @ params["qkv"]["kernel"], 3, axis=-1)
    q, k, v = (ops.split_heads(part, model.heads) for part in parts)
    scores = rotate(q) @ rotate(k).mT / np.sqrt(q.shape[-1])
    weights = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -jnp.inf))  # causal
    return ops.merge_heads(weights @ v) @ params["out"]["kernel"], weights


def think(params, x):
    gate, value = x @ params["gate"]["kernel"], x @ params["up"]["kernel"]
    return (jax.nn.silu(gate) * value) @ params["down"]["kernel"]


@jax.jit
def gpt(params, tokens):  # [batch, time] -> logits [batch, time, vocab]
    x, looks = params["tokens"]["embedding"][tokens], []
    for n in range(model.depth):
        block = jax.tree.map(lambda stack, n=n: stack[n], params["blocks"])
        news, weights = attend(block["attention"], norm(block["attention_norm"], x))
        x = x + news
        x = x + think(block["feed_forward"], norm(block["feed_forward_norm"], x))
        looks.append(weights)
    return norm(params["final_norm"], x) @ params["head"]["kernel"], looks


# %% [markdown]
# ## Training
#
# We train the packaged model, which has faster kernels, and check ours against it afterwards. Each
# window is both input and answer, one place apart. At every logging point a callback keeps a copy
# of the weights, on the device, so that we can hear it learn. In `nnjax lab`, `course.live` lets
# it speak as it goes.


# %%
def loss_fn(params, windows, key):
    return nnjax.losses.cross_entropy(model.apply(params, windows[:, :-1]), windows[:, 1:])


def keep(run):
    snapshots[run.step] = copy(run.params)


def sample(params):
    options = {"max_tokens": 70, "temperature": 0.7, "seed": SEED}
    return "The " + "".join(nnjax.decoding.stream_text(model, params, tokenizer, "The ", **options))


STEPS = course.setting("steps", 600, low=150, high=3000)
RATE = course.setting("learning_rate", 0.02, low=0.001, high=0.2)
snapshots, copy = {}, jax.jit(lambda params: jax.tree.map(jnp.copy, params))
rate = nnjax.training.make_schedule("trapezoid", RATE, STEPS, warmup=10)
optimizer = nnjax.training.make_optimizer("muon", rate)
windows = data.random_windows(ids, batch=16, context=model.context, seed=SEED)
logging = {"log_every": 30, "callback": [keep, course.live(sample, 0)]}
with course.watch("Training"):
    run = nnjax.fit(loss_fn, start, optimizer, windows, steps=STEPS, **logging)

for step in (1, 30, 120, STEPS):
    print(f"step {step:>3}:", ascii(sample(snapshots[step]))[:88])

# %% [markdown]
# ## Is it more than counting?
#
# An *n-gram* model looks up how often each letter followed the last $n - 1$ in the training text.
# We add a little to every count, so that nothing is impossible.


# %%
def counted_bits(n):
    def grams(text, n):
        return (text[t : t + n] for t in range(len(text) - n + 1))

    whole, before = Counter(grams(train, n)), Counter(grams(train, n - 1))
    chances = [(whole[g] + 0.01) / (before[g[:-1]] + 0.01 * model.vocab) for g in grams(test, n)]
    return -np.mean(np.log2(chances))


held_out = data.consecutive_windows(test_ids, batch=128, context=model.context)
loss = nnjax.training.evaluate(nnjax.losses.next_token_loss(model), run.params, held_out)
bits = {f"{n}-gram": counted_bits(n) for n in (1, 2, 3, 4, 5, 6)} | {"GPT": loss / np.log(2)}
course.table("Held-out bits a character", bits, ".2f")
course.claim(bits["GPT"] < bits["3-gram"] - 0.3, "The GPT is well ahead of the 3-gram baseline.")

# %%
SHOWN = "the class of the clause"
tokens = np.array([tokenizer.encode(SHOWN), tokenizer.encode(SHOWN[:-4] + "ss i")])
with jax.default_matmul_precision("highest"):  # a GPU would otherwise round the products
    (logits, looks), packaged = (
        jax.device_get(gpt(run.params, tokens)),
        jax.jit(model.apply)(run.params, tokens),
    )
course.claim(np.allclose(logits, packaged, atol=1e-3), "Our lines compute what Decoder computes.")
course.claim(np.allclose(*logits[:, :-4], atol=1e-4), "Changing the end changes no earlier guess.")

with course.figure("A small GPT", 2, height=4) as (left, right):
    levels = {name: bits[name] * np.log(2) for name in ("1-gram", "3-gram")}
    course.plot_curves(left, {"GPT": run.history}, levels=levels, ylabel="loss, in nats")
    course.plot_matrix(
        right, looks[-1][0].mean(axis=0), SHOWN, SHOWN, title="last block's attention"
    )

# %% [markdown]
# Letters come first, then words, then the shape of a sentence. On a text this small and repetitive,
# longer n-grams are strong too, until their counts run out; the network keeps improving with size
# and time. `nnjax train` runs a recipe like this on any text, with checkpoints.
#
# ## Exercises
#
# 1. Train `gpt` itself without the causal mask. The loss collapses; why is the model useless?
# 2. How many steps does it take to pass the best n-gram by half a bit?
# 3. Save the model with `nnjax.save("my-gpt", model, run.params, tokenizer=tokenizer)`, and prompt
#    it with `nnjax generate --model my-gpt --prompt "A class"`.
#
# ## Source
#
# Radford and others, *Improving Language Understanding by Generative Pre-Training*, 2018. Touvron
# and others, *LLaMA*, 2023. Su and others, *RoFormer*, 2021.
