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
    return NnjaxError(f"{purpose} needs {package} ({cause}). {install(extra)}")


def install(extra: str) -> str:
    """How to add an extra. Only for an installed nnjax will pip not look that name up."""
    from importlib.metadata import distributions

    if list(distributions(name="nnjax")):
        return f'Run: pip install "nnjax[{extra}]"'
    return f'In the nnjax checkout, run: pip install ".[{extra}]"'
