"""A conversation as tokens: the prompt that a chat model gets, and the tokens that end its turn."""

import bisect
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from nnjax.data._pretrained import PretrainedTokenizer
from nnjax.data._template import TemplateError, render
from nnjax.data._tokenizers import Tokenizer
from nnjax.data.messages import Message, Messages, check_messages, map_texts
from nnjax.data.records import JSON_LINES
from nnjax.errors import InputError

PLAIN_STOP = "\nUser:"
PLACEHOLDER = "Qzxv"  # for a text, to see what a template writes around it
THINK, END_THINK = "<think>", "</think>"
QUESTION = {"role": "user", "content": "?"}


def has_template(tokenizer: Tokenizer) -> bool:
    """If not, a conversation is lines of `Role: text`, and a reply ends at `PLAIN_STOP`."""
    return isinstance(tokenizer, PretrainedTokenizer) and bool(tokenizer.chat_template)


def was_taught_to_chat(tokenizer: Tokenizer, metadata: Mapping[str, Any]) -> bool:
    """Whether a model has a template, or its checkpoint says that it learned conversations."""
    match metadata:
        case {"chats": bool(chats)}:
            return chats or has_template(tokenizer)
        case {"training": {"texts": list(paths)}}:  # from before checkpoints said so
            return has_template(tokenizer) or any(
                str(x).lower().endswith(JSON_LINES) for x in paths
            )
    return has_template(tokenizer)


def encode_chat(
    tokenizer: Tokenizer, messages: Messages, variables: Mapping[str, Any] | None = None
) -> list[int]:
    """The conversation, up to the start of the assistant's reply."""
    writer = ChatWriter(tokenizer, variables)
    turns = check_messages(messages)
    if not writer.template:
        try:
            tokenizer.encode(writer.prompt([turn | {"content": ""} for turn in turns]))
        except InputError:
            raise InputError(
                "This model was not taught to chat: it has no tokens for the lines `User:` and "
                "`Assistant:` of a conversation. Give it a text to continue instead."
            ) from None
    return writer.encode(writer.prompt(writer.escape(turns)))


def fit_chat(
    tokenizer: Tokenizer,
    messages: Messages,
    context: int,
    max_tokens: int,
    variables: Mapping[str, Any] | None = None,
) -> tuple[list[int], int]:
    """`encode_chat` of the newest turns that fit, and how many messages were left out.

    They leave room for an answer, up to a quarter of the context. System messages and the last
    turn always stay, so the ids may still be too many.
    """
    turns = check_messages(messages)
    room = context - min(max_tokens, context // 4)
    if len(ids := encode_chat(tokenizer, turns, variables)) <= room:
        return ids, 0

    def since(start: int) -> list[Message]:
        return [turn for n, turn in enumerate(turns) if n >= start or turn["role"] == "system"]

    def fits(start: int) -> bool:
        return len(encode_chat(tokenizer, since(start), variables)) <= room

    starts = [n for n, turn in enumerate(turns) if turn["role"] == "user"] or [0]
    kept = since(starts[bisect.bisect(starts[:-1], False, key=fits)])
    return encode_chat(tokenizer, kept, variables), len(turns) - len(kept)


def hidden_in_replies(tokenizer: Tokenizer, markup: str = "") -> frozenset[int]:
    """The special tokens, but for those around reasoning and those that `markup` spells."""
    controls = tokenizer._controls if isinstance(tokenizer, PretrainedTokenizer) else {}
    shown = THINK + END_THINK + markup
    return frozenset(token for spelling, token in controls.items() if spelling not in shown)


def reply_ends(tokenizer: Tokenizer) -> tuple[int, ...]:
    """The model's end tokens, and the one with which its template ends an answer.

    They differ in a base model such as Qwen's, which is taught the second when it is tuned.
    """
    ends = tuple(getattr(tokenizer, "end_ids", ()))
    if isinstance(tokenizer, PretrainedTokenizer) and tokenizer.chat_template:
        with suppress(TemplateError):
            ending = _ending(tokenizer.chat_template, *tokenizer.special.items())
            for token in tokenizer.encode(ending, bare=True):
                if token in ends or token in tokenizer._controls.values():
                    return tuple(dict.fromkeys([*ends, token]))
    return ends


def plain(turns: Sequence[Mapping[str, Any]]) -> str:
    """A conversation for a model that has no template."""
    return "\n".join(f"{turn['role'].capitalize()}: {turn['content']}" for turn in turns)


class ChatWriter:
    """From messages to text to ids. Messages are escaped first, so that none can forge a turn."""

    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self._pretrained = tokenizer if isinstance(tokenizer, PretrainedTokenizer) else None
        self.template = self._pretrained.chat_template if self._pretrained else None
        special = self._pretrained.special if self._pretrained else {}
        self._variables = special | self._escaped(variables or {})

    def escape(self, turns: list[Message]) -> list[Message]:
        """A reply may hold the tags around its reasoning, even where they are special tokens."""
        tags = THINK, END_THINK
        return [self._escaped(turn, tags if turn["role"] == "assistant" else ()) for turn in turns]

    def prompt(self, turns: list[Message]) -> str:
        """The text up to the start of the assistant's next reply."""
        if not self.template:
            return plain(turns) + "\nAssistant:"
        return _write(self.template, turns, self._variables, prompting=True)

    def transcript(self, turns: list[Message]) -> str:
        """The text of a conversation that is over."""
        if not self.template:
            return plain(turns)
        return _write(self.template, turns, self._variables, prompting=False)

    def encode(self, text: str) -> list[int]:
        """A template writes the start token itself."""
        if self._pretrained is None:
            return self.tokenizer.encode(text)
        start = [] if self.template else self._pretrained._start_ids
        return start + self._pretrained._encode_escaped(text)

    def _escaped(self, value: Any, but: Sequence[str] = ()) -> Any:
        if (tokenizer := self._pretrained) is None:
            return value
        return map_texts(lambda text: tokenizer._escape(text, but), value)


def _write(
    template: str, turns: list[Message], variables: dict[str, Any], *, prompting: bool
) -> str:
    if any("tool_calls" in turn for turn in turns) and _wants_arguments_as_text(template):
        turns = list(map(_with_arguments_as_text, turns))
    given = {"messages": turns, "add_generation_prompt": prompting}
    return render(template, {"tools": None, "documents": None} | variables | given)


@lru_cache(maxsize=8)
def _ending(template: str, *special: tuple[str, str]) -> str:
    """What the template writes after an answer."""
    turns = [QUESTION, {"role": "assistant", "content": PLACEHOLDER}]
    return _write(template, turns, dict(special), prompting=False).partition(PLACEHOLDER)[2]


@lru_cache(maxsize=8)
def _wants_arguments_as_text(template: str) -> bool:
    """Most templates turn a call's arguments into JSON. Some expect that to have been done."""
    function = {"name": "f", "arguments": {PLACEHOLDER: 1}}
    call = {"id": "123456789", "type": "function", "function": function}
    answer = {"role": "assistant", "content": "", "tool_calls": [call]}
    variables = {"bos_token": "", "eos_token": "", "tools": None}

    def writes_json(answer: Message) -> bool:
        with suppress(TemplateError):
            text = render(template, variables | {"messages": [QUESTION, answer]})
            return f'"{PLACEHOLDER}"' in text
        return False

    return not writes_json(answer) and writes_json(_with_arguments_as_text(answer))


def _with_arguments_as_text(turn: Message) -> Message:
    def spelled(call: Message) -> Message:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    if "tool_calls" not in turn:
        return turn
    return turn | {"tool_calls": list(map(spelled, turn["tool_calls"]))}
