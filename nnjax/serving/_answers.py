"""Reading an answer as it is written: its reasoning, its text, and its calls of tools."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnjax.data.chat import END_THINK, THINK
from nnjax.decoding.job import Piece, Scored
from nnjax.decoding.text import open_end
from nnjax.serving._tools import ParsedCall, Toolbox, spell_calls


@dataclass(frozen=True)
class Delta:
    """What a piece adds to an answer. `scores` and `ends` are the piece's own."""

    text: str = ""
    reasoning: str = ""
    calls: Sequence[ParsedCall] = ()
    scores: Sequence[list[Scored]] = ()
    prompt_scores: Sequence[list[Scored]] = ()
    ends: bool = False
    reason: str | None = None  # on the last one, `stop`, `length` or `tool_calls`


class AnswerReader:
    """With neither `reasons` nor `tools`, all of an answer is text.

    One that `reasons` may start with its reasoning in tags. If it is `thinking`, the prompt has
    opened them.
    """

    def __init__(
        self,
        *,
        is_reply: bool = False,
        reasons: bool = False,
        thinking: bool = False,
        tools: Toolbox | None = None,
    ) -> None:
        self._is_reply, self._tools = is_reply, tools
        self._part = "text"
        if reasons:
            self._part = "reasoning" if thinking else "start"
        self._held, self._said = "", ""
        self._fresh = self._part == "reasoning"  # blanks at the start of such a part are dropped
        self._calls: Sequence[ParsedCall] = ()

    @property
    def transcript(self) -> str:
        """The answer as its client will send it back."""
        return self._said.strip() + spell_calls(self._calls) if self._is_reply else self._said

    def read(self, piece: Piece, prompt_scores: Sequence[list[Scored]] = ()) -> Delta:
        """A call is given whole, with the last piece."""
        self._held += piece.text
        last = bool(piece.reason)
        reasoning = ""
        text = ""
        reason = piece.reason
        if self._part == "start":
            start = self._held.lstrip()
            if start.startswith(THINK):
                self._part = "reasoning"
                self._held = start.removeprefix(THINK)
                self._fresh = True
            elif last or not THINK.startswith(start):
                self._part = "text"
        if self._part == "reasoning":
            reasoning = self._until(END_THINK, last, then="text")
            if self._part == "text":
                self._held, self._fresh = self._held.removeprefix(END_THINK), True
        if self._part == "text" and self._tools:
            text = self._until(self._tools.format.marker, last, then="calls")
        elif self._part == "text":
            text = self._take(len(self._held))
        if self._part == "calls" and self._tools and last:
            self._calls = self._tools.parse(self._held)
            if not self._calls:
                text += self._tools.without_markup(self._held)
            elif reason == "stop":
                reason = "tool_calls"
        self._said += text
        return Delta(text, reasoning, self._calls, piece.scores, prompt_scores, piece.ends, reason)

    def _until(self, marker: str, last: bool, then: str) -> str:
        """What surely comes before the marker, at which the next part begins."""
        if (found := self._held.find(marker)) >= 0:
            self._part = then
            return self._take(found)
        return self._take(len(self._held) if last else open_end(self._held, [marker]))

    def _take(self, count: int) -> str:
        text = self._held[:count]
        self._held = self._held[count:]
        if self._fresh:
            text = text.lstrip()
            self._fresh = not text
        return text
