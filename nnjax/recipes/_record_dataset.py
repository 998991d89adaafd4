"""A dataset of records: conversations and documents, packed side by side into rows."""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Any, NamedTuple

from nnjax.data import Corpus, PackedBatches, PretrainedTokenizer, Tokenizer
from nnjax.data.chat import PLAIN_STOP, plain, reply_ends
from nnjax.data.example_file import Column, ExampleFile, Span
from nnjax.data.examples import conversation_examples, document_ids
from nnjax.data.messages import Conversation
from nnjax.errors import InputError
from nnjax.recipes._dataset import Dataset, Reading, held_out_rows, learn_tokenizer


class Record(NamedTuple):
    """A document or a conversation, and its `FILE:LINE`."""

    where: str
    content: str | Conversation

    @property
    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else plain(content.messages) + PLAIN_STOP


class _Entry(NamedTuple):
    """A record in the scratch file. Entries sort by their hashes."""

    text_hash: bytes  # which copies of a record share, even if they differ in a weight or an id
    content_hash: bytes
    offset: int


@dataclass
class _Examples:
    """One side of the split, before it is cut into rows."""

    spans: list[tuple[Span, str | None]] = field(
        default_factory=list
    )  # with a conversation's place
    silent: list[str] = field(default_factory=list)  # the places of those that teach nothing


def record_dataset(
    reading: Reading, records: Iterable[Record], tokenizer: Tokenizer | None
) -> Dataset:
    """Every record is checked before any is tokenized."""
    job, watcher, file = reading.job, reading.watcher, ExampleFile(reading.job.workspace)
    with tempfile.TemporaryFile(dir=job.workspace) as scratch:
        entries, digest = _set_aside(records, scratch, job.data_version)
        job.require_same_text(digest)
        sides = _split(entries, reading)
        watcher.stage("tokenizing", sum(map(len, sides)))
        if tokenizer is None:
            corpus = Corpus((r.text for side in sides for r in _read(scratch, side)), job.workspace)
            cut = sum(len(record.text) for record in _read(scratch, sides[0]))
            tokenizer = learn_tokenizer(corpus, cut, reading.recipe)
        train = _tokenize(_read(scratch, sides[0]), tokenizer, file, reading, 0)
        held_out = _tokenize(_read(scratch, sides[1]), tokenizer, file, reading, len(sides[0]))

    chats = [(span, where) for span, where in held_out.spans + train.spans if where]
    longest = max((stop - start for (start, stop), _ in chats), default=0)
    context = reading.row_length(tokenizer, longest - 1)
    _report_losses(reading, chats, train.silent + held_out.silent, len(entries), context)
    train_rows = _rows(train, file, context, "training")
    held_out_spans = _rows(held_out, file, context, "held-out")

    def packed(spans: list[Span], batch: int, seed: int = 0) -> PackedBatches:
        layout: dict[str, Any] = {"lengths": [context + 1], "masks": Column(file.mask, spans)}
        documents = Column(file.ids, spans)
        return PackedBatches(documents, batch=batch, seed=seed, share=reading.share, **layout)

    recipe = replace(reading.recipe, context=context)
    batches = packed(train_rows, recipe.batch * recipe.accumulate, recipe.seed)
    rows = held_out_rows(recipe, tokenizer.vocab_size)
    scored = packed(held_out_spans, rows)
    watcher.say(f"packed   {len(entries):,} records, with {batches.padding:.1%} padding")
    question = None
    if chats:
        first, _ = chats[0]
        question = file.ids(first)[: file.mask(first).argmax()].tolist()
    return Dataset(
        tokenizer=_stopping_as_taught(tokenizer, map(file.ids, train_rows)),
        digest=digest,
        context=context,
        train_tokens=sum(stop - start for start, stop in train_rows),
        held_out_tokens=sum(stop - start for start, stop in held_out_spans),
        batches=batches,
        held_out=scored.once,
        held_out_batches=sum(1 for _ in scored.once()),
        probe=scored(0),
        train_probe=packed(train_rows[: rows * context], rows)(0),
        question=question,
    )


