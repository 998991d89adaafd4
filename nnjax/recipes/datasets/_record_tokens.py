"""Records as examples in the cache.

A document is one example, and a conversation one or more. A preference is two: the chosen answer
and the rejected one. So is a question: its prompt, and then its record as the bytes of its JSON.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from nnjax.data import Tokenizer
from nnjax.data.chat import reply_ends
from nnjax.data.example_file import ExampleFile
from nnjax.data.examples import conversation_examples, document_ids
from nnjax.data.files import Record, located
from nnjax.data.messages import Conversation
from nnjax.data.parallel import WORTH_WORKERS, map_in_order
from nnjax.data.questions import Preference, Question, answer_examples, as_asked, prompt_ids
from nnjax.recipes.datasets._dataset import Reading
from nnjax.recipes.datasets._record_store import RecordStore, as_json, text_of

_PIECE_CHARACTERS, _PIECE_RECORDS = 2**18, 1024  # that a worker takes at once


class _Encoded(NamedTuple):
    where: str
    examples: list[tuple[bytes, int]]
    length: int  # of the longest that must not be cut
    question: list[int] | None  # if it is a conversation, its first prompt
    teaches_end: bool


@dataclass
class _Facts:
    count: int
    all_alike: bool
    kind: str = "records"
    longest: int = 0
    longest_at: str = ""
    silent: int = 0  # records that teach nothing
    silent_at: str = ""
    question: list[int] | None = None
    teaches_end: bool = False  # whether the token that ends a turn is among those to train on


def write_tokens(
    store: RecordStore, tokenizer: Tokenizer, reading: Reading, folder: Path
) -> dict[str, Any]:
    """Fill an entry of the cache, and give its facts."""
    reading.watcher.stage("tokenizing", store.count)
    facts = _Facts(store.count, store.all_alike)
    done = 0
    encode = partial(_encode_all, tokenizer, reading.chats)
    parallel = store.characters > WORTH_WORKERS
    for side, records in (("held-out", store.held_out()), ("training", store.training())):
        with ExampleFile.writing(folder / side) as add:
            for piece in map_in_order(encode, _in_pieces(records), parallel=parallel):
                for record in piece:
                    for example in record.examples:
                        add(*example)
                    _note(facts, record, side == "training")
                done += len(piece)
                reading.watcher.advance(done)
    return asdict(facts)


def _note(facts: _Facts, record: _Encoded, is_trained: bool) -> None:
    if not record.examples:
        facts.silent, facts.silent_at = facts.silent + 1, facts.silent_at or record.where
    if record.length > facts.longest:
        facts.longest, facts.longest_at = record.length, record.where
    facts.question = facts.question or record.question
    facts.teaches_end |= is_trained and record.teaches_end


def _in_pieces(records: Iterable[Record]) -> Iterator[list[Record]]:
    piece, size = [], 0
    for record in records:
        piece.append(record)
        size += len(text_of(record.content))
        if size > _PIECE_CHARACTERS or len(piece) == _PIECE_RECORDS:
            yield piece
            piece, size = [], 0
    yield piece


def _encode_all(tokenizer: Tokenizer, chats: bool, records: list[Record]) -> list[_Encoded]:
    found, ends = [], reply_ends(tokenizer)
    for where, content in records:
        with located(where):
            examples, is_chat = _examples(tokenizer, content, chats)
        encoded = [ExampleFile.encoded(ids, mask) for ids, mask in examples]
        question = None
        if is_chat and examples:
            ids, mask = examples[0]
            question = ids[: mask.index(True)] if True in mask else ids
        length = max((len(ids) for ids, mask in examples if mask is not None), default=0)
        teaches_end = bool(ends) and not isinstance(content, Question)
        teaches_end = teaches_end and any(ends[-1] in ids for ids, _ in examples)
        found.append(_Encoded(where, encoded, length, question, teaches_end))
    return found


def _examples(tokenizer: Tokenizer, content: Any, chats: bool) -> tuple[list[Any], bool]:
    """Ids with their masks, and whether they are of a conversation."""
    match content:
        case Conversation():
            return list(conversation_examples(tokenizer, content)), True
        case Preference(prompt, answers, may_chat):
            asked = as_asked(prompt, chats and may_chat)
            is_chat = not (isinstance(asked, str) and isinstance(answers[0], str))
            return answer_examples(tokenizer, asked, answers, ends=True) or [], is_chat
        case Question(prompt, example):
            asked = as_asked(prompt, chats)
            ids = prompt_ids(tokenizer, asked)
            stored = list(json.dumps(example, default=as_json).encode())
            return [(ids, [False] * len(ids)), (stored, None)], isinstance(asked, Conversation)
    return [(document_ids(tokenizer, content), None)], False
