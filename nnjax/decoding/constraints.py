"""Constrained decoding: before each token, llguidance says which ones keep the answer valid."""

import copy
import json
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from nnjax._extras import require
from nnjax.data import PretrainedTokenizer, Tokenizer, WordTokenizer
from nnjax.data.spelling import token_bytes
from nnjax.decoding.text import TextStream
from nnjax.errors import InputError

MOST_CHARACTERS = 2**20  # of a constraint
# With free white space, a small model may write it until its tokens run out.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ORDINARY = re.compile(r'[^"\\\ufffd]*')
_END = "<|end of a constrained answer|>"  # llguidance needs an end token, and a model may have none


class Vocabulary:
    """A tokenizer's first `size` ids as llguidance sees them. That takes a second, on first use."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokenizer, self.size = tokenizer, size
        # A word has a space before it unless it is the first, so llguidance gets each one twice.
        self.first_offset = size if isinstance(tokenizer, WordTokenizer) else 0

    def grammar(
        self,
        *,
        schema: Any = None,
        regex: Any = None,
        choices: Any = None,
        grammar: Any = None,
    ) -> "Grammar | None":
        """The one of these that is given, compiled."""
        given = {"schema": schema, "regex": regex, "choices": choices, "grammar": grammar}
        given = {name: value for name, value in given.items() if value is not None}
        if not given:
            return None
        if len(given) > 1:
            raise InputError(f"An answer takes one constraint; got {' and '.join(given)}.")
        ((name, value),) = given.items()
        if name == "schema":
            return Grammar(self, f"start: {json_rule(value)}", name)
        if name == "choices":
            listed = isinstance(value, list | tuple) and all(isinstance(x, str) for x in value)
            if not (listed and value and all(value)):
                raise InputError(f"choices must be a list of texts, none empty; got {value!r:.80}.")
            return Grammar(self, f"start: {' | '.join(map(literal, value))}", name)
        if not isinstance(value, str):
            raise InputError(f"{name} must be a text; got {value!r:.80}.")
        _check_size(value, name)
        try:
            lark = self.library.grammar_from(name, value)
        except (ValueError, RecursionError) as error:
            raise _refusal(name, str(error)) from None
        if name == "regex":  # which comes wrapped in JSON
            lark = json.loads(lark)["grammars"][0]["lark_grammar"]
        return Grammar(self, lark, name)

    def decode(self, ids: Sequence[int]) -> str:
        """The very text that was held to the constraint. `tokenizer.decode` may drop a space."""
        if self.first_offset:
            return self.tokenizer.decode(ids)
        return str(self.tokens.decode_bytes(list(ids)).decode(errors="replace"))

    def special_tokens(self) -> dict[str, int]:
        """Those that a grammar can name only by their ids, by their spelling."""
        added = self.tokenizer._added if isinstance(self.tokenizer, PretrainedTokenizer) else {}
        return {x.content: id for id, x in added.items() if self.tokens.is_special_token(id)}

    @cached_property
    def pauses(self) -> np.ndarray:
        """True at the ids that change what a JSON string allows next, by ending it or otherwise."""
        return np.array([not _ORDINARY.fullmatch(self.decode([x])) for x in range(self.size)])

    @property
    def library(self) -> Any:
        return require("llguidance", "constraints", "A constraint")

    @cached_property
    def tokens(self) -> Any:
        library, tokenizer = self.library, self.tokenizer
        if isinstance(tokenizer, PretrainedTokenizer):
            copy = tokenizer._copy()
            copy.add_special_tokens([_END])
            try:
                return library.LLTokenizer(copy.to_str(), eos_token=copy.token_to_id(_END))
            except ValueError as error:
                raise InputError(f"This tokenizer cannot be constrained: {error!s:.200}.") from None
        spelled = [token_bytes(tokenizer, token) for token in range(self.size)]
        spelled += [word.lstrip() for word in spelled[: self.first_offset]]
        own = _Spelled(tokens=[*spelled, b"\xff" + _END.encode()], eos_token_id=len(spelled))
        return library.LLTokenizer(library.TokenizerWrapper(own))


class _Spelled(SimpleNamespace):
    """A tokenizer for llguidance. That is told to force no tokens, and so encodes nothing."""

    bos_token_id = None

    def __call__(self, text: bytes) -> list[int]:
        return []


class Grammar:
    """A constraint in llguidance's Lark, compiled for a vocabulary. `name` is for its errors."""

    def __init__(self, vocabulary: Vocabulary, lark: str, name: str) -> None:
        _check_size(lark, name)
        if not isinstance(vocabulary.tokenizer, PretrainedTokenizer):
            lark += '\n%llguidance {"no_forcing": true}'
        self.vocabulary, self.name = vocabulary, name
        matcher = vocabulary.library.LLMatcher
        try:
            self.matcher = matcher(vocabulary.tokens, matcher.grammar_from_lark(lark), log_level=0)
        except UnicodeEncodeError:
            raise _refusal(name, "it is not valid Unicode") from None
        for problem in (self.matcher.get_error(), *self.matcher.get_grammar_warnings()):
            if problem:
                raise _refusal(name, problem)

    def text(self, stops: Sequence[str] = ()) -> TextStream:
        """For an answer under this grammar."""
        if stops:
            raise InputError(
                f"A stop string could cut the answer short of its {self.name}. Drop stop."
            )
        return TextStream(self.vocabulary, [])

    def guide(self, end_ids: Collection[int]) -> "Guide":
        return Guide(self, end_ids)


