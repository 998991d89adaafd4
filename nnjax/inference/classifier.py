"""Texts to classes, and documents to their order for a query."""

from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from nnjax import runtime
from nnjax._tree import Params
from nnjax.data import PretrainedTokenizer
from nnjax.errors import InputError
from nnjax.inference.embedding import encode_text, in_batches
from nnjax.inference.resident import Source, open_model, upload_unpacked
from nnjax.models import TextClassifier
from nnjax.runtime import Backend
from nnjax.telemetry import Counts

Text = str | tuple[str, str]  # a pair is read as one input


class ClassifierSession:
    """A `TextClassifier` whose weights stay on a backend. `source` is as for `TextSession`."""

    def __init__(self, source: Source, backend: str | Backend = "auto") -> None:
        self.backend = runtime.select_backend(backend, 1)
        self.counts = Counts()
        opened = open_model(source, lambda model: isinstance(model, TextClassifier), "a classifier")
        self.model, self.tokenizer = opened.model, opened.tokenizer
        self.params = upload_unpacked(opened, self.backend, self.counts)
        context = self.model.encoder.context
        self.max_tokens: int = getattr(self.tokenizer, "max_tokens", None) or context

    def logits(self, texts: Text | Sequence[Text]) -> NDArray[np.float32]:
        """[classes] for a text or a tuple of two, and [texts, classes] for a list of those.

        Each is cut at `max_tokens`. The classes' names are `model.labels`.
        """
        if isinstance(texts, str | tuple):
            return self.logits([texts])[0]
        rows = [self._encode(text) for text in texts]
        sizes = self.model.encoder.context, self.model.classes
        return in_batches(lambda x: _logits(self.model, self.params, x), rows, *sizes, self)

    def rank(self, query: str, documents: Sequence[str]) -> list[tuple[int, float]]:
        """Each document's index and its score, best first. It needs a reranker, with one class."""
        if self.model.classes != 1:
            raise InputError(
                f"rank needs a model with one score, not {self.model.classes} classes."
            )
        if isinstance(documents, str):
            raise InputError("rank takes a query and a list of documents.")
        scores = self.logits([(query, document) for document in documents])[:, 0]
        return [(int(n), float(scores[n])) for n in np.argsort(-scores, kind="stable")]

    def _encode(self, text: Text) -> np.ndarray:
        """[tokens, 2]: each one's id and kind."""
        match text:
            case (str(first), str(second)) if isinstance(self.tokenizer, PretrainedTokenizer):
                pair = self.tokenizer.encode_pair(first, second, max_tokens=self.max_tokens)
                return np.column_stack(pair)
            case str():
                ids = encode_text(self.tokenizer, text, self.max_tokens)
                return np.column_stack([ids, np.zeros(len(ids))]).astype(np.int32)
        raise InputError(
            f"Give a text, or with a pretrained tokenizer a pair of texts; got {text!r:.80}."
        )


def _classify(model: TextClassifier, params: Params, rows: jax.Array) -> jax.Array:
    tokens = rows[..., 0]
    kinds = rows[..., 1].clip(0, max(model.encoder.types - 1, 0))
    return model.apply(params, tokens.clip(0), mask=tokens >= 0, types=kinds)


_logits = jax.jit(_classify, static_argnums=0)
