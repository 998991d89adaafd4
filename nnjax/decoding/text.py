"""Between text and ids: starting a prompt, and turning a stream of ids into one of text."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from nnjax.data import PretrainedTokenizer, Tokenizer
from nnjax.data.chat import PLAIN_STOP, has_template, hidden_in_replies, reply_ends
from nnjax.data.messages import Conversation
from nnjax.errors import InputError

_LOOKBACK = 8  # tokens


def require_tokenizer(tokenizer: Tokenizer | None, source: str) -> Tokenizer:
    """The tokenizer that came with a model, if one did."""
    if tokenizer is None:
        raise InputError(
            f"{source} has no tokenizer that nnjax reads. Save it with nnjax.save(tokenizer=...), "
            "put a tokenizer.json in its Hugging Face folder, or give (model, params, tokenizer)."
        )
    return tokenizer


def check_tokenizer(tokenizer: Tokenizer, vocab: int) -> None:
    """Refuse a foreign vocabulary.

    A pretrained model may have spare tokens, and its tokenizer added ones, such as for padding.
    """
    fits = tokenizer.vocab_size == vocab
    if isinstance(tokenizer, PretrainedTokenizer):
        fits = all(token in tokenizer._added for token in range(vocab, tokenizer.vocab_size))
    if not fits:
        raise InputError(
            f"The tokenizer has {tokenizer.vocab_size} tokens and the model {vocab}; "
            "use the tokenizer that the model was trained with."
        )


def encode_prompt(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """An empty prompt is the token that starts a text, or else a newline, or else token 0."""
    if ids := tokenizer.encode(prompt):
        return ids
    if isinstance(tokenizer, PretrainedTokenizer):
        start = tokenizer.token_id(tokenizer.special.get("bos_token", ""))
        if ids := [*tokenizer.end_ids[:1]] if start is None else [start]:
            return ids
    try:
        return tokenizer.encode("\n") or [0]
    except InputError:
        return [0]


class TextStream:
    """Ids in, text out. No piece ends inside a character or holds any part of a stop string.

    Of a tokenizer it needs only `decode`. The `hidden` ids have no text.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        hidden: Collection[int] = (),
    ) -> None:
        self.tokenizer = tokenizer
        self.stops = stops
        self.stopped = False
        self._hidden = hidden
        # Some tokenizers drop the space that starts a text, so new ids are decoded after old ones.
        self._before = _last_characters(tokenizer, prompt)
        self._new: list[int] = []
        self._held = ""  # might be the start of a stop string
        self._unwanted = ""  # at the start

    @classmethod
    def reply(cls, tokenizer: Tokenizer, stops: Sequence[str] = (), markup: str = "") -> Self:
        """An answer in a chat. It is a text of its own, without the space after the prompt.

        Special tokens are left out, but for those that `markup` spells.
        """
        hidden = hidden_in_replies(tokenizer, markup)
        if has_template(tokenizer):
            return cls(tokenizer, [], stops, hidden)
        stream = cls(tokenizer, [], [*stops, PLAIN_STOP], hidden)
        stream._unwanted = " "
        return stream

    def add(self, ids: Sequence[int], *, last: bool = False) -> str:
        """The text that these ids settle. With `last`, nothing is held back."""
        if self.stopped:
            return ""
        self._new += [token for token in ids if token not in self._hidden]
        new = self._new_text()
        text = self._held + new.removeprefix(self._unwanted)
        if not (last or self._is_settled(new) or any(stop in text for stop in self.stops)):
            return ""
        self._before, self._new = self._new or self._before, []
        self._unwanted = "" if new else self._unwanted

        if found := [stop for stop in self.stops if stop in text]:
            self.stopped = True
            # The first to be complete wins, however the ids were grouped.
            _, start = min((text.find(stop) + len(stop), text.find(stop)) for stop in found)
            return text[:start]
        cut = len(text) if last else open_end(text, self.stops)
        self._held = text[cut:]
        return text[:cut]

    def _new_text(self) -> str:
        decode = self.tokenizer.decode
        before, whole = decode(self._before), decode(self._before + self._new)
        return whole[len(before) :] if whole.startswith(before) else decode(self._new)

    def _is_settled(self, text: str) -> bool:
        """A character's last bytes may follow, and one bad byte token spoils its whole run."""
        if (
            self._new
            and isinstance(self.tokenizer, PretrainedTokenizer)
            and self.tokenizer._is_byte(self._new[-1])
        ):
            return False
        return not text.endswith("\ufffd")


def is_conversation(prompt: Any) -> bool:
    """Whether a prompt is messages, and not a text or its ids."""
    if isinstance(prompt, Conversation):
        return True
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def answer_ends(tokenizer: Tokenizer, prompt: Any) -> Sequence[int]:
    """The tokens that end what follows a prompt."""
    return reply_ends(tokenizer) if is_conversation(prompt) else getattr(tokenizer, "end_ids", ())


def answer_text(
    tokenizer: Tokenizer, prompt: Any, ids: Sequence[int], stops: Sequence[str] = ()
) -> TextStream:
    """The stream for what follows a prompt, whose tokens are `ids`."""
    if is_conversation(prompt):
        return TextStream.reply(tokenizer, stops)
    return TextStream(tokenizer, ids, stops)


def check_stops(stop: Any) -> list[str]:
    """None, a stop string or several, as a list."""
    stops = [] if stop is None else list(stop) if isinstance(stop, list | tuple) else [stop]
    if not all(isinstance(each, str) and each for each in stops):
        raise InputError(
            f"stop must be a string or a list of strings, none empty; got {stop!r:.80}."
        )
    return stops


def open_end(text: str, markers: Sequence[str]) -> int:
    """Where the end of a text could be the start of a marker, or else its length."""
    starts = range(max(len(text) - max(map(len, markers), default=0), 0), len(text))
    return next((i for i in starts if any(m.startswith(text[i:]) for m in markers)), len(text))


def _last_characters(tokenizer: Tokenizer, ids: Sequence[int]) -> list[int]:
    """The last few ids, from the start of a character, which has up to four bytes."""
    tails = [list(ids[-count:]) for count in range(_LOOKBACK, _LOOKBACK + 4)]
    whole = (tail for tail in tails if not tokenizer.decode(tail).startswith("\ufffd"))
    return next(whole, tails[0])
