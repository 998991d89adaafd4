"""What the user is shown."""

import json
import os
import shlex
import shutil
import sys
import threading
from pathlib import Path
from typing import Any, TextIO

from nnjax._printable import printable


def show(text: str, end: str = "\n") -> None:
    """A result, on standard output."""
    print(printable(text), end=end, flush=True)


def show_json(result: dict[str, Any], to: TextIO | None = None) -> None:
    """A result as one line of JSON, in ASCII."""
    print(json.dumps(result), file=to, flush=True)


def note(text: str) -> None:
    """Progress or an error, on standard error."""
    print(printable(text), file=sys.stderr, flush=True)


def open_browser(url: str) -> None:
    """From a thread, since some browsers' commands last as long as their window."""
    import webbrowser

    threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()


def command(*arguments: object) -> str:
    """A command to paste into the same shell, where `nnjax` may not be on the path."""
    program = Path(sys.argv[0])
    if program.stem != "nnjax":
        start = [_short(Path(sys.executable)), "-m", "nnjax"]
    else:
        found = shutil.which("nnjax")
        start = ["nnjax" if found and Path(found) == program.absolute() else _short(program)]
    return shlex.join([*start, *map(str, arguments)])


def _short(path: Path) -> str:
    path = path.absolute()
    inside = path.parent != Path.cwd() and path.is_relative_to(Path.cwd())
    return os.path.relpath(path) if inside else str(path)
