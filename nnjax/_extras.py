"""Packages that only some features need."""

import importlib
from typing import Any

from nnjax.errors import NnjaxError


def require(module: str, extra: str, purpose: str) -> Any:
    """Import a module, or say how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing(module, extra, purpose, error) from None


def missing(package: str, extra: str, purpose: str, cause: Exception) -> NnjaxError:
    return NnjaxError(
        f'{purpose} needs {package} ({cause}). In the nnjax checkout: pip install ".[{extra}]"'
    )
