"""Messages as people write them, brought to the one layout that chat templates read."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nnjax.errors import InputError

Message = dict[str, Any]
Messages = str | Sequence[Mapping[str, Any]]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")
_ROLES = {  # OpenAI's names, and those of ShareGPT and its descendants
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bard", "bing"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")  # an answer whose text is the call, in JSON
# Whether a message is learned, in the words of OpenAI, Axolotl, ms-swift and torchtune.
_SWITCHES = {"weight": 1, "train": 1, "training": 1, "loss": 1, "masked": 0}
_UNSUPPORTED = ("train_detail", "training_detail", "loss_scale", "loss_mask", "refusal", "audio")


@dataclass(frozen=True)
class Conversation:
    """Messages to learn from, and `variables` for the template, such as `tools`.

    An answer that is only context has `"weight": 0`.
    """

    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)


def check_messages(messages: Any) -> list[Message]:
    """A copy of a conversation, with each content as one text. A text is a user's message."""
    turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    if not (isinstance(turns, Sequence) and turns):
        raise InputError(
            'messages must be a text, or a list such as [{"role": "user", "content": "Hello"}]; '
            f"got {turns!r:.100}."
        )
    return [_checked(number, turn) for number, turn in enumerate(turns, 1)]


def training_messages(messages: Any) -> list[Message]:
    """As `check_messages`, from any published layout. Unknown roles are refused."""
    if isinstance(messages, Sequence) and not isinstance(messages, str):
        messages = [_translated(number, turn) for number, turn in enumerate(messages, 1)]
    turns = check_messages(messages)
    if not any(turn["role"] == "assistant" for turn in turns[1:]):
        raise InputError(
            'No message is an answer. Add one with "role": "assistant" after a prompt.'
        )
    return turns


def map_texts(function: Callable[[str], str], value: Any) -> Any:
    """Apply a function to each string of a JSON value, keys included."""
    if isinstance(value, Mapping):
        return {map_texts(function, key): map_texts(function, x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(function, each) for each in value]
    return function(value) if isinstance(value, str) else value


def from_json_text(value: Any, what: str) -> Any:
    """Data sets, and every CSV, hold nested values as strings of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise InputError(f"{what} must be JSON; got {value!r:.60}.") from None


def _checked(number: int, turn: Any) -> Message:
    message = {k: v for k, v in turn.items() if v is not None} if isinstance(turn, Mapping) else {}
    if message.get("tool_calls"):
        message = {"content": ""} | message | {"tool_calls": _calls(number, message["tool_calls"])}
    else:
        message.pop("tool_calls", None)  # some templates only ask whether the key is there
    if isinstance(parts := message.get("content"), list | tuple):
        message["content"] = "".join(_text_of(number, part) for part in parts)
    if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
        message |= {"reasoning_content": reasoning, "thinking": reasoning}  # templates read either
    match message.get("role"), message.get("content"), reasoning or "":
        case str(role), str(), str() if role.isalpha():
            return message
    raise InputError(
        f'Message {number} needs a "role", such as "user", and a text as "content"; '
        f"got {turn!r:.100}."
    )


def _text_of(number: int, part: Any) -> str:
    match part:
        case str():
            return part
        case {"text": str(text)} if part.get("type", "text") in _TEXT_PARTS:
            return text
    raise InputError(
        f"Message {number} has the part {part!r:.60}, and the model reads only text. Remove it."
    )


def _calls(number: int, calls: Any) -> list[Message]:
    """In OpenAI's layout, but with the arguments as an object, which templates expect."""
    calls = from_json_text(calls, f"A tool call of message {number}")
    found = []
    for call in calls if isinstance(calls, list | tuple) else [calls]:
        match call:
            case {"function": {"name": str()} as function}:
                outer = dict(call)
            case {"name": str()}:
                function, outer = call, {}
            case _:
                raise InputError(f'A tool call of message {number} needs a "name".')
        what = f"The arguments of message {number}'s tool call"
        arguments = from_json_text(function.get("arguments") or {}, what)
        if not isinstance(arguments, Mapping):
            raise InputError(f"{what} must be a JSON object; got {arguments!r:.60}.")
        inner = dict(function) | {"arguments": arguments}
        found.append({"type": "function"} | outer | {"function": inner})
    return found


def _translated(number: int, turn: Any) -> Any:
    if not isinstance(turn, Mapping):
        return turn
    message = {str(key).lower(): value for key, value in turn.items() if value is not None}
    for theirs, ours in (("from", "role"), ("value", "content"), ("function_call", "tool_calls")):
        if theirs in message and not message.get(ours):
            message[ours] = message.pop(theirs)
    for key in filter(message.get, _UNSUPPORTED):
        raise InputError(f'Message {number} has "{key}", which nnjax cannot honour. Remove it.')
    if "role" not in message:
        return message
    role = str(message["role"]).strip().lower()
    if role in _CALL_ROLES:
        role = "assistant"
        message["tool_calls"] = message.pop("content", None)
    if role not in _ROLES:
        raise InputError(
            f"Message {number} has the role {message['role']!r:.40}. "
            "Use system, user, assistant or tool."
        )
    message["role"] = _ROLES[role]

    for key in sorted(message.keys() & _SWITCHES):
        if (value := message.pop(key)) not in (0, 1):
            raise InputError(f'Message {number} has "{key}": {value!r:.20}. Use 0 or 1.')
        learned = value == _SWITCHES[key]
        if learned and message["role"] != "assistant":
            raise InputError(
                f'Message {number} asks with "{key}" to be learned, but only answers are. '
                'Remove the key, or write the whole conversation as a "text".'
            )
        if not learned and message["role"] == "assistant":
            message["weight"] = 0
    return message
