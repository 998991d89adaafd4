"""A job's sources, tokenized or found in the cache, and mixed into one dataset."""

import hashlib
import math
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from nnjax._tree import Tree
from nnjax.data import (
    BPETokenizer,
    ByteTokenizer,
    CharTokenizer,
    Corpus,
    MixedBatches,
    PretrainedTokenizer,
    Tokenizer,
)
from nnjax.data.chat import reply_ends
from nnjax.data.share import WHOLE
from nnjax.data.token_cache import Entry, TokenCache
from nnjax.errors import InputError
from nnjax.formats import tokenizer_json
from nnjax.recipes.datasets import _prose, _record_tokens, _records, _version_1
from nnjax.recipes.datasets._dataset import Dataset, Reading, Splits, Tokens
from nnjax.recipes.datasets._record_store import text_of
from nnjax.recipes.datasets._source import DataSource

# BPE learns from about this many characters, spread over the text, which bounds its memory.
_BPE_SAMPLE = 16_000_000
_RECORD_BATCHES = {"dpo": _records.pairs, "grpo": _records.prompts}


def read_dataset(reading: Reading, tokenizer: Tokenizer | None) -> Dataset:
    """Without a `tokenizer`, the recipe's is learned."""
    job, recipe = reading.job, reading.recipe
    if job.data_version == 1 and job.texts and (job.source or job.texts[0].suffix != ".txt"):
        reading.watcher.say(_version_1.NOTICE)
    cache = TokenCache(job.token_cache, reading.watcher.say)  # whose temporary entries go with it
    tokenizer, entries = _tokenized(reading, tokenizer, cache)
    facts = [entry.facts for entry in entries]
    digests = [e.facts["digest"] for e in entries]
    if len(set(digests)) < len(digests):
        raise InputError("Two of the sources hold the same data. Name it once, with more weight.")
    is_mixed = len(entries) > 1
    digest = hashlib.sha256(" ".join(digests).encode()).hexdigest() if is_mixed else digests[0]
    job.require_same_text(digest)

    longest = max(each.get("longest", 0) for each in facts)
    needed = longest + recipe.answer_tokens if recipe.objective == "grpo" else longest - 1
    context = reading.row_length(tokenizer, needed)
    share = WHOLE if is_mixed else reading.share
    parts = [
        _split(Tokens(entry, tokenizer, reading, context, longest, share)) for entry in entries
    ]
    splits, drawn = _mixed(parts, reading) if is_mixed else (parts[0], lambda steps: [steps])
    question = next(filter(None, (each.get("question") for each in facts)), None)

    def drawn_by(step: int) -> dict[str, int]:
        new = zip(digests, drawn(step - job.first_step), strict=True)
        return job.seen | {name: job.seen.get(name, 0) + count for name, count in new}

    if isinstance(tokenizer, PretrainedTokenizer) and any(x.get("teaches_end") for x in facts):
        # The token that ends a turn becomes an end token, here and in what `export` writes.
        tokenizer = replace(tokenizer, end_ids=reply_ends(tokenizer))
    return Dataset(
        **vars(replace(splits, batches=_shifted(splits.batches, -job.first_step))),
        tokenizer=tokenizer,
        digest=digest,
        context=context,
        longest=longest,
        question=question,
        drawn=drawn_by,
    )


def _tokenized(
    reading: Reading, tokenizer: Tokenizer | None, cache: TokenCache
) -> tuple[Tokenizer, list[Entry]]:
    job, say = reading.job, reading.watcher.say
    reading.watcher.stage("reading")
    ends = bool(getattr(tokenizer, "end_ids", ())) and job.data_version > 1
    try:
        sources = [DataSource(paths, reading, cache, ends) for paths in job.sources]
        tokenizer = tokenizer or _learned(sources, cache)
        made_by = [tokenizer_json.to_json(tokenizer), reading.chats]
        made_by += [version("tokenizers")] if isinstance(tokenizer, PretrainedTokenizer) else []
        entries = [
            cache.entry([source.key, made_by], partial(_write_tokens, source, tokenizer))
            for source in sources
        ]
    except (OSError, sqlite3.OperationalError) as error:
        raise InputError(
            f"Cannot keep the text's tokens in {cache.folder}: "
            f"{getattr(error, 'strerror', None) or error}. "
            "Name a folder with room for five times the text, with --token-cache."
        ) from None
    for entry in entries:
        for notice in entry.facts["notices"]:
            say(notice)
    return tokenizer, entries


