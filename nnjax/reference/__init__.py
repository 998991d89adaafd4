"""Neural networks in NumPy float64, with every gradient worked out by hand. Written to be read.

Each function returns its result and a `backward` function, as `jax.vjp` does. `backward` takes the
gradient of the loss with respect to the result, and returns one for each array that went in. In
the code, `dx` is short for the gradient of the loss with respect to `x`.

>>> y, backward = dense([[1.0, 2.0]], [[3.0], [4.0]], [0.5])
>>> dx, dkernel, dbias = backward([[1.0]])
>>> y.tolist(), dx.tolist(), dkernel.tolist()
([[11.5]], [[3.0, 4.0]], [[1.0], [2.0]])
"""

from nnjax.reference._activations import gelu, identity, relu, sigmoid, silu, softmax, tanh
from nnjax.reference._attention import attention
from nnjax.reference._conv import conv2d, max_pool
from nnjax.reference._dense import dense, glu, swiglu
from nnjax.reference._losses import binary_cross_entropy, cross_entropy, squared_error
from nnjax.reference._network import Network
from nnjax.reference._norm import layer_norm, rms_norm
from nnjax.reference._sampling import token_probabilities

__all__ = [
    "Network",
    "attention",
    "binary_cross_entropy",
    "conv2d",
    "cross_entropy",
    "dense",
    "gelu",
    "glu",
    "identity",
    "layer_norm",
    "max_pool",
    "relu",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "squared_error",
    "swiglu",
    "tanh",
    "token_probabilities",
]
