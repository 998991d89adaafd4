"""The prompts that a `TextSession` takes: a text, its ids or a conversation, or a list of them."""

import secrets
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from nnjax.data import Tokenizer
from nnjax.data.chat import encode_chat, fit_chat
from nnjax.data.messages import Conversation, Messages
from nnjax.decoding.generator import check_prompt
from nnjax.decoding.text import encode_prompt, is_conversation
from nnjax.errors import InputError
from nnjax.models import LanguageModel

Prompt = Messages | Conversation | Sequence[int]


def is_single(prompt: Any) -> bool:
    """Whether this is one prompt, and not a list of them."""
    listed = isinstance(prompt, list | tuple) and bool(prompt)
    return not (listed and isinstance(prompt[0], str | list | tuple | np.ndarray | Conversation))


def encode_to_answer(
    model: LanguageModel, tokenizer: Tokenizer, prompt: Any, max_tokens: int
) -> tuple[list[int], int]:
    """The ids, and how many of a conversation's messages were left out to make room."""
    if not is_conversation(prompt):
        return encode_whole(model, tokenizer, prompt), 0
    turns, variables = _turns_and_variables(prompt)
    ids, forgotten = fit_chat(tokenizer, turns, model.context, max_tokens, variables)
    if len(ids) >= model.context:
        raise InputError(
            f"The last turn, with any system message, makes {len(ids):,} tokens, and the "
            f"model reads {model.context:,} with its answer. Shorten it."
        )
    return ids, forgotten


def encode_whole(model: LanguageModel, tokenizer: Tokenizer, prompt: Any) -> list[int]:
    """All of a prompt's ids, however many."""
    if is_conversation(prompt):
        return encode_chat(tokenizer, *_turns_and_variables(prompt))
    if isinstance(prompt, str):
        return encode_prompt(tokenizer, prompt)
    if not isinstance(prompt, list | tuple | range | np.ndarray | jax.Array):
        raise InputError(f"A prompt is a text, its ids or a conversation; got {prompt!r:.80}.")
    return check_prompt(prompt, model)


def seeds_for(seed: Any, count: int) -> Sequence[int]:
    """One for each prompt, from a list, one for all, or None for random ones."""
    if not isinstance(seed, Sequence):
        return [secrets.randbits(32) if seed is None else seed for _ in range(count)]
    if len(seed) != count:
        raise InputError(f"There are {count} prompts and {len(seed)} seeds.")
    return seed


def _turns_and_variables(prompt: Any) -> tuple[Messages, dict[str, Any]]:
    return (prompt.messages, prompt.variables) if isinstance(prompt, Conversation) else (prompt, {})