def _write_tokens(source: DataSource, tokenizer: Tokenizer, folder: Path) -> dict[str, Any]:
    content, reading = source.content, source.reading
    if isinstance(content, Corpus):
        facts = _prose.write_tokens(content, source.ends_documents, tokenizer, reading, folder)
    else:
        facts = _record_tokens.write_tokens(content, tokenizer, reading, folder)
    return facts | {"digest": content.digest, "notices": source.notices}


def _learned(sources: list[DataSource], cache: TokenCache) -> Tokenizer:
    recipe = sources[0].reading.recipe
    if recipe.tokenizer == "bytes":
        return ByteTokenizer()

    def learn(folder: Path) -> dict[str, Any]:
        texts = [_as_corpus(source, folder) for source in sources]
        if recipe.tokenizer == "chars":  # the held-out part needs tokens too
            alphabet = "".join(corpus.alphabet for corpus, _ in texts)
            return tokenizer_json.to_json(CharTokenizer.train(alphabet))
        stride = max(math.ceil(sum(cut for _, cut in texts) / _BPE_SAMPLE), 1)
        sample = (islice(corpus.chunks(0, cut), 0, None, stride) for corpus, cut in texts)
        return tokenizer_json.to_json(BPETokenizer.train(chain(*sample), recipe.vocab))

    key = [*(source.key for source in sources), recipe.tokenizer, recipe.vocab]
    return tokenizer_json.from_json(cache.entry(key, learn).facts)


def _as_corpus(source: DataSource, scratch: Path) -> tuple[Corpus, int]:
    """A source's text, and the character from which it is held out."""
    if isinstance(store := source.content, Corpus):
        return store, _prose.first_held_out(store, source.reading)
    records = chain(store.training(), store.held_out())
    corpus = Corpus((text_of(record.content) for record in records), scratch.parent)
    return corpus, len(corpus) - sum(len(text_of(each.content)) for each in store.held_out())


def _split(source: Tokens) -> Splits:
    """Its batches start with the first that the run has not seen."""
    facts, reading = source.entry.facts, source.reading
    of_records = _RECORD_BATCHES.get(reading.recipe.objective, _records.packed)
    splits = _prose.windows(source) if facts["kind"] == "prose" else of_records(source)
    return replace(
        splits, batches=_shifted(splits.batches, reading.job.seen.get(facts["digest"], 0))
    )


def _shifted(batches: Callable[[int], Tree], by: int) -> Callable[[int], Tree]:
    return (lambda step: batches(step + by)) if by else batches


def _mixed(parts: list[Splits], reading: Reading) -> tuple[Splits, Callable[[int], list[int]]]:
    """The sources as one, and a function that counts the batches drawn from each."""
    weights = reading.job.mix or [part.train_tokens for part in parts]
    share = WHOLE if reading.recipe.objective == "grpo" else reading.share
    has_documents = any("segment_ids" in part.probe for part in parts)

    def alike(batch: Tree) -> Tree:
        """Beside packed records, a window of prose is a row of one document."""
        if not has_documents:
            return batch
        batch = batch if isinstance(batch, dict) else {"tokens": batch}
        ones = np.ones_like(batch["tokens"])
        return {"segment_ids": ones, "mask": ones == 1} | batch

    def mix(sources: list[Callable[[int], Tree]]) -> MixedBatches:
        wrapped = [lambda step, draw=draw: alike(draw(step)) for draw in sources]
        return MixedBatches(wrapped, weights, share=share)

    def sample(batches: list[Tree]) -> Tree:
        return mix([lambda _, batch=batch: batch for batch in batches])(0)  # type: ignore[misc]

    def held_out() -> Iterator[Tree]:
        return (alike(batch) for part in parts for batch in part.held_out())

    batches = mix([part.batches for part in parts])
    splits = Splits(
        train_tokens=sum(part.train_tokens for part in parts),
        held_out_tokens=sum(part.held_out_tokens for part in parts),
        step_tokens=parts[0].step_tokens,
        batches=batches,
        held_out=held_out,
        held_out_batches=sum(part.held_out_batches for part in parts),
        probe=sample([part.probe for part in parts]),
        train_probe=sample([part.train_probe for part in parts]),
    )
    return splits, batches.drawn
