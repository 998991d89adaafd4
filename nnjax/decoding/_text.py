"""Between text and ids: starting a prompt, and turning a stream of ids into one of text."""

from collections.abc import Sequence

from nnjax.data import PretrainedTokenizer, Tokenizer
from nnjax.errors import InputError

_LOOKBACK = 8  # tokens


def check_tokenizer(tokenizer: Tokenizer, vocab: int) -> None:
    """Refuse a foreign vocabulary. Only a pretrained model may have spare tokens."""
    spare = vocab - tokenizer.vocab_size
    if spare < 0 or (spare and not isinstance(tokenizer, PretrainedTokenizer)):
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
    """Ids in, text out. No piece ends inside a character or holds any part of a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str] = ()
    ) -> None:
        self.tokenizer, self.stops, self.stopped = tokenizer, stops, False
        # Some tokenizers drop the space that starts a text, so new ids are decoded after old ones.
        self._before, self._new = list(prompt[-_LOOKBACK:]), list[int]()
        self._held = ""  # might be the start of a stop string

    def add(self, ids: Sequence[int], *, last: bool = False) -> str:
        """The text that these ids settle. With `last`, nothing is held back."""
        if self.stopped:
            return ""
        self._new += ids
        text = self.tokenizer.decode(self._before + self._new)
        if text.endswith("\ufffd") and not last:  # its last bytes may follow
            return ""
        text = self._held + text[len(self.tokenizer.decode(self._before)) :]
        self._before, self._new = self._new or self._before, []

        if found := [(at + len(stop), at) for stop in self.stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)[1]]  # the first to be complete, however the ids were grouped
        starts = range(max(len(text) - max(map(len, self.stops), default=0), 0), len(text))
        open_ends = (i for i in starts if any(stop.startswith(text[i:]) for stop in self.stops))
        cut = len(text) if last else next(open_ends, len(text))
        self._held = text[cut:]
        return text[:cut]
