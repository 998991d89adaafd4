# %% [markdown]
# # How much of a good sample is the model's doing?
#
# A language model gives a score $z_i$ for each next token. The text that you see also depends on
# the rule that picks one:
#
# - **Temperature** $T$ draws from $p_i \propto e^{z_i / T}$. Near 0 it always takes the best:
#   *greedy*.
# - **Top-k** keeps only the $k$ best tokens.
# - **Top-p** keeps the fewest best tokens whose probabilities reach $p$.
# - **Min-p** keeps those at least $p$ times as likely as the best.
#
# All four only reshape what the model said. We will also try something else, which demonstrations
# sometimes do without saying so: mixing in counts from the training text.
#
# The text is Python's language reference, by the Python Software Foundation.

# %%
import re
from collections import Counter, defaultdict

import jax
import numpy as np
import optax

import nnjax
from nnjax import course, data, reference

SEED = course.seed()
train, test = course.python_reference()
tokenizer = data.CharTokenizer.train(train + test)
ids, test_ids = tokenizer.encode(train), tokenizer.encode(test)

model = nnjax.models.Decoder.llama(
    vocab=tokenizer.vocab_size, width=32, depth=1, heads=2, context=16
)
untrained = jax.jit(model.init)(jax.random.key(SEED))
windows = data.random_windows(ids, batch=32, context=model.context, seed=SEED)
with course.watch("Training a weak model"):
    loss_fn = nnjax.losses.next_token_loss(model)
    weak = nnjax.fit(loss_fn, untrained, optax.adam(0.01), windows, steps=300, log_every=100).params
last_logits = jax.jit(lambda params, tokens: model.apply(params, tokens)[:, -1])

# %% [markdown]
# ## The rules


# %%
def chances(logits, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits, kind="stable")[:top_k]  # best first
    p = np.exp((np.float64(logits[order]) - logits.max()) / temperature)
    p /= p.sum()
    kept = (np.cumsum(p) - p < top_p) & (p >= min_p * p[0])
    result = np.zeros(len(logits))
    result[order[kept]] = p[kept]
    return result / result.sum()


RULES = {
    "as it is": {},
    "temperature 0.5": {"temperature": 0.5},
    "top-k 3": {"top_k": 3},
    "top-p 0.8": {"top_p": 0.8},
    "min-p 0.4": {"min_p": 0.4},
    "greedy": {"top_k": 1},
}
PROMPT = "the value of the "
logits = np.asarray(last_logits(weak, np.array([tokenizer.encode(PROMPT)[-model.context :]])))[0]
shaped = np.array([chances(logits, **rule) for rule in RULES.values()])
course.claim(
    np.allclose(shaped, [reference.token_probabilities(logits, **rule) for rule in RULES.values()]),
    "These are the rules that nnjax's sampler is tested against.",
)
best = np.argsort(-logits)[:16]
with course.figure(f'Percent chance of each letter after "{PROMPT}"', height=2.4) as axes:
    names = [tokenizer.decode([id]).replace("\n", "\\n") for id in best]
    course.plot_matrix(axes, 100 * shaped[:, best], list(RULES), names, ".0f")

# %% [markdown]
# ## Writing with each
#
# Our rule runs on the host, so it **reads the logits back for every letter**. nnjax's own sampler
# runs on the device, and reads only the finished tokens. We write on from 24 places in the held-out
# text, and measure how many of the words exist, and how many are different.

# %%
WORDS = set(re.findall("[a-z]{3,}", train + test))
openings = data.random_windows(test_ids, batch=24, context=model.context - 1, seed=SEED)(0)


def write(params, rule):
    rows, rng = openings, np.random.default_rng(SEED)
    for _ in range(120):
        logits = jax.device_get(last_logits(params, jax.device_put(rows[:, -model.context :])))
        new = [rng.choice(model.vocab, p=rule(*pair)) for pair in zip(logits, rows, strict=True)]
        rows = np.column_stack([rows, np.int32(new)])
    return [tokenizer.decode(row[model.context :]) for row in rows]


