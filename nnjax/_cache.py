"""Where nnjax keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """`~/.cache/nnjax`, or `nnjax` under `XDG_CACHE_HOME`."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "nnjax"
