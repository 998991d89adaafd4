"""Walking through one of zig-nn's files: little-endian, unpadded, with values in float64."""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import numpy as np

from nnjax.errors import CheckpointError
from nnjax.formats.source import Reader


class Cursor:
    """Notes where each array lies and steps over it, so a false header allocates nothing."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self.size = path.stat().st_size
        self._file = file
        self._places: dict[tuple[str, int | None], tuple[int, tuple[int, ...]]] = {}

    def fail(self, problem: str) -> NoReturn:
        """Refuse the file."""
        raise CheckpointError(f"{self.path} {problem}. Copy it again, or save it again in zig-nn.")

    def need(self, count: int, what: str) -> None:
        """Require this many more bytes."""
        if count > (left := self.size - self._file.tell()):
            self.fail(
                f"is cut short or damaged: {what} needs {count:,} bytes, and {left:,} are left"
            )

    def take(self, layout: str, what: str) -> tuple[Any, ...]:
        """Fields in `struct`'s notation."""
        count = struct.calcsize("<" + layout)
        self.need(count, what)
        return struct.unpack("<" + layout, self._file.read(count))

    def version(self, kind: str) -> int:
        """The number after the four bytes of magic."""
        _, version = self.take("4sI", "the header")
        if not 1 <= version <= 3:
            raise CheckpointError(
                f"{self.path} is {kind} version {version}, and this nnjax reads 1 to 3. "
                "Upgrade nnjax, or check that the file is whole."
            )
        return int(version)

    def array(self, name: str, shape: tuple[int, ...], layer: int | None = None) -> None:
        """The leaf `name` starts here."""
        count = 8 * math.prod(shape)
        self.need(count, name)
        self._places[name, layer] = self._file.tell(), shape
        self._file.seek(count, 1)

    def finish(self) -> Reader:
        """Require the end of the file, and give a reader of the arrays that were noted."""
        if extra := self.size - self._file.tell():
            self.fail(f"has {extra:,} bytes after its end")

        def read(name: str, layer: int | None) -> np.ndarray:
            offset, shape = self._places[name, layer]
            values = np.fromfile(self.path, "<f8", math.prod(shape), offset=offset)
            if values.size < math.prod(shape):
                self.fail("changed while it was being read")
            return values.reshape(shape)

        return read
