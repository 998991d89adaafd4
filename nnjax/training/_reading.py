"""From a job's files to its dataset: windows of a text, or the packed lines of JSON Lines."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from nnjax.data import (
    Corpus,
    PackedBatches,
    TokenFile,
    Tokenizer,
    chat_examples,
    consecutive_windows,
    random_windows,
    read_corpus,
)
from nnjax.data._chat import PLAIN_STOP, plain
from nnjax.data._examples import Example, ExampleFile
from nnjax.data._records import SUFFIXES, Record, read_records
from nnjax.data._share import Share
from nnjax.data._text import files_under
from nnjax.errors import InputError
from nnjax.training._dataset import Dataset, held_out_rows, learn_tokenizer
from nnjax.training._job import Job, Watcher
from nnjax.training._recipe import Recipe


def read_dataset(
    job: Job, recipe: Recipe, tokenizer: Tokenizer | None, share: Share, watcher: Watcher
) -> Dataset:
    """Without a `tokenizer`, the recipe's is learned."""
    watcher.stage("reading")
    files = [
        file for path in job.texts for file in (files_under(path) if path.is_dir() else [path])
    ]
    lines = [file for file in files if file.suffix.lower() in SUFFIXES]
    if lines and len(lines) < len(files):
        other = next(file for file in files if file not in lines)
        raise InputError(
            f"{lines[0]} is JSON Lines and {other} is not. Name files of one kind only."
        )
    reader = _Reader(job, recipe, share, watcher)
    try:
        return reader.records(lines, tokenizer) if lines else reader.text(tokenizer)
    except OSError as error:
        raise InputError(
            f"Cannot keep the text's tokens in {job.out}: {error.strerror}. "
            "Choose a writable folder with room for three times the text."
        ) from None


@dataclass(frozen=True)
class _Reader:
    """Scratch files go beside the checkpoint, since the temporary folder may be in memory."""

    job: Job
    recipe: Recipe
    share: Share
    watcher: Watcher

    def text(self, tokenizer: Tokenizer | None) -> Dataset:
        job, recipe, context = self.job, self.recipe, self.recipe.context
        corpus = read_corpus(
            job.texts, encoding=job.encoding, scratch=job.out, notify=self.watcher.say
        )
        job.require_same_text(corpus.digest)
        self.watcher.stage("tokenizing", len(corpus))
        cut, done = int(len(corpus) * (1 - recipe.val_fraction)), 0
        tokenizer = tokenizer or learn_tokenizer(corpus, cut, recipe)

        def watched(chunks: Iterable[str]) -> Iterator[str]:
            nonlocal done
            for chunk in chunks:
                yield chunk
                self.watcher.advance(done := done + len(chunk))

        train = TokenFile(watched(corpus.chunks(0, cut)), tokenizer, job.out)
        held_out = TokenFile(watched(corpus.chunks(cut)), tokenizer, job.out)
        for name, tokens, change in (("training", train, "lower"), ("held-out", held_out, "raise")):
            if len(tokens) <= context:
                raise InputError(
                    f"The text is too short: its {name} split has {len(tokens)} tokens, and a "
                    f"context of {context} needs {context + 1}. "
                    f"Add text, lower --context or {change} --val-fraction."
                )
        windows = partial(random_windows, context=context, share=self.share)
        rows = held_out_rows(recipe, tokenizer.vocab_size)
        probe = windows(held_out, batch=rows)(0)
        return Dataset(
            tokenizer,
            corpus.digest,
            len(train),
            len(held_out),
            windows(train, batch=recipe.batch * recipe.accumulate, seed=recipe.seed),
            partial(consecutive_windows, held_out, batch=rows, context=context, share=self.share),
            math.ceil((len(held_out) - 1) / (rows * context)),
            {"tokens": probe, "mask": np.ones(probe.shape, bool)},
            held_out_characters=len(corpus) - cut,
        )

    def records(self, files: list[Path], tokenizer: Tokenizer | None) -> Dataset:
        job, recipe = self.job, self.recipe
        digest, count = hashlib.sha256(), 0
        for record in read_records(files, job.encoding):  # every line is checked before any work
            digest.update(json.dumps(record.content).encode())
            count += 1
        job.require_same_text(digest.hexdigest())
        if count < 2:
            raise InputError(
                f"{files[0]} has {count} lines of data, and training and holding out each need one."
            )
        kept = min(max(int(count * (1 - recipe.val_fraction)), 1), count - 1)
        self.watcher.stage("tokenizing", count)
        if tokenizer is None:
            sizes = (len(_spelled(r)) for r in islice(read_records(files, job.encoding), kept))
            corpus = Corpus(map(_spelled, read_records(files, job.encoding)), job.out)
            tokenizer = learn_tokenizer(corpus, sum(sizes), recipe)

        numbered, cut = enumerate(read_records(files, job.encoding), 1), list[str]()
        train = ExampleFile(self._examples(islice(numbered, kept), tokenizer, cut), job.out)
        held_out = ExampleFile(self._examples(numbered, tokenizer, cut), job.out)
        if cut:
            self.watcher.say(
                f"{len(cut):,} of {count:,} conversations, the first at {cut[0]}, are longer than "
                f"--context {recipe.context}, and lose their ends. Raise it to keep them."
            )
        for name, examples in (("training", train), ("held-out", held_out)):
            if not len(examples):
                raise InputError(
                    f"Within a context of {recipe.context}, the {name} lines have nothing to "
                    "predict. Raise --context, or add lines."
                )

        def packed(examples: ExampleFile, batch: int, seed: int = 0) -> PackedBatches:
            layout: dict[str, Any] = {"lengths": [recipe.context + 1], "masks": examples.masks}
            return PackedBatches(examples.ids, batch=batch, seed=seed, share=self.share, **layout)

        batches = packed(train, recipe.batch * recipe.accumulate, recipe.seed)
        scored = packed(held_out, held_out_rows(recipe, tokenizer.vocab_size))
        self.watcher.say(f"packed   {count:,} lines, with {batches.padding:.1%} padding")
        question = held_out.ids[0][: held_out.masks[0].argmax()].tolist()
        return Dataset(
            tokenizer,
            digest.hexdigest(),
            train.tokens,
            held_out.tokens,
            batches,
            scored.once,
            sum(1 for _ in scored.once()),
            scored(0),
            question=question or None,
        )

    def _examples(
        self, records: Iterable[tuple[int, Record]], tokenizer: Tokenizer, cut: list[str]
    ) -> Iterator[Example]:
        """A long document goes on in further pieces. A long conversation is noted in `cut`."""
        context, ends = self.recipe.context, getattr(tokenizer, "end_ids", ())
        for number, record in records:
            try:
                if isinstance(record.content, str):
                    ids = [*tokenizer.encode(record.content), *ends[:1]]
                    pieces = (ids[at : at + context + 1] for at in range(0, len(ids) - 1, context))
                    examples = [(piece, [True] * len(piece)) for piece in pieces]
                else:
                    examples = list(chat_examples(tokenizer, record.content))
            except InputError as error:
                raise InputError(f"{record.where}: {error}") from None
            if any(len(ids) > context + 1 for ids, _ in examples):
                cut.append(record.where)
            for ids, mask in examples:
                if any(mask[1 : context + 1]):
                    yield ids[: context + 1], mask[: context + 1]
            if number % 1000 == 0:
                self.watcher.advance(number)


def _spelled(record: Record) -> str:
    return record.content if isinstance(record.content, str) else plain(record.content) + PLAIN_STOP
