"""Someone else's tokenizer, from its `tokenizer.json`."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from numpy.typing import ArrayLike

from nnjax._extras import require
from nnjax._ids import check_ids
from nnjax.data._tokenizers import utf8
from nnjax.errors import CheckpointError


@dataclass(frozen=True)
class PretrainedTokenizer:
    """A Hugging Face tokenizer, with what its model's other files say about text.

    Attributes:
        definition: the text of `tokenizer.json`. Its own padding and truncation are turned off.
        special: special tokens by role, such as `bos_token`.
        end_ids: the tokens that end a generation.
        chat_template: Jinja source, if the model was trained to chat.
        max_tokens: where an encoder's texts are cut, counting the added tokens.
    """

    definition: str = field(repr=False)
    special: dict[str, str] = field(default_factory=dict)
    end_ids: tuple[int, ...] = ()
    chat_template: str | None = field(default=None, repr=False)
    max_tokens: int | None = None

    @property
    def vocab_size(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    @property
    def _control_texts(self) -> list[str]:
        """How each special token is spelled."""
        added = self._tokenizer.get_added_tokens_decoder().values()
        return [token.content for token in added if token.special]

    def encode(self, text: str, *, bare: bool = False, max_tokens: int | None = None) -> list[int]:
        """With the tokens that the model expects around a text, unless `bare`. They count too."""
        utf8(text)
        tokenizer = self._tokenizer
        encoding = tokenizer.encode(text, add_special_tokens=False)
        if max_tokens is not None:
            encoding.truncate(
                max_tokens - (0 if bare else tokenizer.num_special_tokens_to_add(False))
            )
        return list((encoding if bare else tokenizer.post_process(encoding)).ids)

    def _encode_literally(self, text: str) -> list[int]:
        """As ordinary text, even where it spells a special token."""
        return list(self._literal.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: ArrayLike) -> str:
        """An id past the vocabulary, with which some models pad their head, has no text."""
        return str(
            self._tokenizer.decode(check_ids(ids, 2**31).tolist(), skip_special_tokens=False)
        )

    def token_id(self, token: str) -> int | None:
        """The id of one token, if it exists."""
        return self._tokenizer.token_to_id(token)

    @cached_property
    def _tokenizer(self) -> Any:
        return self._parse()

    @cached_property
    def _literal(self) -> Any:
        tokenizer = self._parse()
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _parse(self) -> Any:
        tokenizers = require("tokenizers", "hub", "A Hugging Face tokenizer")
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self.definition)
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"tokenizer.json is damaged ({error}). Fetch it again.") from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
