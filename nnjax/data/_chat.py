"""A conversation as tokens. A model's template is someone else's code, so it runs in a sandbox."""

import json
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from nnjax._extras import require
from nnjax.data._pretrained import PretrainedTokenizer
from nnjax.data._tokenizers import Tokenizer
from nnjax.errors import InputError

Messages = str | Sequence[Mapping[str, str]]
PLAIN_STOP = "\nUser:"
_MOST_CHARACTERS = 2**26


def has_template(tokenizer: Tokenizer) -> bool:
    """If not, a conversation is lines of `Role: text`, and a reply ends at `PLAIN_STOP`."""
    return isinstance(tokenizer, PretrainedTokenizer) and tokenizer.chat_template is not None


def encode_chat(tokenizer: Tokenizer, messages: Messages, *, answered: bool = False) -> list[int]:
    """The conversation, up to the start of the assistant's reply unless it is `answered`."""
    turns = check_messages(messages)
    if not (isinstance(tokenizer, PretrainedTokenizer) and tokenizer.chat_template):
        return tokenizer.encode(plain(turns) + ("" if answered else "\nAssistant:"))

    # A message that spells a special token could forge a turn. Each such spelling goes through the
    # template as a marker, and comes back as ordinary text.
    controls, marker = sorted(tokenizer._control_texts, key=len, reverse=True), secrets.token_hex(8)
    if controls:
        spelled = re.compile("|".join(map(re.escape, controls)))
        for turn in turns:
            turn["content"] = spelled.sub(
                lambda found: f"{marker}{controls.index(found[0])}{marker}", turn["content"]
            )
    variables = {"messages": turns, "add_generation_prompt": not answered}
    text = _render(tokenizer.chat_template, **variables, **tokenizer.special)
    ids = []
    for n, part in enumerate(re.split(rf"{marker}(\d+){marker}", text)):
        literal = n % 2
        ids += (
            tokenizer._encode_literally(controls[int(part)])
            if literal
            else tokenizer.encode(part, bare=True)
        )
    return ids


def plain(turns: Sequence[Mapping[str, str]]) -> str:
    """A conversation for a model that has no template."""
    return "\n".join(f"{turn['role'].capitalize()}: {turn['content']}" for turn in turns)


def check_messages(messages: Any) -> list[dict[str, str]]:
    """A copy of a conversation. A text is one message from the user."""
    turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    for turn in turns if isinstance(turns, Sequence) and turns else [turns]:
        match turn:
            case {"role": str(role), "content": str()} if role.isalpha() and turn is not turns:
                continue
        raise InputError(
            'messages must be a text, or a list such as [{"role": "user", "content": "Hello"}]; '
            f"got {turn!r:.100}."
        )
    return [dict(turn) for turn in turns]


def _render(source: str, **variables: Any) -> str:
    sandbox = require("jinja2.sandbox", "hub", "A chat template")
    try:
        pieces, length = [], 0
        for piece in _compile(sandbox, source).generate(**variables):
            pieces.append(piece)
            if (length := length + len(piece)) > _MOST_CHARACTERS:
                raise ValueError(f"it wrote over {_MOST_CHARACTERS:,} characters")
    except Exception as error:  # a template can raise whatever Python can
        raise InputError(
            f"The model's chat template failed: {error}. Check the roles and their order, "
            "or write the prompt yourself and use generate."
        ) from None
    return "".join(pieces)


@lru_cache(maxsize=8)
def _compile(sandbox: Any, source: str) -> Any:
    """With the settings and helpers that transformers gives a template."""

    def refuse(message: str) -> None:
        raise ValueError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals |= {
        "raise_exception": refuse,
        "strftime_now": lambda form: time.strftime(form),
    }
    environment.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
    # A `generation` block only marks the assistant's words for training.
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1with\2", source)
    return environment.from_string(re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endwith", source))
