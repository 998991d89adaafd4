"""Sessions: a model whose weights are uploaded once, and then used many times."""

from nnjax.inference._dense import DenseSession
from nnjax.inference._embedding import EmbeddingSession
from nnjax.inference._text import Completion, TextSession

__all__ = ["Completion", "DenseSession", "EmbeddingSession", "TextSession"]
