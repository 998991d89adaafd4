"""Peers are optional, and never the reason that a run fails."""

import importlib.util
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
TORCH_DEVICES = {"cpu": "cpu", "cuda": "cuda", "rocm": "cuda", "metal": "mps", "tpu": "xla"}


def attempt(make: Callable[[], T], *modules: str) -> T | str:
    """What `make` returns, or the reason that there is none."""
    for module in modules:
        if not importlib.util.find_spec(module):
            return f"{module} is not installed; see docs/benchmarks.md"
    try:
        return make()
    except Exception as fault:  # for a missing GPU alone, PyTorch has three kinds
        return str(fault) or repr(fault)
