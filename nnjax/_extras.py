"""Packages that only some features need."""

import importlib
from typing import Any

from nnjax.errors import NnjaxError


def require(module: str, extra: str, purpose: str) -> Any:
    """Import a module, or say how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise NnjaxError(
            f'{purpose} needs {module} ({error}). In the nnjax checkout: pip install ".[{extra}]"'
        ) from None
