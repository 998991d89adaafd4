"""What telemetry observes, and the line of the user's code that it is charged to."""

import linecache
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from nnjax.telemetry._programs import Program

TRANSFERS = ("upload", "readback", "copy")
_LIBRARIES = sys.stdlib_module_names | {"flax", "jax", "jaxlib", "nnjax", "numpy", "optax"}


@dataclass(frozen=True, order=True)
class Source:
    """A line of code."""

    file: str
    line: int

    def __str__(self) -> str:
        # A notebook's cell runs under a made-up file name.
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if shell is not None and (cell := shell.compile.format_code_name(self.file)):
            return f"{cell[1]}:{self.line}"
        path = Path(self.file)
        inside = path.is_relative_to(Path.cwd())
        return f"{path.relative_to(Path.cwd()) if inside else path}:{self.line}"

    @property
    def code(self) -> str:
        """The line's text, if its file or notebook cell can be read."""
        return linecache.getline(self.file, self.line).strip()


@dataclass(frozen=True)
class Event:
    """One thing that JAX did.

    Attributes:
        kind: `upload`, `readback`, `copy`, `sync`, `compile` or `execution`.
        detail: a transfer's dtype and shape, a program's name, or the cause of a compilation.
        bytes: what a transfer moved, or what an execution allocated for its results.
        implicit: a transfer that neither `device_put` nor `device_get` asked for.
        allocations: the device buffers that it made.
        donated: the buffers that an execution was offered for its results.
        reused: those of them in which a result did land.
    """

    kind: str
    source: Source
    thread: str
    detail: str = ""
    bytes: int = 0
    implicit: bool = False
    allocations: int = 0
    donated: int = 0
    reused: int = 0
    program: Program | None = None


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers, from the innermost."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_line() -> Source:
    """The innermost caller outside JAX, nnjax and the like; failing that, the outermost."""
    for frame in stack(sys._getframe()):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            break
    return Source(frame.f_code.co_filename, frame.f_lineno)
