"""From a corpus to a tokenizer, training tokens and held-out tokens."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from nnjax.data import BPETokenizer, ByteTokenizer, CharTokenizer, Corpus, TokenFile, Tokenizer
from nnjax.errors import InputError
from nnjax.training._recipe import Recipe

# BPE learns from about this many characters, spread over the text, which bounds its memory.
_BPE_SAMPLE = 16_000_000


@dataclass(frozen=True)
class Dataset:
    """A text cut in two. Neither training nor the learning of merges sees the held-out end."""

    tokenizer: Tokenizer
    train: TokenFile
    held_out: TokenFile
    held_out_characters: int
    digest: str


def make_dataset(
    corpus: Corpus,
    recipe: Recipe,
    tokenizer: Tokenizer | None = None,
    *,
    scratch: Path | None = None,
    progress: Callable[[int], None] = lambda characters: None,
) -> Dataset:
    """Cut the corpus, learn the recipe's tokenizer unless one is given, and encode both parts."""
    cut = int(len(corpus) * (1 - recipe.val_fraction))
    tokenizer = tokenizer or _learn_tokenizer(corpus, cut, recipe)
    done = 0

    def watched(chunks: Iterable[str]) -> Iterator[str]:
        nonlocal done
        for chunk in chunks:
            yield chunk
            progress(done := done + len(chunk))

    train = TokenFile(watched(corpus.chunks(0, cut)), tokenizer, scratch)
    held_out = TokenFile(watched(corpus.chunks(cut)), tokenizer, scratch)
    for name, tokens, change in (("training", train, "lower"), ("held-out", held_out, "raise")):
        if len(tokens) <= recipe.context:
            raise InputError(
                f"The text is too short: its {name} split has {len(tokens)} tokens, and a "
                f"context of {recipe.context} needs {recipe.context + 1}. "
                f"Add text, lower --context or {change} --val-fraction."
            )
    return Dataset(tokenizer, train, held_out, len(corpus) - cut, corpus.digest)


def _learn_tokenizer(corpus: Corpus, cut: int, recipe: Recipe) -> Tokenizer:
    if recipe.tokenizer == "chars":
        return CharTokenizer(corpus.alphabet)  # the held-out end needs tokens too
    if recipe.tokenizer == "bytes":
        return ByteTokenizer()
    stride = max(math.ceil(cut / _BPE_SAMPLE), 1)
    return BPETokenizer.train(islice(corpus.chunks(0, cut), 0, None, stride), recipe.vocab)
