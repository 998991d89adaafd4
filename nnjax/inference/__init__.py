"""Sessions: a model whose weights are uploaded once, and then used many times."""

from nnjax.inference._dense import DenseSession

__all__ = ["DenseSession"]
