"""Compiling in other ways than usual: in haste, or for a GPU that is not there."""

from contextvars import ContextVar
from typing import Any

import jax

NO_DEVICE = ContextVar("no_device", default=False)  # while `nnjax.planning` compiles


def hasty_compilation() -> dict[str, Any]:
    """XLA's options for a small CPU program that runs only once."""
    older_emitters = jax.__version_info__[:2] == (0, 10)  # three times as quick to compile
    options = {"xla_cpu_use_fusion_emitters": False} if older_emitters else {}
    return {"xla_backend_optimization_level": 0, **options}
