"""Running a model on a task: the likelihood of texts and of choices, or answers to be judged."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nnjax._checks import check_int
from nnjax.data import Tokenizer
from nnjax.data.examples import Example, conversation_examples, document_ids, is_learned
from nnjax.data.files import Record, located
from nnjax.data.messages import Conversation
from nnjax.data.questions import answer_examples, as_asked, judged, prompt_ids, prompt_text
from nnjax.decoding.text import check_stops, encode_prompt
from nnjax.errors import InputError, NonFiniteError
from nnjax.evaluation._results import Result
from nnjax.evaluation._tasks import Task
from nnjax.evaluation.metrics import stops_for
from nnjax.inference import TextSession

Progress = Callable[[int, int], None]
Rows = list[dict[str, Any]]
_CONTEXT, _ANSWER_TOKENS = 2048, 256


def score(
    session: TextSession,
    task: Task,
    *,
    chat: bool | None = None,
    max_tokens: int | None = None,
    stop: str | Sequence[str] | None = None,
    batch: int = 16,
    context: int | None = None,
    progress: Progress = lambda done, total: None,
) -> Result:
    """Score a model on each of a task's examples. Answers are decoded greedily.

    Args:
        session: the model.
        task: from `read_task` or `make_task`.
        chat: whether a prompt that is a text is a user's message, or is to be continued. By
            default, whether the model was taught to chat.
        max_tokens: of an answer; by default 256, or half a shorter context.
        stop: texts before which an answer ends. For `exact` without chat, by default a newline.
        batch: answers to decode side by side.
        context: for likelihoods, the most tokens to read at once: by default the model's, up to
            2,048. Past that the window moves by half its length.
        progress: told how much is done, and of how much.

    Returns:
        A `Result`, with the `mean`, its `standard_error`, and a dict for each of the `examples`.

    >>> import jax, nnjax
    >>> model = nnjax.models.Decoder.llama(vocab=256, width=16, depth=1, heads=2, context=32)
    >>> session = TextSession((model, model.init(jax.random.key(0)), nnjax.data.ByteTokenizer()))
    >>> round(score(session, nnjax.evaluation.make_task(["To be, or not", "to be"])).mean)
    8
    """
    check_int("batch", batch, high=256)
    chat = session.taught_to_chat if chat is None else chat
    context = min(_CONTEXT, session.model.context) if context is None else context

    def likelihoods(examples: list[Example]) -> list[np.ndarray]:
        """Of each example's marked tokens."""
        starts = [mask.index(True, 1) for _, mask in examples]
        sequences = [ids for ids, _ in examples]
        found = session.score(sequences, starts=starts, context=context, progress=progress)
        if not all(np.isfinite(each.log_probabilities).all() for each in found):
            raise NonFiniteError(
                "The model's logits are not finite for this task. Check its weights."
            )
        parts = zip(found, examples, starts, strict=True)
        return [x.log_probabilities[mask[at:]].astype(np.float64) for x, (_, mask), at in parts]

    if task.judge:
        length = max_tokens or max(min(_ANSWER_TOKENS, session.model.context // 2), 1)
        stops = stops_for(task.judge, chat, check_stops(stop))
        rows = _answers(session, task, chat, {"max_tokens": length, "stop": stops}, batch, progress)
    elif task.metric == "perplexity":
        rows = _texts(session.tokenizer, task, likelihoods)
    else:
        rows = _choices(session.tokenizer, task, chat, likelihoods)
    places = ({"example": where} for where, _ in task.examples)
    return Result(task.metric, [place | row for place, row in zip(places, rows, strict=True)])


def _answers(
    session: TextSession,
    task: Task,
    chat: bool,
    options: dict[str, Any],
    batch: int,
    progress: Progress,
) -> Rows:
    assert task.judge
    prompts = [as_asked(each.content.prompt, chat) for each in task.examples]
    lengths = []
    for (where, _), prompt in zip(task.examples, prompts, strict=True):
        with located(where):
            lengths.append(len(prompt_ids(session.tokenizer, prompt)))
            if lengths[-1] >= session.model.context:
                raise InputError(
                    f"The prompt has {lengths[-1]:,} tokens, and the model reads "
                    f"{session.model.context:,} with its answer. Shorten it."
                )
    # The longest go first, so that the first cache serves them all.
    order = sorted(range(len(task)), key=lambda n: -lengths[n])
    rows = {}
    batch = min(batch, len(order))
    for at in range(0, len(order), batch):
        numbers = order[at : at + batch]
        filled = numbers + numbers[-1:] * (batch - len(numbers))  # fewer rows would compile anew
        answers = session.complete([prompts[n] for n in filled], temperature=0, seed=0, **options)
        for n, answer in zip(numbers, answers, strict=False):
            where, question = task.examples[n]
            with located(where):
                value = judged(task.judge, answer.text, question)
            rows[n] = {
                "score": value,
                "prompt": prompt_text(question.prompt),
                "answer": answer.text,
                "expected": question.example.get("answer"),
                "reason": answer.reason,
            }
        progress(len(rows), len(order))
    return [rows[n] for n in range(len(task))]


def _choices(tokenizer: Tokenizer, task: Task, chat: bool, likelihoods: Any) -> Rows:
    examples: list[Example] = []
    for where, each in task.examples:
        prompt = as_asked(each.prompt, chat)
        choices = each.choices
        if isinstance(prompt, str) and not prompt[-1:].isspace():
            choices = [text if text[0].isspace() else f" {text}" for text in choices]
        with located(where):
            if not (found := answer_examples(tokenizer, prompt, choices, ends=False)):
                raise InputError("A choice has no tokens. Give it a text.")
        examples += found

    totals = (float(each.sum()) for each in likelihoods(examples))
    rows = []
    for _, each in task.examples:
        scores = [next(totals) for _ in each.choices]
        lengths = [len(text) if task.metric == "choice-norm" else 1 for text in each.choices]
        best = int(np.argmax(np.divide(scores, lengths)))
        row = {"score": float(best == each.right), "prompt": prompt_text(each.prompt)}
        row |= {"answer": each.choices[best], "expected": each.choices[each.right]}
        rows.append(row | {"log_probabilities": scores})
    return rows


def _texts(tokenizer: Tokenizer, task: Task, likelihoods: Any) -> Rows:
    """Each text is read whole, and its tokens' scores are then dealt out to its passages."""
    groups = list(_whole_texts(task.examples))
    examples = []
    for group in groups:
        with located(group[0].where):
            examples.append(_text_examples(tokenizer, [each.content for each in group]))
    scores = iter(likelihoods([each for own in examples for each in own]))
    rows = []
    for group, own in zip(groups, examples, strict=True):
        nats = -np.concatenate([np.zeros(0), *(next(scores) for _ in own)])
        texts = [_scored_text(each.content) for each in group]
        # Tokenized alone, a passage may gain or lose a token at its edge, which only moves a cut.
        counts = [len(document_ids(tokenizer, text, starts=False, ends=False)) for text in texts]
        cuts = np.cumsum(counts)[:-1] * len(nats) // max(sum(counts), 1)
        for text, part in zip(texts, np.split(nats, cuts), strict=True):
            size = len(text.encode())
            bits = float(part.sum()) / math.log(2)
            rows.append({"score": bits / max(size, 1), "bytes": size, "tokens": len(part)})
    if not any(row["bytes"] and row["tokens"] for row in rows):
        raise InputError("There is nothing to evaluate: every text is empty.")
    return rows


def _whole_texts(examples: list[Record]) -> Iterator[list[Record]]:
    starts = [n for n, each in enumerate(examples) if not getattr(each.content, "continues", False)]
    return (examples[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True))


def _text_examples(tokenizer: Tokenizer, parts: list[Any]) -> list[Example]:
    """A conversation's answers, as they are learned; or every token of a text, after a start."""
    if isinstance(parts[0], Conversation):
        return list(conversation_examples(tokenizer, parts[0]))
    text = "".join(part.text for part in parts)
    start = encode_prompt(tokenizer, "")
    ids = document_ids(tokenizer, text, starts=False, ends=False)
    return [(start + ids, [False] * len(start) + [True] * len(ids))] if ids else []


def _scored_text(content: Any) -> str:
    if not isinstance(content, Conversation):
        return str(content.text)
    answers = (turn for turn in content.messages[1:] if is_learned(turn))
    return "".join(turn.get("reasoning_content", "") + turn["content"] for turn in answers)
