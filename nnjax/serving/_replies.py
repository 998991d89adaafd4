"""The shapes of a completion and of a chat's reply, each whole or as server-sent events."""

import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

from nnjax.data import Tokenizer
from nnjax.data.spelling import token_bytes
from nnjax.decoding.job import Scored
from nnjax.serving._answers import Delta
from nnjax.serving._requests import Chat, CompletionRequest, Generation
from nnjax.serving.errors import ApiError
from nnjax.serving.json_response import dumps

Object = dict[str, Any]
_LEAST = -9999.0  # what OpenAI reports for a token that is all but impossible


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int


class Reply(Protocol):
    """A stream is its `opening`, the `events` of each delta, and its `closing` or its `failure`."""

    def whole(self, choices: Sequence[Sequence[Delta]], usage: Usage) -> Object: ...
    def opening(self, choices: int) -> Iterator[str]: ...
    def events(self, index: int, delta: Delta) -> Iterator[str]: ...
    def closing(self, usage: Usage) -> Iterator[str]: ...
    def failure(self, error: ApiError) -> Iterator[str]: ...


class _Choices:
    """What both shapes share. A subclass gives `_choice`."""

    PREFIX: str
    WHOLE: str
    CHUNK: str

    def __init__(self, model: str, tokenizer: Tokenizer, body: Generation, scored: bool) -> None:
        self._tokenizer, self._scored = tokenizer, scored
        self._counted = bool(body.stream_options and body.stream_options.include_usage)
        name = f"{self.PREFIX}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}

    def whole(self, choices: Sequence[Sequence[Delta]], usage: Usage) -> Object:
        done = [self._choice(n, deltas, streamed=False) for n, deltas in enumerate(choices)]
        return self._head | {"object": self.WHOLE, "choices": done, "usage": _counts(usage)}

    def opening(self, choices: int) -> Iterator[str]:
        yield from ()

    def events(self, index: int, delta: Delta) -> Iterator[str]:
        """A choice's reason comes in a chunk of its own."""
        if self._says_something(index, delta):
            yield self._event(self._choice(index, [replace(delta, reason=None)], streamed=True))
        if delta.reason:
            yield self._event(self._choice(index, [Delta(reason=delta.reason)], streamed=True))

    def closing(self, usage: Usage) -> Iterator[str]:
        if self._counted:
            yield self._event(usage=_counts(usage))
        yield "data: [DONE]\n\n"

    def failure(self, error: ApiError) -> Iterator[str]:
        yield f"data: {dumps(error.body)}\n\n"

    def _says_something(self, index: int, delta: Delta) -> bool:
        return bool(delta.text or delta.reasoning or delta.calls or _scores([delta]))

    def _event(self, *choices: Object, usage: Object | None = None) -> str:
        chunk = self._head | {"object": self.CHUNK, "choices": choices}
        return f"data: {dumps(chunk | ({'usage': usage} if self._counted else {}))}\n\n"

    def _choice(self, index: int, deltas: Sequence[Delta], *, streamed: bool) -> Object:
        raise NotImplementedError


class ChatReply(_Choices):
    PREFIX = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, model: str, tokenizer: Tokenizer, body: Chat) -> None:
        super().__init__(model, tokenizer, body, body.logprobs)

    def opening(self, choices: int) -> Iterator[str]:
        delta = {"role": "assistant", "content": "", "refusal": None}
        return (self._event(_choice(n, None, None, delta=delta)) for n in range(choices))

    def _choice(self, index: int, deltas: Sequence[Delta], *, streamed: bool) -> Object:
        last, logprobs = deltas[-1], None
        if self._scored:
            rows = (list(map(self._entry, scores)) for scores in _scores(deltas))
            content = [own | {"top_logprobs": best} for own, *best in rows]
            logprobs = {"content": content, "refusal": None}
        calls = [
            {"id": call.id, "type": "function"}
            | {"function": {"name": call.name, "arguments": call.spelled_arguments}}
            | ({"index": n} if streamed else {})
            for n, call in enumerate(last.calls)
        ]
        text, reasoning = "".join(d.text for d in deltas), "".join(d.reasoning for d in deltas)
        parts = {"content": text, "reasoning_content": reasoning, "tool_calls": calls}
        said = {name: part for name, part in parts.items() if part}
        if streamed:
            return _choice(index, last.reason, logprobs, delta=said)
        message = {"role": "assistant", "content": None if calls else "", "refusal": None} | said
        return _choice(index, last.reason, logprobs, message=message)

    def _entry(self, scored: Scored) -> Object:
        spelled = token_bytes(self._tokenizer, scored[0])
        text = spelled.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(scored[1], _LEAST), "bytes": list(spelled)}


