"""Algorithms that run on the host, in NumPy. What they need from a device must be read back."""

from nnjax.algorithms._crf import CRF
from nnjax.algorithms._replay import ReplayBuffer, bellman_targets
from nnjax.algorithms._search import search

__all__ = ["CRF", "ReplayBuffer", "bellman_targets", "search"]
