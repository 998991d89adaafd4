"""The `nnjax` command. A command imports JAX only when it runs, so `--help` answers at once."""

from nnjax.cli._app import main

__all__ = ["main"]
