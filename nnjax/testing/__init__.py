"""For your tests: `check_model`, and a pytest plugin with the `backend` and `budget` fixtures.

Opt in to the plugin with `pytest_plugins = ["nnjax.testing"]` in the top-level conftest.py.
"""

import sys

from nnjax.testing._check_model import check_model

__all__ = ["check_model"]

if "pytest" in sys.modules:  # `check_model` needs no pytest
    from nnjax.testing._plugin import (  # noqa: F401
        backend,
        budget,
        pytest_addoption,
        pytest_generate_tests,
        pytest_runtest_call,
        pytest_sessionstart,
        pytest_terminal_summary,
    )

    __all__ += ["backend", "budget"]
