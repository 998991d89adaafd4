"""Layers: frozen dataclasses with `init(key) -> params` and `apply(params, x)`."""

from nnjax.layers._attention import SelfAttention
from nnjax.layers._cache import KVCache
from nnjax.layers._embedding import Embedding
from nnjax.layers._feed_forward import FeedForward
from nnjax.layers._linear import Linear
from nnjax.layers._norm import LayerNorm, RMSNorm

__all__ = ["Embedding", "FeedForward", "KVCache", "LayerNorm", "Linear", "RMSNorm", "SelfAttention"]
