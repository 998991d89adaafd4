"""The line of the user's code that an event is charged to."""

import linecache
import os
import sys
import sysconfig
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import FrameType

# These are libraries wherever they lie, as in an editable install.
_LIBRARIES = sys.stdlib_module_names | {
    *("flax", "jax", "jaxlib", "nnjax", "numpy", "optax", "pallas_kernels")
}
_CHECKOUT = Path(__file__).parents[2]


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


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers, from the innermost."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_line(own: frozenset[str] = frozenset()) -> Source:
    """The innermost caller outside the installed packages that are not `own`, or the outermost."""
    for frame in stack(sys._getframe()):
        if _is_users(str(frame.f_globals.get("__name__")), frame.f_code.co_filename, own):
            break
    return Source(frame.f_code.co_filename, frame.f_lineno)


@lru_cache(4096)
def _is_users(module: str, file: str, own: frozenset[str]) -> bool:
    package = module.partition(".")[0]
    if module.startswith("nnjax.telemetry"):
        return False
    return package in (*own, "__main__") or not (package in _LIBRARIES or package_of(file))


def is_users_file(file: str, own: Collection[str] = ()) -> bool:
    """For a frame of which only the file is known."""
    return package_of(file) in (None, *own)


@lru_cache(4096)
def package_of(file: str) -> str | None:
    """The installed package that holds a file, if one does. Python's own library is `python`."""
    path = Path(file)
    for folder in ("site-packages", "dist-packages"):
        if folder in path.parts[:-1]:
            return path.parts[path.parts.index(folder) + 1].removesuffix(".py")
    for package in ("nnjax", "pallas_kernels"):
        if path.is_relative_to(_CHECKOUT / package):
            return package
    return "python" if file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen")) else None