class CompletionReply(_Choices):
    """`prompts` has each choice's prompt, as text and as ids, which `echo` puts before its text."""

    PREFIX = "cmpl"
    WHOLE = "text_completion"
    CHUNK = "text_completion"

    def __init__(
        self,
        model: str,
        tokenizer: Tokenizer,
        body: CompletionRequest,
        prompts: Sequence[tuple[str, Sequence[int]]],
    ) -> None:
        super().__init__(model, tokenizer, body, body.logprobs is not None)
        self._echo = body.echo
        self._unsent = dict(enumerate(prompts)) if body.echo else {}
        self._offsets = [len(text) for text, _ in prompts]

    def _says_something(self, index: int, delta: Delta) -> bool:
        return index in self._unsent or bool(delta.text or _scores([delta], ends=self._echo))

    def _choice(self, index: int, deltas: Sequence[Delta], *, streamed: bool) -> Object:
        start, ids = self._unsent.pop(index, ("", ()))
        text = start + "".join(delta.text for delta in deltas)
        logprobs = None
        if self._scored:
            # Whoever scores a prompt takes the last entry for the new token, so an end token stays.
            scores = _scores(deltas, ends=self._echo)
            logprobs = self._logprobs(index, ids, [*deltas[0].prompt_scores[: len(ids)], *scores])
        return _choice(index, deltas[-1].reason, logprobs, text=text)

    def _logprobs(self, index: int, prompt: Sequence[int], scores: list[list[Scored]]) -> Object:
        """A prompt's first token has no score."""
        first = [None] * len(prompt[:1])
        ids = [*prompt[:1], *(own[0] for own, *_ in scores)]
        spelled = [token_bytes(self._tokenizer, token) for token in ids]
        characters = [sum(byte & 0xC0 != 0x80 for byte in token) for token in spelled]
        # Counted from the prompt's end, since its first tokens may be no part of its text.
        start = self._offsets[index] - sum(characters[: len(prompt)])
        *offsets, self._offsets[index] = accumulate(characters, initial=start)
        best = [dict(map(self._entry, [*others, own])) for own, *others in scores]
        return {
            "tokens": list(map(_name, spelled)),
            "token_logprobs": [*first, *(max(own[1], _LEAST) for own, *_ in scores)],
            "top_logprobs": [*first, *best],
            "text_offset": [max(offset, 0) for offset in offsets],
        }

    def _entry(self, scored: Scored) -> tuple[str, float]:
        return _name(token_bytes(self._tokenizer, scored[0])), max(scored[1], _LEAST)


def _name(token: bytes) -> str:
    """A part of a character is named by its bytes, as OpenAI does, to keep names apart."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _scores(deltas: Sequence[Delta], *, ends: bool = False) -> list[list[Scored]]:
    """Of the text's tokens, and with `ends`, of the end token too."""
    return [row for d in deltas for row in (d.scores[:-1] if d.ends and not ends else d.scores)]


def _counts(usage: Usage) -> Object:
    return usage._asdict() | {"total_tokens": sum(usage)}


def _choice(index: int, reason: str | None, logprobs: Object | None, **content: Any) -> Object:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}
