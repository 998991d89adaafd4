"""Layers: frozen dataclasses with `init(key) -> params` and `apply(params, x)`.

A layer's `implementation` goes to each of its operations that has a form of that name. The others
run as `auto`, which for a plain matrix product is always XLA's.
"""

from nnjax.layers._attention import SelfAttention
from nnjax.layers._cache import KVCache
from nnjax.layers._embedding import Embedding
from nnjax.layers._feed_forward import FeedForward
from nnjax.layers._linear import Linear
from nnjax.layers._norm import LayerNorm, RMSNorm

__all__ = ["Embedding", "FeedForward", "KVCache", "LayerNorm", "Linear", "RMSNorm", "SelfAttention"]