def judge(samples):
    real, varied = {}, {}
    for name, texts in samples.items():
        words = re.findall("[a-z]{3,}", " ".join(texts))
        real[name] = np.mean([word in WORDS for word in words])
        varied[name] = len(set(words)) / len(words)
        print(
            f"{name:>18}: real {real[name]:4.0%}, distinct {varied[name]:4.0%} ",
            ascii(texts[0])[:48],
        )
    return real, varied


with course.watch("Writing"):
    samples = {n: write(weak, lambda z, _, r=r: chances(z, **r)) for n, r in RULES.items()}
real, varied = judge(samples)
course.claim(real["temperature 0.5"] > real["as it is"], "A cooler draw makes more real words.")
course.claim(varied["greedy"] < varied["as it is"] / 3, "Greedy decoding goes round in circles.")

# %% [markdown]
# ## The flattering trick
#
# A *back-off n-gram* looks up the last six letters in the training text and sees what followed. If
# they never occurred it tries five, and so on. Mix that into the model's probabilities,
# $p = (1 - \lambda) \, p_\text{model} + \lambda \, p_\text{counts}$, and read the samples.

# %%
followers = defaultdict(Counter)
for n in range(7):
    for gram, count in Counter(train[t : t + n + 1] for t in range(len(train) - n)).items():
        followers[gram[:-1]][gram[-1]] = count


def prior(row):
    text, p = tokenizer.decode(row[-6:]), np.zeros(model.vocab)
    counts = next(followers[text[n:]] for n in range(7) if text[n:] in followers)
    p[tokenizer.encode("".join(counts))] = list(counts.values())
    return p / p.sum()


def mixed(share):
    return lambda logits, row: (1 - share) * chances(logits) + share * prior(row)


flattered = {
    "weak model": samples["as it is"],
    "weak + counts": write(weak, mixed(0.95)),
    "untrained + counts": write(untrained, mixed(0.95)),
    "counts alone": write(weak, mixed(1.0)),
}
looks, _ = judge(flattered)
course.claim(
    looks["weak + counts"] > looks["weak model"] + 0.25, "The counts make it look far better."
)
course.claim(
    looks["untrained + counts"] > looks["weak model"], "They do so with no training at all."
)

# %% [markdown]
# The samples improved, and the model is exactly what it was. The measure that belongs to the model
# alone is its loss on held-out text, with nothing mixed in:

# %%
batch = data.random_windows(test_ids, batch=512, context=model.context, seed=SEED)(1)
models = {"untrained": untrained, "weak": weak}
losses = {
    name: nnjax.training.evaluate(loss_fn, params, [batch]) for name, params in models.items()
}
course.table("Held-out loss, in nats", losses, ".2f")
course.claim(losses["weak"] < losses["untrained"] - 1, "The loss tells the two models apart.")

with course.figure("Share of real words", 2, height=2.4) as (left, right):
    course.plot_bars(left, real, ".0%", title="one model, six rules", xlim=(0, 1.15))
    course.plot_bars(right, looks, ".0%", title="with counts mixed in", xlim=(0, 1.15))

# %% [markdown]
# Mixing is a fair technique when it is declared, and a deception when a sample is offered as
# evidence of a model. No sample from `nnjax train`, `nnjax generate` or a session ever uses such a
# prior.
#
# ## Exercises
#
# 1. For each row of the last table, find the longest stretch copied whole from the training text.
# 2. Add a repetition penalty to `chances`. Does it rescue greedy decoding, letter by letter?
# 3. Find the $\lambda$ with the best held-out loss. Is it the one whose samples look best?
#
# ## Source
#
# Holtzman and others, *The Curious Case of Neural Text Degeneration*, 2020. Nguyen and others,
# *Turning Up the Heat: Min-p Sampling*, 2025. Brants and others, *Large Language Models in Machine
# Translation*, 2007, for backing off.
