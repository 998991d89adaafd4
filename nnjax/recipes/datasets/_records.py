"""Batches of records: packed examples, pairs of answers, or prompts to answer."""

import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnjax._tree import Tree
from nnjax.data import shuffled_batches
from nnjax.data.example_file import BLOCK, DOCUMENT, ExampleFile, PackedExamples
from nnjax.data.questions import read_question
from nnjax.data.share import WHOLE, Share, own_rows
from nnjax.errors import InputError
from nnjax.recipes.datasets._dataset import Splits, Tokens

_SIDES = "training", "held-out"
_ROOM = "or raise --context if the model and the memory allow"
_PROBE_RECORDS = 16  # at least; one pair or one reward says little


def packed(source: Tokens) -> Splits:
    """Conversations and documents, side by side in rows."""
    reading = source.reading
    context = source.context
    rows = source.held_out_rows
    train, held_out = files = [ExampleFile(source.entry.folder / side) for side in _SIDES]
    block = None if reading.job.data_version == 1 else BLOCK

    def pack(file: ExampleFile, blocks: list[range], batch: int, **options: Any) -> PackedExamples:
        options = {"share": source.drawn_share} | options
        found = PackedExamples(file, blocks, context=context, batch=batch, **options)
        if not found.tokens:
            raise _nothing_left(source, _SIDES[files.index(file)])
        return found

    def too_long(index: NDArray[Any]) -> int:
        is_long = index["stop"] - index["start"] > context + 1
        return int(np.sum(is_long & (index["first_learned"] != DOCUMENT)))

    cut = sum(too_long(file.index(each)) for file in files for each in file.blocks())
    _report(source, "conversations", cut, f"lose their ends. Split them, {_ROOM}")
    batches = pack(train, train.blocks(block), source.step_rows, seed=reading.recipe.seed)
    scored = pack(held_out, held_out.blocks(block), rows, share=reading.share)
    count = source.entry.facts["count"]
    reading.watcher.say(f"packed   {count:,} records, with {batches.padding:.1%} padding")
    return Splits(
        train_tokens=batches.tokens,
        held_out_tokens=scored.tokens,
        step_tokens=source.step_rows * context,
        batches=batches,
        held_out=scored.once,
        held_out_batches=scored.steps,
        probe=pack(held_out, held_out.blocks(block)[:1], rows)(0),
        train_probe=pack(train, [range(min(len(train), rows * context))], rows)(0),
    )


def pairs(source: Tokens) -> Splits:
    """Preferences, as `losses.preference_loss` takes them."""
    length = min(source.longest, source.context + 1)

    def gather(file: ExampleFile, numbers: NDArray[np.intp]) -> Tree:
        tokens = np.zeros((len(numbers), 2, length), np.int32)
        mask = np.zeros(tokens.shape, bool)
        for row, answer in np.ndindex(len(numbers), 2):
            if numbers[row] >= 0:
                ids, learned = (each[:length] for each in file[2 * numbers[row] + answer])
                tokens[row, answer, : len(ids)] = ids
                mask[row, answer, : len(ids)] = learned
        return {"tokens": tokens, "mask": mask}

    sides = [_Side(source, side) for side in _SIDES]
    cut = sum(int(np.sum(side.lengths.max(axis=1) > length)) for side in sides)
    _report(source, "pairs", cut, f"lose their ends. Shorten them, {_ROOM}")
    for side in sides:
        side.keep(side.index["first_learned"].max(axis=1) < length, side.lengths.sum(axis=1))
    shares = source.drawn_share, source.reading.share
    return _splits(source, sides, gather, source.reading.recipe.batch, 2 * (length - 1), shares)


