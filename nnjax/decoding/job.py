"""One continuation: what was asked for, how far it has come, and when it is over."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from nnjax.decoding.constraints import Grammar
from nnjax.decoding.programs import NOT_FINITE
from nnjax.decoding.sampling import Sampling
from nnjax.decoding.text import TextStream
from nnjax.errors import NonFiniteError

Scored = tuple[int, float]  # a token and its log-probability


@dataclass(frozen=True)
class Request:
    """`alternatives` asks for each token's log-probability, and for that many of the best."""

    prompt: Sequence[int]
    max_tokens: int
    seed: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    end_ids: Collection[int] = ()
    stride: int = 1
    grammar: Grammar | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)
    alternatives: int | None = None
    scores_prompt: bool = False


@dataclass(frozen=True)
class Piece:
    """What a run adds. `scores`, if asked for, has for each id its own and then the best."""

    text: str = ""
    ids: list[int] = field(default_factory=list)
    scores: list[list[Scored]] = field(default_factory=list)
    reason: str | None = None  # on the last piece, `stop` or `length`
    ends: bool = False  # whether the last id only ended the text, and is no part of it


class Job:
    """The host's copy of a row. Without a `text`, its pieces have only ids.

    `window` and `drawn` follow the device, which may run past a stop string. `cached` may be less
    than the device's count, and never more.
    """

    def __init__(self, request: Request, text: TextStream | None = None) -> None:
        self.request = request
        self.text = text
        self.row = -1
        self.window = list(request.prompt)
        self.cached = 0
        self.drawn = 0
        self.guide = request.grammar and request.grammar.guide(request.end_ids)
        self.prompt_scores: list[list[Scored]] = []  # of each token but the first
        self.checked = True  # whether finite logits have shown that all it cached is finite

    @property
    def behind(self) -> int:
        """How many tokens must be cached before the next can be drawn."""
        return len(self.window) - 1 - self.cached

    def follow(self, ids: list[int], context: int) -> None:
        """Do to the window what the device did in drawing these."""
        for token in ids:
            self.window.append(token)
            self.drawn += 1
            self.cached = len(self.window) - 1
            if len(self.window) > context:
                del self.window[: self.request.stride]
                self.cached = 0
        self.checked |= bool(ids)

    def take(self, ids: list[int], scores: list[list[Scored]]) -> Piece:
        """The newest ids as a piece, cut at whatever ends the text."""
        end = next((n for n, token in enumerate(ids) if self._is_end(token)), None)
        ends, said = end is not None, ids[:end]
        text, stopped = "", False
        if self.text is not None:
            # A stop string is looked for after each token, so that the ids end with it.
            groups = [said[n : n + 1] for n in range(len(said))] if self.text.stops else [said]
            for n, group in enumerate(groups, 1):
                text += self.text.add(group)
                if self.text.stopped:
                    ends, said = False, said[:n]
                    break
            stopped = self.text.stopped
        stopped = stopped or ends or bool(self.guide and self.guide.finished)
        full = self.drawn >= self.request.max_tokens
        if self.text is not None and (stopped or full):
            text += self.text.add([], last=True)
            stopped |= self.text.stopped
        count = len(said) + ends
        reason = "stop" if stopped else "length" if full else None
        return Piece(text, ids[:count], scores[:count], reason, ends)

    def _is_end(self, token: int) -> bool:
        return token in self.request.end_ids or bool(self.guide and not self.guide.advance(token))


def check_finite(ids: list[int]) -> None:
    if NOT_FINITE in ids:
        raise NonFiniteError("The model's logits are not finite for this text. Check its weights.")
