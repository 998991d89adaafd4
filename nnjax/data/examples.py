"""Conversations and documents as tokens, each marked as learned or not."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nnjax.data._pretrained import PretrainedTokenizer
from nnjax.data._tokenizers import Tokenizer
from nnjax.data.chat import (
    END_THINK,
    PLACEHOLDER,
    PLAIN_STOP,
    QUESTION,
    THINK,
    ChatWriter,
    reply_ends,
)
from nnjax.data.messages import Conversation, Message, Messages, training_messages
from nnjax.errors import InputError

Example = tuple[list[int], list[bool]]


def chat_examples(
    tokenizer: Tokenizer, messages: Messages, *, tools: Sequence[Mapping[str, Any]] | None = None
) -> Iterator[Example]:
    """Tokenize a conversation for supervised fine-tuning.

    Every answer follows the very tokens that `TextSession.chat` would prompt it with.

    Args:
        tokenizer: its chat template is used, if it has one.
        messages: dicts of `role` and `content`. An answer that is empty, or has `"weight": 0`, is
            only context.
        tools: JSON schemas, for the template.

    Returns:
        Pairs of ids and a mask that is True at the answers and at what ends each. There is one
        pair, unless the template rewrites earlier turns; then there is one for each rewriting.

    Raises:
        InputError: if the template would leave out part of the conversation, such as an answer's
            reasoning or its tool calls.

    >>> from nnjax.data import ByteTokenizer
    >>> turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
    >>> [(ids, mask)] = chat_examples(ByteTokenizer(), turns)
    >>> bytes(ids), bytes(token for token, learned in zip(ids, mask) if learned)
    (b'User: Hi\\nAssistant: Yo\\nUser:', b' Yo\\nUser:')
    """
    conversation = Conversation(training_messages(messages), {"tools": tools} if tools else {})
    return conversation_examples(tokenizer, conversation)


def conversation_examples(tokenizer: Tokenizer, conversation: Conversation) -> Iterator[Example]:
    """As `chat_examples`, for messages that have been checked."""
    writer = ChatWriter(tokenizer, conversation.variables)
    ends = reply_ends(tokenizer)
    turns = writer.escape([_without_end(turn, tokenizer, ends) for turn in conversation.messages])
    answers = [n for n, turn in enumerate(turns) if n and is_learned(turn)]
    if not answers:
        return
    _require_whole_prompt(writer, turns[: answers[-1]], conversation.variables)
    ids: list[int] = []
    mask: list[bool] = []
    for n in answers:
        prompt = writer.prompt(turns[:n])
        answer = _answer_text(writer, turns[:n], prompt, turns[n])
        if not writer.template and not (ends and n == answers[-1]):
            answer += PLAIN_STOP
        prompt_ids = writer.encode(prompt)
        answer_ids = _continuation(writer, prompt, prompt_ids, answer)
        if writer.template or (ends and n == answers[-1]):
            answer_ids = _ended(writer, answer_ids, ends, turns[n])
        if prompt_ids[: len(ids)] != ids:
            yield ids, mask
            mask = []
        ids = prompt_ids + answer_ids
        mask = mask + [False] * (len(prompt_ids) - len(mask)) + [True] * len(answer_ids)
    yield ids, mask


def document_ids(
    tokenizer: Tokenizer, text: str, *, starts: bool = True, ends: bool = True
) -> list[int]:
    """A document between the model's start and end tokens, neither of them twice.

    A long one comes in parts, of which only the first `starts` it and only the last `ends` it.
    """
    if not isinstance(tokenizer, PretrainedTokenizer):
        return tokenizer.encode(text)
    ids = tokenizer.encode(text, bare=True)
    start = tokenizer._start_ids
    if starts and ids[: len(start)] != start:
        ids = start + ids
    if not (ends and tokenizer.end_ids):
        return ids
    spelled = tuple(tokenizer.decode([token]) for token in tokenizer.end_ids)
    return ids if text.rstrip().endswith(spelled) else [*ids, tokenizer.end_ids[0]]


def is_learned(turn: Message) -> bool:
    said = turn["content"].strip() or turn.get("reasoning_content") or turn.get("tool_calls")
    return turn["role"] == "assistant" and turn.get("weight") != 0 and bool(said)


def _without_end(turn: Message, tokenizer: Tokenizer, ends: Sequence[int]) -> Message:
    """Some data sets end each answer with the end token, which would be learned as its letters."""
    if turn["role"] == "assistant":
        for spelled in (tokenizer.decode([token]) for token in ends):
            if spelled.strip() and turn["content"].rstrip().endswith(spelled):
                return turn | {"content": turn["content"].rstrip().removesuffix(spelled)}
    return turn


def _require_whole_prompt(
    writer: ChatWriter, turns: list[Message], variables: Mapping[str, Any]
) -> None:
    """An answer that rests on something that the model never sees would teach it to make it up."""
    given = [n for n, turn in enumerate(turns) if turn["role"] in ("system", "tool")]
    if given:
        marks = {n: f"{PLACEHOLDER}{n}." for n in given}
        marked = [turn | {"content": marks.get(n, turn["content"])} for n, turn in enumerate(turns)]
        text = writer.prompt(marked)
        for n in given:
            if marks[n] not in text and turns[n]["content"].strip():
                raise _left_out(writer, f"message {n + 1}, whose role is {turns[n]['role']}")
    for name in ("tools", "documents"):
        if variables.get(name):
            without = ChatWriter(writer.tokenizer, {**variables, name: None})
            if without.prompt(turns) == writer.prompt(turns):
                raise _left_out(writer, f'"{name}"')


def _answer_text(writer: ChatWriter, history: list[Message], prompt: str, answer: Message) -> str:
    """What the model should write after the prompt, with whatever the template puts after that."""
    whole = writer.transcript([*history, answer])
    if whole.startswith(prompt) and not _missing(answer, whole[len(prompt) :]):
        return whole[len(prompt) :]

    # Some templates rewrite the history once it is answered: Mistral's moves the system message.
    prompt = writer.prompt([QUESTION])
    whole = writer.transcript([QUESTION, answer])
    if whole.startswith(prompt) and not _missing(answer, whole[len(prompt) :]):
        return whole[len(prompt) :]

    # Others rewrite the answer: R1's cuts its reasoning. So it goes in for a placeholder.
    content, stand_in = answer["content"], answer | {"content": PLACEHOLDER}
    before, found, after = writer.transcript([QUESTION, stand_in]).partition(PLACEHOLDER)
    opening = prompt.removeprefix(before)
    if opening.strip() == THINK:
        content = opening + _reasoning_and_answer(answer)
    whole = before + content + after if found else before
    if not whole.startswith(prompt):
        raise InputError(
            f"The model's chat template prompts an answer with {prompt[-40:]!r}, but writes a "
            f"finished one after {before[-40:]!r}, so no answer can follow its prompt. "
            'Mend the template, or write the whole conversation as a "text".'
        )
    if missing := _missing(answer, whole[len(prompt) :]):
        raise _left_out(writer, missing)
    return whole[len(prompt) :]


def _reasoning_and_answer(answer: Message) -> str:
    """For a template whose prompt has opened the reasoning already."""
    content = answer["content"]
    if END_THINK in content:
        return str(content.lstrip().removeprefix(THINK).lstrip("\n"))
    if reasoning := answer.get("reasoning_content"):
        return f"{reasoning.strip()}\n{END_THINK}\n\n{content}"
    raise InputError(
        f"The model's chat template starts each answer with {THINK}, and this one has no "
        f'reasoning. Give it "reasoning_content", or start it with {THINK}{END_THINK}.'
    )


def _missing(answer: Message, text: str) -> str | None:
    """The part of an answer that a text lacks. Templates are free with white space."""
    wanted = [
        ("an answer's text", answer["content"].lstrip().removeprefix(THINK)),
        ("an answer's reasoning", answer.get("reasoning_content", "")),
    ]
    for call in answer.get("tool_calls", ()):
        names = [call["function"]["name"], *call["function"]["arguments"]]
        wanted += [("an answer's tool calls", name) for name in names]
    squeezed = "".join(text.split())
    return next((part for part, words in wanted if "".join(words.split()) not in squeezed), None)


def _left_out(writer: ChatWriter, what: str) -> InputError:
    cause = "model's chat template leaves out"
    if not writer.template:
        cause = "model has no chat template, and so no way to write"
    return InputError(
        f"The {cause} {what}. Move that into a message's content, remove it, "
        "or tune a model whose template writes it."
    )


def _continuation(writer: ChatWriter, prompt: str, prompt_ids: list[int], text: str) -> list[int]:
    """The ids of a text that follows the prompt's ids, which must stay as they are."""
    ids = writer.encode(prompt + text)
    if ids[: len(prompt_ids)] == prompt_ids:
        return ids[len(prompt_ids) :]
    # The prompt's last token merged with the text. Alone, the text might be given a leading
    # space, so it is encoded after a character that it does not merge with.
    for character in "\n0.":
        start, ids = writer.encode(character), writer.encode(character + text)
        if ids[: len(start)] == start:
            return ids[len(start) :]
    raise InputError(
        f"The tokenizer joins the answer {text!r:.40} to the template's prompt. Reword its start."
    )


def _ended(writer: ChatWriter, ids: list[int], ends: Sequence[int], answer: Message) -> list[int]:
    """Up to the first token at which a reply stops. A template that writes none gets one."""
    if not ends:
        raise InputError(
            "Neither the model nor its chat template has an end token, so no reply could stop. "
            "Set eos_token in its tokenizer_config.json."
        )
    stop = next((at for at, token in enumerate(ids) if token in ends), None)
    if stop is None:
        return [*ids, ends[0]]
    end = writer.tokenizer.decode(ids[stop : stop + 1])
    if end and end in answer["content"]:
        raise InputError(f"An answer holds {end!r}, at which a reply would stop. Remove it.")
    return ids[: stop + 1]
