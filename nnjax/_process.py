"""Starting another Python process that imports this copy of nnjax, installed or not."""

import os
from pathlib import Path


def environment(**settings: str) -> dict[str, str]:
    """This process's variables with `settings`, and with nnjax on Python's path."""
    # Last, since an installed nnjax shares its folder with every other package.
    path = [os.environ.get("PYTHONPATH"), str(Path(__file__).parent.parent)]
    return os.environ | settings | {"PYTHONPATH": os.pathsep.join(filter(None, path))}