def _set_aside(
    records: Iterable[Record], file: IO[bytes], version: int
) -> tuple[list[_Entry], str]:
    """Write the records to a file of our own, and give the digest by which a run knows them."""
    entries, digest = [], hashlib.sha256()
    for record in records:
        content: Any = record.content if isinstance(record.content, str) else vars(record.content)
        stored = json.dumps(content).encode()
        older = version == 1 and isinstance(content, dict)
        digest.update(json.dumps(content["messages"]).encode() if older else stored)
        text_hash = hashlib.sha256(" ".join(record.text.split()).encode()).digest()
        entries.append(_Entry(text_hash, hashlib.sha256(stored).digest(), file.tell()))
        file.write(b"[%b, %b]\n" % (json.dumps(record.where).encode(), stored))
    return entries, digest.hexdigest()


def _read(file: IO[bytes], entries: Sequence[_Entry]) -> Iterator[Record]:
    for entry in entries:
        file.seek(entry.offset)
        where, content = json.loads(file.readline())
        yield Record(where, content if isinstance(content, str) else Conversation(**content))


def _split(entries: list[_Entry], reading: Reading) -> tuple[list[_Entry], list[_Entry]]:
    """The records to train on, and those to hold out: the ones whose texts have the last hashes.

    Both come in the order of their hashes, so the order of the files changes nothing.
    """
    if len(entries) < 2:
        raise InputError(
            f"{reading.job.texts[0]} has {len(entries)} lines of data, and training and holding "
            "out each need one. Add more."
        )

    def kept(count: int) -> int:
        return min(max(int(count * (1 - reading.recipe.val_fraction)), 1), count - 1)

    if reading.job.data_version == 1:
        return entries[: kept(len(entries))], entries[kept(len(entries)) :]
    entries, hashes = sorted(entries), sorted({entry.text_hash for entry in entries})
    if len(hashes) == 1:
        reading.watcher.say(
            "All the records are the same, so none is held out: val_loss is their training loss."
        )
        return entries, entries[:1]
    first_held_out = hashes[kept(len(hashes))]
    cut = sum(entry.text_hash < first_held_out for entry in entries)
    return entries[:cut], entries[cut:]


def _tokenize(
    records: Iterable[Record], tokenizer: Tokenizer, file: ExampleFile, reading: Reading, done: int
) -> _Examples:
    examples = _Examples()
    for number, (where, content) in enumerate(records, done + 1):
        try:
            if isinstance(content, str):
                examples.spans.append((file.add(document_ids(tokenizer, content), True), None))
            elif found := list(conversation_examples(tokenizer, content)):
                examples.spans += [(file.add(ids, mask), where) for ids, mask in found]
            else:
                examples.silent.append(where)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        if number % 1000 == 0:
            reading.watcher.advance(number)
    return examples


def _rows(examples: _Examples, file: ExampleFile, context: int, name: str) -> list[Span]:
    """A long document goes on in further rows. A long conversation loses its end."""
    rows = []
    for (start, stop), is_chat in examples.spans:
        for at in [start] if is_chat else range(start, stop - 1, context):
            row = at, min(at + context + 1, stop)
            if file.mask(row)[1:].any():
                rows.append(row)
    if not rows:
        raise InputError(
            f"Within a context of {context}, the {name} records have nothing to predict. "
            "Raise --context, or add records."
        )
    return rows


def _report_losses(
    reading: Reading, chats: list[tuple[Span, str]], silent: list[str], count: int, context: int
) -> None:
    if cut := {where: None for (start, stop), where in chats if stop - start > context + 1}:
        remedy = "Split them, or raise --context if the model and the memory allow."
        reading.watcher.say(
            f"{len(cut):,} of {count:,} conversations, such as {next(iter(cut))}, are longer than "
            f"the context of {context:,}, and lose their ends. {remedy}"
        )
    if silent:
        reading.watcher.say(
            f"{len(silent):,} of {count:,} conversations, such as {silent[0]}, are left out: "
            "their answers are empty or have weight 0."
        )


def _stopping_as_taught(tokenizer: Tokenizer, rows: Iterable[Any]) -> Tokenizer:
    """The token that ends a turn becomes an end token, here and in what `export` writes."""
    ends = reply_ends(tokenizer)
    if not isinstance(tokenizer, PretrainedTokenizer) or ends == tokenizer.end_ids:
        return tokenizer
    return replace(tokenizer, end_ids=ends) if any(ends[-1] in ids for ids in rows) else tokenizer
