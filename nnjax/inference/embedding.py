"""Texts to vectors."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from nnjax import runtime
from nnjax._tree import Params
from nnjax.data import PretrainedTokenizer, Tokenizer
from nnjax.errors import InputError
from nnjax.inference.resident import Source, open_model, upload_unpacked
from nnjax.models import Encoder
from nnjax.runtime import Backend
from nnjax.telemetry import Counts
from pallas_kernels.launch import power_of_two

_BATCH_TOKENS, FEWEST_TOGETHER = 2048, 8
_SHORTEST = 16


class EmbeddingSession:
    """An `Encoder` whose weights stay on a backend. `source` is as for `TextSession`."""

    def __init__(self, source: Source, backend: str | Backend = "auto") -> None:
        self.backend = runtime.select_backend(backend, 1)
        self.counts = Counts()
        opened = open_model(source, lambda model: isinstance(model, Encoder), "an encoder")
        self.model, self.tokenizer = opened.model, opened.tokenizer
        self.params = upload_unpacked(opened, self.backend, self.counts)
        self.max_tokens: int = getattr(self.tokenizer, "max_tokens", None) or self.model.context

    def embed(self, texts: str | Sequence[str]) -> NDArray[np.float32]:
        """[width] for a text, or [texts, width] for a list. Each is cut at `max_tokens`.

        Texts of like length go together, padded to powers of two, so few sizes are ever compiled.
        """
        if isinstance(texts, str):
            return self.embed([texts])[0]
        return self._embed([self._encode(text, self.max_tokens) for text in texts])

    def _embed(self, rows: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        sizes = self.model.context, self.model.width
        return in_batches(lambda x: _embed(self.model, self.params, x), rows, *sizes, self)

    def _padded(self, length: int) -> int:
        return _padded(length, self.model.context)

    def _encode(self, text: str, most: int) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"embed takes a text or a list of texts; got {text!r:.80}.")
        return encode_text(self.tokenizer, text, most)


def encode_text(tokenizer: Tokenizer, text: str, most: int) -> list[int]:
    """Cut so that the tokens around it stay."""
    if isinstance(tokenizer, PretrainedTokenizer):
        return tokenizer.encode(text, max_tokens=most)
    return tokenizer.encode(text)[:most]


def in_batches(
    run: Callable[[jax.Array], jax.Array],
    rows: Sequence[Any],
    context: int,
    width: int,
    session: Any,
) -> NDArray[np.float32]:
    """A vector of `width` for each row, on a session's backend. `run` gets rows padded with -1."""

    def padded_length(n: int) -> int:
        return _padded(len(rows[n]), context)

    backend = session.backend
    results = []
    order = sorted(range(len(rows)), key=padded_length)
    with backend.as_target(), runtime.batch(backend, counts=session.counts) as boundary:
        for length, alike in groupby(order, padded_length):
            members = list(alike)
            most = max(_BATCH_TOKENS // length, FEWEST_TOGETHER)
            for group in (members[i : i + most] for i in range(0, len(members), most)):
                shape = power_of_two(len(group)), length, *np.shape(rows[0])[1:]
                tokens = np.full(shape, -1, np.int32)
                for row, n in zip(tokens, group, strict=False):
                    row[: len(rows[n])] = rows[n]
                results.append((group, boundary.fetch(run(boundary.put(tokens)))))
    vectors = np.empty((len(rows), width), np.float32)
    for group, fetched in results:
        vectors[group] = fetched.value[: len(group)]
    return vectors


def _padded(length: int, context: int) -> int:
    return min(power_of_two(length, _SHORTEST), context)


def _pool(model: Encoder, params: Params, tokens: jax.Array) -> jax.Array:
    return model.embed(params, tokens.clip(0), mask=tokens >= 0)


_embed = jax.jit(_pool, static_argnums=0)
