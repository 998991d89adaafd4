# %% [markdown]
# # How does a network know which letters make which sound?
#
# "Knight" has six letters and three sounds, and no dictionary says which belongs to which. A
# *sequence-to-sequence* model needs no such pairing. An encoder reads the letters $x$, and a
# decoder writes the sounds one at a time:
#
# $$p(y \mid x) = \prod_t p(y_t \mid y_1, \dots, y_{t-1}, x).$$
#
# The two meet in *cross-attention*: the attention of the last lesson, with queries from the sounds
# so far, and keys and values from the letters. Its weights are an *alignment* that nobody taught.
#
# The data are Carnegie Mellon University's pronouncing dictionary of American English.

# %%
from collections import Counter, defaultdict
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import nnjax
from nnjax import course, data
from nnjax.models import Encoder, Seq2Seq

SEED = course.seed()
train, test = course.pronunciations(SEED)
SOUNDS = ["<start>", "<end>", *sorted(set(" ".join(train["sounds"]).split()))]
START, END, LONGEST = 0, 1, 10


def spell(words):
    return data.pad([[ord(letter) - ord("a") for letter in word] for word in words], 8)


def as_ids(part):
    rows = [[START, *map(SOUNDS.index, sounds.split()), END] for sounds in part["sounds"]]
    (letters, mask), (sounds, counted) = spell(part["word"]), data.pad(rows, LONGEST + 1, value=END)
    return {"letters": letters, "mask": mask, "sounds": sounds, "counted": counted}


seen, held_out = as_ids(train), as_ids(test)
print(f"{len(train['word']):,} words, such as {train['word'][0]}: {train['sounds'][0]}")

# %% [markdown]
# ## Training
#
# In training the decoder is shown the *right* earlier sounds, so all places learn in one pass. Its
# input is the target, and its labels are the target moved one place on.

# %%
DEPTH = course.setting("depth", 1, low=1, high=3)
encoder = Encoder(vocab=26, width=48, depth=DEPTH, heads=4, context=8, hidden=128)
model = Seq2Seq(encoder, vocab=len(SOUNDS), depth=1, context=LONGEST)


def loss_fn(params, batch, key):
    shown, wanted = batch["sounds"][:, :-1], batch["sounds"][:, 1:]
    logits = model.apply(params, batch["letters"], shown, mask=batch["mask"])
    return nnjax.losses.cross_entropy(logits, wanted, mask=batch["counted"][:, 1:])


# %% [markdown]
# We will follow the alignment of four words. In `nnjax lab`, the callback `course.live` shows it
# forming.

# %%
FOLLOWED = {
    "word": ["thinking", "photo", "taxes", "knight"],
    "sounds": ["TH IH NG K IH NG", "F OW T OW", "T AE K S AH Z", "N AY T"],
}
followed, align = as_ids(FOLLOWED), jax.jit(model.alignment)


def draw(params, *panels):
    weights = align(params, followed["letters"], followed["sounds"][:, :-1], mask=followed["mask"])
    looks = jax.device_get(weights)[0].mean(axis=1)  # [word, sound, letter]
    for axes, look, word, sounds in zip(panels, looks, *FOLLOWED.values(), strict=True):
        course.plot_matrix(axes, look[: len(sounds.split()), : len(word)], sounds.split(), word)


STEPS = course.setting("steps", 800, low=100, high=4000)
rate = nnjax.training.make_schedule("linear", 0.01, STEPS, warmup=50)
optimizer = nnjax.training.make_optimizer("adamw", rate)
start = jax.jit(model.init)(jax.random.key(SEED))
batches = data.random_batches(**seen, batch=128, seed=SEED)
logging = {"log_every": STEPS // 40, "callback": course.live(draw, 4)}
with course.watch("Training"):
    run = nnjax.fit(loss_fn, start, optimizer, batches, steps=STEPS, clip_norm=1.0, **logging)

# %% [markdown]
# ## Decoding
#
# For a new word the decoder must be fed its own output. The letters are encoded once, and a *cache*
# keeps the keys and values of the sounds so far, so each step computes one place.


# %%
@jax.jit
def greedy(params, letters, mask):
    encoded = model.encode(params, letters, mask=mask)

    def step(state, _):
        last, cache = state
        logits, cache = model.decode(params, encoded, last[:, None], cache)
        best = jnp.where(last == END, END, logits[:, 0].argmax(axis=-1))
        return (best, cache), best

    state = jnp.full(len(letters), START), model.init_cache(len(letters))
    return jax.lax.scan(step, state, length=LONGEST)[1].T


# %% [markdown]
# The best next sound need not lead to the best word. *Beam search* keeps the few best beginnings at
# each step, and extends them all. The baseline gives each letter its most common sound, as learned
# from words with as many sounds as letters, and says a doubled sound once.

# %%
beam = jax.jit(partial(nnjax.decoding.translate, model, start=START, end=END, beams=4))
with course.watch("Decoding"), nnjax.batch() as boundary:
    letters, mask = boundary.put((held_out["letters"], held_out["mask"]))
    fetched = boundary.fetch(
        (greedy(run.params, letters, mask), beam(run.params, letters, mask=mask))
    )
greedy_ids, (beam_ids, _) = fetched.value

usual = defaultdict(Counter)
for word, sounds in zip(train["word"], map(str.split, train["sounds"]), strict=True):
    for letter, sound in zip(word, sounds, strict=True) if len(word) == len(sounds) else ():
        usual[letter][sound] += 1


def by_table(word):
    sounds = [usual[letter].most_common(1)[0][0] for letter in word]
    return " ".join(b for a, b in zip([None, *sounds], sounds, strict=False) if a != b)


def say(ids):
    return " ".join(SOUNDS[id] for id in ids if id != END)


said = {
    "a sound for each letter": list(map(by_table, test["word"])),
    "greedy": list(map(say, greedy_ids)),
    "4 beams": list(map(say, beam_ids[:, 0])),
}
right = {name: np.mean(test["sounds"] == np.array(x, object)) for name, x in said.items()}
course.table("Held-out words with every sound right", right, ".1%")
course.claim(right["greedy"] > 4 * right["a sound for each letter"], "It far outdoes the table.")
course.claim(
    abs(right["4 beams"] - right["greedy"]) < 0.03, "Beams change little on words so short."
)
for word, truth, ours in list(zip(test["word"], test["sounds"], said["4 beams"], strict=True))[:6]:
    print(f"{word:>9}  {ours:<22} {'' if ours == truth else 'dictionary: ' + truth}")

# %% [markdown]
# ## The alignment

# %%
with course.figure("Which letters each sound looked at, over all heads", 4, height=2.6) as panels:
    draw(run.params, *panels)

# %% [markdown]
# The diagonal bends where two letters make one sound, or one letter two. Seconds of training on a
# dictionary full of surnames leave much wrong; large models get about three words in four.
#
# ## Exercises
#
# 1. Double `STEPS`, then the encoder's depth. Which buys more for the time?
# 2. How often is the right pronunciation among the four beams, if not first?
# 3. Turn the task round: spell a word from its sounds. Why is that harder?
#
# ## Source
#
# Bahdanau, Cho and Bengio, *Neural Machine Translation by Jointly Learning to Align and Translate*,
# 2015. Yolchuyeva, Nemeth and Gyires-Toth, *Transformer based Grapheme-to-Phoneme Conversion*,
# 2019.
