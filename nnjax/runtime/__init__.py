"""Where computations run, and how data gets there and back."""

from nnjax.runtime._backend import BACKENDS, Backend, select_backend
from nnjax.runtime._boundary import Boundary, Fetched, batch

__all__ = ["BACKENDS", "Backend", "Boundary", "Fetched", "batch", "select_backend"]