def prompts(source: Tokens) -> Splits:
    """Questions for `training.Rollouts`, of which every process has all."""
    recipe = source.reading.recipe
    room = source.context - recipe.answer_tokens

    def gather(file: ExampleFile, numbers: NDArray[np.intp]) -> Tree:
        questions = np.empty(len(numbers), object)
        for row, number in enumerate(numbers.clip(0)):
            stored, _ = file[2 * number + 1]
            questions[row] = read_question(json.loads(stored.astype(np.uint8).tobytes()))
        return {"questions": questions, "counted": numbers >= 0}

    sides = [_Side(source, side) for side in _SIDES]
    cut = sum(int(np.sum(side.lengths[:, 0] > room)) for side in sides)
    _report(source, "prompts", cut, f"are left out. Lower --max-tokens, {_ROOM}")
    for side in sides:
        side.keep(side.lengths[:, 0] <= room, side.lengths[:, 0])
    tokens = recipe.group * (min(source.longest, room) + recipe.answer_tokens - 1)
    return _splits(source, sides, gather, recipe.batch * recipe.group, tokens, (WHOLE, WHOLE))


class _Side:
    """Records of two examples each."""

    def __init__(self, source: Tokens, name: str) -> None:
        self._source, self._name = source, name
        self.file = ExampleFile(source.entry.folder / name)
        self.index = self.file.index(range(len(self.file))).reshape(-1, 2)
        self.lengths = self.index["stop"] - self.index["start"]

    def keep(self, usable: NDArray[np.bool_], tokens: NDArray[np.int64]) -> None:
        self.numbers, self.tokens = np.flatnonzero(usable), int(tokens[usable].sum())
        if not self.numbers.size:
            raise _nothing_left(self._source, self._name)


def _splits(
    source: Tokens,
    sides: list[_Side],
    gather: Callable[[ExampleFile, NDArray[np.intp]], Tree],
    rows: int,
    row_tokens: int,
    shares: tuple[Share, Share],
) -> Splits:
    """`gather` makes a batch from records' numbers, of which -1 is padding."""
    train, held_out = sides
    drawn_share, scored_share = shares
    rows *= math.ceil(_PROBE_RECORDS / rows)
    seed = source.reading.recipe.seed
    order = shuffled_batches(
        len(train.numbers), batch=source.step_rows, seed=seed, share=drawn_share
    )

    def in_turn(side: _Side, share: Share) -> Iterator[Tree]:
        numbers = np.pad(side.numbers, (0, -len(side.numbers) % rows), constant_values=-1)
        return (
            gather(side.file, each[own_rows(rows, share)]) for each in numbers.reshape(-1, rows)
        )

    return Splits(
        train_tokens=train.tokens,
        held_out_tokens=held_out.tokens,
        step_tokens=source.step_rows * row_tokens,
        batches=lambda step: gather(train.file, train.numbers[order(step)]),
        held_out=partial(in_turn, held_out, scored_share),
        held_out_batches=math.ceil(len(held_out.numbers) / rows),
        probe=next(in_turn(held_out, drawn_share)),
        train_probe=next(in_turn(train, drawn_share)),
    )


def _nothing_left(source: Tokens, side: str) -> InputError:
    answers = "lower --max-tokens, " if source.reading.recipe.objective == "grpo" else ""
    return InputError(
        f"Within a context of {source.context}, the {side} records have nothing to predict. "
        f"Raise --context, {answers}or add records."
    )


def _report(source: Tokens, things: str, cut: int, fate: str) -> None:
    """Say what is not learned as it stands in the files."""
    facts, say = source.entry.facts, source.reading.watcher.say
    if facts["all_alike"]:
        say("All the records are the same, so none is held out: val_loss is their training loss.")
    if cut:
        say(
            f"{cut:,} of {facts['count']:,} {things}, such as {facts['longest_at']}, are longer "
            f"than the context of {source.context:,} allows, and {fate}."
        )
    if facts["silent"]:
        say(
            f"{facts['silent']:,} of {facts['count']:,} {things}, such as {facts['silent_at']}, "
            "are left out: their answers are empty or have weight 0."
        )
