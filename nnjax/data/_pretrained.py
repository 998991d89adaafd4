"""Someone else's tokenizer, from its `tokenizer.json`."""

import re
import secrets
from collections.abc import Container
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache
from typing import Any

from numpy.typing import ArrayLike

from nnjax._arrays import check_ids
from nnjax._extras import require
from nnjax.data._tokenizers import utf8
from nnjax.errors import CheckpointError

# Marks that no text can be expected to hold. Digits pass through any template's filters.
_ESCAPE, _ALIAS = (str(secrets.randbits(80)) for _ in range(2))
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class PretrainedTokenizer:
    """A Hugging Face tokenizer, with what its model's other files say about text.

    Attributes:
        definition: the text of `tokenizer.json`. Its own padding and truncation are turned off.
        special: special tokens by role, such as `bos_token`.
        end_ids: the tokens that end a generation.
        chat_template: Jinja source, if the model was trained to chat.
        max_tokens: where an encoder's texts are cut, counting the added tokens.
        generation: the settings that transformers generates with. They are kept for `export`.
    """

    definition: str = field(repr=False)
    special: dict[str, str] = field(default_factory=dict)
    end_ids: tuple[int, ...] = ()
    chat_template: str | None = field(default=None, repr=False)
    max_tokens: int | None = None
    generation: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def vocab_size(self) -> int:
        return self._size

    def encode(self, text: str, *, bare: bool = False, max_tokens: int | None = None) -> list[int]:
        """With the tokens that the model expects around a text, unless `bare`. They count too."""
        utf8(text)
        tokenizer = self._tokenizer
        encoding = tokenizer.encode(text, add_special_tokens=False)
        if max_tokens is not None:
            added = 0 if bare else tokenizer.num_special_tokens_to_add(False)
            encoding.truncate(max_tokens - added)
        return list((encoding if bare else tokenizer.post_process(encoding)).ids)

    def encode_pair(
        self, first: str, second: str, *, max_tokens: int | None = None
    ) -> tuple[list[int], list[int]]:
        """The ids of two texts as one input, and each token's kind. The longer is cut first."""
        utf8(first + second)
        tokenizer = self._tokenizer
        pair = [tokenizer.encode(text, add_special_tokens=False) for text in (first, second)]
        if max_tokens is not None:
            room = max(max_tokens - tokenizer.num_special_tokens_to_add(True), 0)
            shorter, longer = sorted(pair, key=len)
            if len(shorter) + len(longer) > room:
                shorter.truncate(room // 2)
                longer.truncate(room - len(shorter))
        joined = tokenizer.post_process(*pair)
        return list(joined.ids), list(joined.type_ids)

    def decode(self, ids: ArrayLike) -> str:
        """An id past the vocabulary, with which some models pad their head, has no text."""
        return str(
            self._tokenizer.decode(check_ids(ids, 2**31).tolist(), skip_special_tokens=False)
        )

    def token_id(self, token: str) -> int | None:
        """The id of one token, if it exists."""
        return self._tokenizer.token_to_id(token)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A copy for a worker process leaves behind the caches, which hold this process's marks."""
        return type(self), tuple(getattr(self, each.name) for each in fields(self))

    def _is_byte(self, token: int) -> bool:
        """Whether this is one of sentencepiece's tokens for a byte."""
        return bool(_BYTE.fullmatch(self._tokenizer.id_to_token(token) or ""))

    def _escape(self, text: str, but: Container[str] = ()) -> str:
        """Mark each spelling of a special token, for `_encode_escaped` to take as ordinary text."""

        def mark(found: re.Match[str]) -> str:
            return found[0] if found[0] in but else f"{_ESCAPE}{self._controls[found[0]]}{_ESCAPE}"

        return self._spellings.sub(mark, text)

    def _encode_escaped(self, text: str) -> list[int]:
        """The text is encoded in one piece, so that spaces and merges are as they would be."""
        if _ESCAPE not in text:
            return self.encode(text, bare=True)
        utf8(text)
        spelling = {str(token): spelled for spelled, token in self._controls.items()}
        text = self._spellings.sub(lambda found: _alias(self._controls[found[0]]), text)
        text = re.sub(rf"{_ESCAPE}(\d+?){_ESCAPE}", lambda found: spelling.get(found[1], ""), text)
        tokenizer, originals = self._aliased
        return [
            originals.get(id, id) for id in tokenizer.encode(text, add_special_tokens=False).ids
        ]

    @cached_property
    def _tokenizer(self) -> Any:
        return _shared(self.definition)

    def _copy(self) -> Any:
        """A `tokenizers.Tokenizer` that may be changed."""
        return _parse(self.definition)

    @cached_property
    def _size(self) -> int:
        return int(max(self._tokenizer.get_vocab().values(), default=-1)) + 1

    @cached_property
    def _start_ids(self) -> list[int]:
        """The tokens that `encode` puts before a text."""
        encoding = self._tokenizer.encode("a")
        if 0 not in encoding.sequence_ids:
            return []
        return list(encoding.ids[: encoding.sequence_ids.index(0)])

    @cached_property
    def _added(self) -> dict[int, Any]:
        return dict(self._tokenizer.get_added_tokens_decoder())

    @cached_property
    def _controls(self) -> dict[str, int]:
        """The special tokens, by their spelling."""
        return {token.content: id for id, token in self._added.items() if token.special}

    @cached_property
    def _spellings(self) -> re.Pattern[str]:
        longest_first = sorted(self._controls, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def _aliased(self) -> tuple[Any, dict[int, int]]:
        """A copy that knows each special token only by an alias, and the aliases' true ids."""
        tokenizer = self._copy()
        ids = self._controls.values()
        tokenizer.encode_special_tokens = True

        def renamed(id: int) -> Any:
            token, flags = self._added[id], ("lstrip", "rstrip", "normalized", "single_word")
            return type(token)(_alias(id), **{flag: getattr(token, flag) for flag in flags})

        tokenizer.add_tokens(list(map(renamed, ids)))
        return tokenizer, {tokenizer.token_to_id(_alias(id)): id for id in ids}


def _parse(definition: str) -> Any:
    """A new `tokenizers.Tokenizer`."""
    tokenizers = require("tokenizers", "hub", "A Hugging Face tokenizer")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"tokenizer.json is damaged ({error}). Fetch it again.") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


_shared = lru_cache(maxsize=1)(_parse)  # so that a copy with other settings is not parsed again


def _alias(token: int) -> str:
    return f"<{_ALIAS}:{token}>"