class Guide:
    """Where one answer has got to in a grammar. `allowed` is True at each id that may come next.

    Where the answer may end, the end tokens are allowed too. A model that has none may then draw
    any token, and one that does not continue the answer ends it. `steady` counts the tokens since
    `allowed` last changed.
    """

    def __init__(self, grammar: Grammar, end_ids: Collection[int]) -> None:
        self._grammar = grammar
        self._matcher = grammar.matcher.deep_copy()
        self._ends = [token for token in end_ids if token < grammar.vocabulary.size]
        self._offset = grammar.vocabulary.first_offset
        self._ids: list[int] = []
        self.pauses, self.steady = grammar.vocabulary.pauses, 0
        self.allowed: np.ndarray
        self._look_ahead()

    def advance(self, token: int) -> bool:
        """Take a token that was allowed. False if it ends the answer, and is no part of it."""
        if not self._continues[token]:
            return False
        self._matcher.consume_token(token + self._offset)
        self._offset = 0
        self._ids.append(token)
        before = self.allowed
        self._look_ahead()
        self.steady = self.steady + 1 if np.array_equal(self.allowed, before) else 0
        return True

    def forced(self, most: int) -> tuple[list[int], np.ndarray]:
        """The next tokens where there is no choice, and what is `allowed` before and after each.

        The token that finishes the answer is left to be drawn.
        """
        tokens = self._matcher.compute_ff_tokens()[:most] if most else []
        masks = [self.allowed]
        if tokens:
            ahead = self._copy()
            for token in tokens:
                if token >= len(self.allowed) or not ahead.advance(token) or ahead.finished:
                    break
                masks.append(ahead.allowed)
        return tokens[: len(masks) - 1], np.array(masks)

    def under_one_mask(self, ids: list[int]) -> int:
        """Of ids that were all drawn under `allowed`, how many should have been."""
        ahead = self._copy()
        for count, token in enumerate(ids, 1):
            if not ahead.advance(token) or ahead.finished or not ahead.steady:
                return count
        return len(ids)

    def _copy(self) -> "Guide":
        other = copy.copy(self)
        other._matcher, other._ids = self._matcher.deep_copy(), list(self._ids)
        return other

    def _look_ahead(self) -> None:
        matcher, vocabulary = self._matcher, self._grammar.vocabulary
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        if matcher.is_error() and not matcher.get_error().startswith("NoExtension"):
            raise _refusal(self._grammar.name, matcher.get_error())
        self._continues = bits[self._offset :][: vocabulary.size].view(bool)
        self._continues[self._ends] = False
        may_end = matcher.is_accepting()
        stuck = not self._continues.any()
        if stuck and not may_end:
            where = f"after {vocabulary.decode(self._ids)[-40:]!r}" if self._ids else "first"
            raise _refusal(self._grammar.name, f"the model has no token for what must come {where}")
        self.finished, self.allowed = stuck, self._continues.copy()
        if may_end:
            self.allowed[self._ends or slice(None)] = True


def json_rule(schema: Any) -> str:
    """A JSON schema, or its text, as the right side of a rule in Lark."""
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(schema, dict):
            raise TypeError(f"it is {schema!r:.60}")
        # This also replaces any option of the schema's own, such as to pass over a keyword.
        return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"A schema must be a JSON object, and {error!s:.100}.") from None


def literal(text: str) -> str:
    """A text as Lark spells it."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _check_size(source: str, name: str) -> None:
    if len(source) > MOST_CHARACTERS:
        raise InputError(f"The {name} is over {MOST_CHARACTERS:,} characters long. Simplify it.")


def _refusal(name: str, cause: str) -> InputError:
    """llguidance points at a line of Lark, which means something only to whoever wrote Lark."""
    cause = re.split(r"\n\s*\d+ \||\n<state>", cause)[0]
    if name != "grammar":
        cause = re.sub(r"^(at )?\d+\(\d+\): (failed to compile JSON schema: )?", "", cause)
    cause = " ".join(cause.split()).partition(" Enable '")[0].rstrip(".")
    return InputError(f"The {name} cannot be enforced: {cause:.200}. Change or drop that part.")
