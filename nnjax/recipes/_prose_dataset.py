"""A dataset of prose: random windows of the files in order, with their end held out."""

import math
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from nnjax._tree import Tree
from nnjax.data import Corpus, TokenFile, Tokenizer, consecutive_windows, random_windows
from nnjax.data.corpus import as_lines
from nnjax.data.examples import document_ids
from nnjax.errors import InputError
from nnjax.recipes._dataset import Dataset, Reading, held_out_rows, learn_tokenizer

_END = "\0"  # of a document, in the corpus; a file that holds one is refused as binary


def prose_dataset(
    reading: Reading, texts: Iterable[Iterable[str]], tokenizer: Tokenizer | None
) -> Dataset:
    """If the tokenizer has an end token, each file is a document that ends with it."""
    job, recipe, watcher, context = (
        reading.job,
        reading.recipe,
        reading.watcher,
        reading.recipe.context,
    )
    separate = bool(getattr(tokenizer, "end_ids", ())) and job.data_version > 1
    corpus = Corpus(_as_documents(texts) if separate else as_lines(texts), job.workspace)
    job.require_same_text(corpus.digest)
    watcher.stage("tokenizing", len(corpus))
    cut, done = int(len(corpus) * (1 - recipe.val_fraction)), 0
    tokenizer = tokenizer or learn_tokenizer(corpus, cut, recipe)

    def watched(chunks: Iterable[str]) -> Iterator[str]:
        nonlocal done
        for chunk in chunks:
            yield chunk
            watcher.advance(done := done + len(chunk))

    encoder = _DocumentTokenizer(tokenizer) if separate else tokenizer
    train = TokenFile(watched(corpus.chunks(0, cut)), encoder, job.workspace)
    held_out = TokenFile(watched(corpus.chunks(cut)), encoder, job.workspace)
    for name, tokens, change in (("training", train, "lower"), ("held-out", held_out, "raise")):
        if len(tokens) <= context:
            raise InputError(
                f"The text is too short: its {name} split has {len(tokens)} tokens, and a "
                f"context of {context} needs {context + 1}. "
                f"Add text, lower --context or {change} --val-fraction."
            )
    windows = partial(random_windows, context=context, share=reading.share)
    rows = held_out_rows(recipe, tokenizer.vocab_size)

    def sample(tokens: TokenFile) -> Tree:
        ids = windows(tokens, batch=rows)(0)
        return {"tokens": ids, "mask": np.ones(ids.shape, bool)}

    return Dataset(
        tokenizer=tokenizer,
        digest=corpus.digest,
        context=context,
        train_tokens=len(train),
        held_out_tokens=len(held_out),
        batches=windows(train, batch=recipe.batch * recipe.accumulate, seed=recipe.seed),
        held_out=partial(
            consecutive_windows, held_out, batch=rows, context=context, share=reading.share
        ),
        held_out_batches=math.ceil((len(held_out) - 1) / (rows * context)),
        probe=sample(held_out),
        train_probe=sample(train),
        held_out_characters=len(corpus) - cut,
    )


def _as_documents(texts: Iterable[Iterable[str]]) -> Iterator[str]:
    for pieces in texts:
        yield from pieces
        yield _END


class _DocumentTokenizer:
    """Encodes the chunks of a corpus, which must come in order, with each document's ends."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.vocab_size, self.decode = tokenizer.vocab_size, tokenizer.decode
        self._tokenizer, self._at_start = tokenizer, True

    def encode(self, text: str) -> list[int]:
        *finished, rest = text.split(_END)
        ids = []
        for part in finished:
            ids += document_ids(self._tokenizer, part, starts=self._at_start)
            self._at_start = True
        if rest:
            ids += document_ids(self._tokenizer, rest, starts=self._at_start, ends=False)
            self._at_start = False
        return ids
