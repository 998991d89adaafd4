"""Operations on arrays.

An operation with a fast form takes `implementation`: `plain` is the definition, written to be
read and used as the oracle; `xla` is the same function arranged for XLA; `auto` picks `xla`.
Statistics and angles are computed in float32 or wider, whatever the inputs' dtype.
"""

from nnjax.ops._attention import attention
from nnjax.ops._cross_entropy import cross_entropy
from nnjax.ops._dropout import dropout
from nnjax.ops._embed import embed
from nnjax.ops._gelu import gelu
from nnjax.ops._linear import linear
from nnjax.ops._norm import layer_norm, rms_norm
from nnjax.ops._rotary import rotary
from nnjax.ops._softmax import softmax

__all__ = [
    "attention",
    "cross_entropy",
    "dropout",
    "embed",
    "gelu",
    "layer_norm",
    "linear",
    "rms_norm",
    "rotary",
    "softmax",
]
