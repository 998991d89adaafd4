"""Prose: random windows of the files in order, with their end held out."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nnjax._tree import Tree
from nnjax.data import Corpus, TokenFile, Tokenizer, consecutive_windows, random_windows
from nnjax.data.corpus import as_lines, stored_tokens
from nnjax.data.examples import document_ids
from nnjax.data.parallel import WORTH_WORKERS, map_in_order
from nnjax.errors import InputError
from nnjax.recipes.datasets._dataset import Reading, Splits, Tokens

_END = "\0"  # of a document, in the corpus; a file that holds one is refused as binary


def set_aside(texts: Iterable[Iterable[str]], ends_documents: bool, scratch: Path) -> Corpus:
    return Corpus(_as_documents(texts) if ends_documents else as_lines(texts), scratch)


def first_held_out(corpus: Corpus, reading: Reading) -> int:
    return int(len(corpus) * (1 - reading.recipe.val_fraction))


def write_tokens(
    corpus: Corpus, ends_documents: bool, tokenizer: Tokenizer, reading: Reading, folder: Path
) -> dict[str, Any]:
    """Fill an entry of the cache, and give its facts."""
    reading.watcher.stage("tokenizing", len(corpus))
    cut = first_held_out(corpus, reading)
    done = 0
    starts = True

    def marked(chunks: Iterable[str]) -> Iterator[tuple[str, bool]]:
        """Each with whether it starts a document."""
        nonlocal done, starts
        for chunk in filter(None, chunks):
            yield chunk, starts
            starts = chunk.endswith(_END)
            done += len(chunk)
            reading.watcher.advance(done)

    encode = partial(_encode, tokenizer, ends_documents)
    is_quick = hasattr(tokenizer, "encode_array")
    for side, start, stop in (("training", 0, cut), ("held-out", cut, len(corpus))):
        parallel = stop - start > WORTH_WORKERS and not is_quick
        with (folder / side).open("wb") as file:
            file.writelines(
                map_in_order(encode, marked(corpus.chunks(start, stop)), parallel=parallel)
            )
    return {"kind": "prose", "held_out_characters": len(corpus) - cut}


def windows(source: Tokens) -> Splits:
    context = source.context
    rows = source.held_out_rows
    sides = []
    for side, change in (("training", "lower"), ("held-out", "raise")):
        tokens = TokenFile._at(source.entry.folder / side, source.tokenizer)
        sides.append(tokens)
        if len(tokens) <= context:
            raise InputError(
                f"The text is too short: its {side} split has {len(tokens)} tokens, and a "
                f"context of {context} needs {context + 1}. "
                f"Add text, lower --context or {change} --val-fraction."
            )
    train, held_out = sides
    draw = partial(random_windows, context=context, share=source.drawn_share)

    def sample(tokens: TokenFile) -> Tree:
        ids = draw(tokens, batch=rows)(0)
        return {"tokens": ids, "mask": np.ones(ids.shape, bool)}

    return Splits(
        train_tokens=len(train),
        held_out_tokens=len(held_out),
        step_tokens=source.step_rows * context,
        batches=draw(train, batch=source.step_rows, seed=source.reading.recipe.seed),
        held_out=partial(
            consecutive_windows, held_out, batch=rows, context=context, share=source.reading.share
        ),
        held_out_batches=math.ceil((len(held_out) - 1) / (rows * context)),
        probe=sample(held_out),
        train_probe=sample(train),
        held_out_characters=source.entry.facts["held_out_characters"],
    )


def _as_documents(texts: Iterable[Iterable[str]]) -> Iterator[str]:
    for pieces in texts:
        yield from pieces
        yield _END


def _encode(tokenizer: Tokenizer, ends_documents: bool, piece: tuple[str, bool]) -> bytes:
    text, starts = piece
    if not ends_documents:
        return stored_tokens(tokenizer, text)
    *finished, rest = text.split(_END)
    ids = []
    for part in finished:
        ids += document_ids(tokenizer, part, starts=starts)
        starts = True
    if rest:
        ids += document_ids(tokenizer, rest, starts=starts, ends=False)
    return stored_tokens(tokenizer, ids)
