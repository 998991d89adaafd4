"""The two shapes of an answer, each whole or as a stream of chunks."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from nnjax.data import Tokenizer
from nnjax.serving._job import Piece, Scored

Object = dict[str, Any]
_LEAST = -9999.0  # what OpenAI reports for a token that is all but impossible


class Reply:
    """What both share. A subclass gives `choice`, and `opening` for the start of a stream."""

    PREFIX: str
    WHOLE: str
    CHUNK: str

    def __init__(self, model: str, tokenizer: Tokenizer, *, scored: bool) -> None:
        self._tokenizer, self.scored = tokenizer, scored
        name = f"{self.PREFIX}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}

    def whole(self, choices: Sequence[Sequence[Piece]], usage: Object) -> Object:
        done = [self.choice(n, pieces, streamed=False) for n, pieces in enumerate(choices)]
        return self._head | {"object": self.WHOLE, "choices": done, "usage": usage}

    def chunk(self, *choices: Object) -> Object:
        return self._head | {"object": self.CHUNK, "choices": choices}

    def opening(self, index: int) -> Object | None:
        raise NotImplementedError

    def choice(self, index: int, pieces: Sequence[Piece], *, streamed: bool) -> Object:
        raise NotImplementedError

    def _spell(self, scored: Scored) -> tuple[str, float]:
        # Said twice, since some tokenizers drop the space that starts a text.
        once, twice = (self._tokenizer.decode([scored[0]] * n) for n in (1, 2))
        return twice[len(once) :] or once, max(scored[1], _LEAST)


class ChatReply(Reply):
    PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self, index: int) -> Object:
        delta = {"role": "assistant", "content": "", "refusal": None}
        return _choice(index, None, None, delta=delta)

    def choice(self, index: int, pieces: Sequence[Piece], *, streamed: bool) -> Object:
        text, logprobs = "".join(piece.text for piece in pieces), None
        if self.scored:
            rows = [list(map(self._entry, piece.scores)) for piece in pieces if piece.scores]
            content = [own | {"top_logprobs": best} for own, *best in rows]
            logprobs = {"content": content, "refusal": None}
        if streamed:
            return _choice(
                index, pieces[-1].reason, logprobs, delta={"content": text} if text else {}
            )
        message = {"role": "assistant", "content": text, "refusal": None}
        return _choice(index, pieces[-1].reason, logprobs, message=message)

    def _entry(self, scored: Scored) -> Object:
        text, score = self._spell(scored)
        whole = "\ufffd" not in text  # and not some bytes of a character
        return {"token": text, "logprob": score, "bytes": list(text.encode()) if whole else None}


class CompletionReply(Reply):
    """`prompts` has each choice's prompt as text, which `echo` puts before its continuation."""

    PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: str, tokenizer: Tokenizer, prompts: Sequence[str], *, scored: bool, echo: bool
    ) -> None:
        super().__init__(model, tokenizer, scored=scored)
        self._starts = [prompt * echo for prompt in prompts]
        self._offsets = list(map(len, prompts))

    def opening(self, index: int) -> Object | None:
        return _choice(index, None, None, text=start) if (start := self._starts[index]) else None

    def choice(self, index: int, pieces: Sequence[Piece], *, streamed: bool) -> Object:
        text = "".join([self._starts[index] * (not streamed), *(piece.text for piece in pieces)])
        logprobs = self._logprobs(index, pieces) if self.scored else None
        return _choice(index, pieces[-1].reason, logprobs, text=text)

    def _logprobs(self, index: int, pieces: Sequence[Piece]) -> Object:
        table: Object = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for piece in (piece for piece in pieces if piece.scores):
            own, *best = map(self._spell, piece.scores)
            table["tokens"].append(own[0])
            table["token_logprobs"].append(own[1])
            table["top_logprobs"].append(dict([*best, own]))
            table["text_offset"].append(self._offsets[index])
            self._offsets[index] += len(own[0])
        return table


def _choice(index: int, reason: str | None, logprobs: Object | None, **content: Any) -> Object:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}
