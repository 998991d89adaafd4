# %% [markdown]
# # What should a language model's alphabet be?
#
# A model reads numbers, called *tokens*, and pays for each one. Bytes can spell anything, but make
# long sequences. Whole words make short ones, but no list holds every word. *Byte-pair encoding*
# (BPE) learns something between. Start from bytes, and repeat: find the neighbours that occur
# together most often,
#
# $$(a, b) = \arg\max \; \mathrm{count}(a, b),$$
#
# and give that pair a token of its own. Each such *merge* shortens the training text by that count.
# Common words end up whole, rare ones in pieces, and nothing is ever unknown.
#
# The text is Python's language reference, by the Python Software Foundation.

# %%
import re
from collections import Counter
from itertools import pairwise

from nnjax import course
from nnjax.data import BPETokenizer

train, test = course.python_reference()
WORD = r" ?[A-Za-z]+"  # a word takes the space before it, and no merge leaves its word

# %% [markdown]
# ## By hand
#
# Equal words merge alike, so each is kept once, with its count. Nothing here is random.


# %%
def merge(pieces, pair):
    merged = []
    for piece in pieces:
        if merged and (merged[-1], piece) == pair:
            merged[-1] += piece
        else:
            merged.append(piece)
    return tuple(merged)


def learn(words, merges):
    counts = Counter(map(tuple, words))
    for _ in range(merges):
        pairs = Counter()
        for pieces, count in counts.items():
            for pair in pairwise(pieces):
                pairs[pair] += count
        best = max(pairs, key=pairs.get)
        counts = {merge(pieces, best): count for pieces, count in counts.items()}
        yield "".join(best)


words = re.findall(" [a-z]+", train)
by_hand = list(learn(words, 12))
print(by_hand)

library = BPETokenizer.train("".join(words), 256 + 12)
course.claim(
    by_hand == [library.decode([token]) for token in range(256, 256 + 12)],
    "BPETokenizer learns the same first merges.",
)

# %% [markdown]
# ## Is it better than a list of words?
#
# `BPETokenizer` recounts only what a merge changed, so it learns thousands in a moment. The
# baseline spends the same vocabulary on the most common whole words, and spells out all else in
# bytes. We count the bytes that a token covers in held-out text. It all runs on the host.


# %%
def with_whole_words(size):
    known = {word for word, _ in Counter(re.findall(WORD, train)).most_common(size - 256)}
    saved = sum(len(word) - 1 for word in re.findall(WORD, test) if word in known)
    return len(test.encode()) - saved


SIZES = [256, 512, 1024, 2048, 4096]
with course.watch("Training"):
    tokenizers = {size: BPETokenizer.train(train, size) for size in SIZES}
covered = {
    "whole words": [len(test.encode()) / with_whole_words(size) for size in SIZES],
    "BPE": [len(test.encode()) / len(tokenizers[size].encode(test)) for size in SIZES],
}
course.table(
    "Held-out bytes a token, with 2,048 tokens", {n: x[3] for n, x in covered.items()}, ".2f"
)
course.claim(
    all(a > b for a, b in zip(covered["BPE"][1:], covered["whole words"][1:], strict=True)),
    "At every size above 256, BPE needs fewer tokens.",
)

strange = "Z\u00fcrich \u6771\u4eac \U0001f40d\ttabs\r\n"
course.claim(
    all(tokenizers[2048].decode(tokenizers[2048].encode(text)) == text for text in (test, strange)),
    "It gives back any text exactly, even in scripts that it never saw.",
)

# %%
SENTENCE = "The interpreter unpickles a giraffe"
with course.figure("Larger vocabularies, longer tokens", 2) as (left, right):
    for name, values in covered.items():
        left.plot(list(map(str, SIZES)), values, marker="o", label=name)
    left.set(xlabel="vocabulary", ylabel="held-out bytes a token")
    left.legend()
    for row, tokenizer in enumerate(tokenizers.values()):
        lengths = [len(tokenizer.decode([token])) for token in tokenizer.encode(SENTENCE)]
        spans = [(sum(lengths[:n]), length) for n, length in enumerate(lengths)]
        right.broken_barh(spans, (row - 0.35, 0.7), facecolors=["#cfe3f0", "#fbe3b0"])
        for place, letter in enumerate(SENTENCE):
            right.text(place + 0.5, row, letter, ha="center", va="center", family="monospace")
    right.set(xticks=[], yticks=range(len(SIZES)), yticklabels=SIZES, xlim=(0, len(SENTENCE)))
    right.spines[:].set_visible(False)

# %% [markdown]
# "interpreter" soon becomes one token, because this text is about one. "giraffe" never does. A
# tokenizer is cheap on what it was trained on, and dear on everything else.
#
# ## Exercises
#
# 1. Have `learn` yield the pairs, and write `encode`: apply them to a word in the order learned.
# 2. Count the tokens of one sentence in English and in another language that you know.
# 3. Compare the tokens of `"class"`, `" class"` and `" Class"`. What must a model learn three
#    times?
#
# ## Source
#
# Sennrich, Haddow and Birch, *Neural Machine Translation of Rare Words with Subword Units*, 2016.
# Radford and others, *Language Models are Unsupervised Multitask Learners*, 2019, start from bytes.
