"""A GGUF file's settings, and where its tensors lie.

The `gguf` package's reader believes every count that a file gives, and takes many seconds over a
vocabulary. So the header is read here, with each count held to the bytes that are left.
"""

import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import numpy as np

from nnjax._extras import require
from nnjax.errors import CheckpointError

MAGIC = b"GGUF"
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MOST_HEADER_BYTES = 2**27
_MOST_ENTRIES = 2**16
_MOST_ITEMS = 2**22
_AT_ONCE = 1 << 20  # numbers


def package() -> Any:
    return require("gguf", "gguf", "A GGUF file")


@dataclass(frozen=True)
class GGUFTensor:
    path: Path
    start: int
    shape: tuple[int, ...]  # the slowest axis first, as in NumPy
    kind: Any  # a `gguf.GGMLQuantizationType`

    @property
    def row_bytes(self) -> int:
        block, size = package().GGML_QUANT_SIZES[self.kind]
        return int(self.shape[-1] // block * size)

    def read(self) -> np.ndarray:
        """In float32."""
        rows = np.empty((math.prod(self.shape[:-1]), self.shape[-1]), np.float32)
        count = max(_AT_ONCE // self.shape[-1], 1)
        with self.path.open("rb") as file:
            file.seek(self.start)
            for first in range(0, len(rows), count):
                piece = rows[first : first + count]
                data = np.fromfile(file, np.uint8, len(piece) * self.row_bytes)
                if data.size < len(piece) * self.row_bytes:
                    raise CheckpointError(f"{self.path} changed while it was being read.")
                piece[:] = package().dequantize(data.reshape(len(piece), -1), self.kind)
        return rows.reshape(self.shape)


def read_header(path: Path, name: str) -> tuple[dict[str, Any], dict[str, GGUFTensor]]:
    """The settings, with arrays of numbers in NumPy, and the tensors."""
    with path.open("rb") as file:
        return _Header(path, name, file).read()


class _Header:
    def __init__(self, path: Path, name: str, file: BinaryIO) -> None:
        self.path = path
        self.name = name
        self.file = file
        self.size = os.fstat(file.fileno()).st_size
        self.position = 0
        self.items = 0

    def read(self) -> tuple[dict[str, Any], dict[str, GGUFTensor]]:
        if self.take(4) != MAGIC:
            self.fail("it does not begin as a GGUF file does")
        if (version := self.number("I")) not in (2, 3):
            raise CheckpointError(
                f"{self.name} is GGUF version {version}, and nnjax reads 2 and 3, little-endian. "
                "Convert the model again."
            )
        tensor_count, setting_count = self.number("Q"), self.number("Q")
        if max(tensor_count, setting_count) > _MOST_ENTRIES:
            self.fail(f"it claims over {_MOST_ENTRIES:,} tensors or settings")
        settings = {self.string(): self.value(self.number("I")) for _ in range(setting_count)}
        entries = [self.tensor() for _ in range(tensor_count)]

        alignment = settings.get("general.alignment", 32)
        if not (isinstance(alignment, int) and alignment > 0):
            self.fail(f"its alignment is {alignment!r:.40}")
        tensors = {}
        first = alignment * math.ceil(self.position / alignment)
        end = first
        for offset, name, shape, kind in sorted(entries):
            if first + offset < end or name in tensors:
                self.fail(f"the tensor {name!r:.80} overlaps another")
            tensors[name] = tensor = GGUFTensor(self.path, first + offset, shape, kind)
            if (end := tensor.start + math.prod(shape[:-1]) * tensor.row_bytes) > self.size:
                self.fail(f"the tensor {name!r:.80} ends at byte {end:,} of {self.size:,}")
        return settings, tensors

    def tensor(self) -> tuple[int, str, tuple[int, ...], Any]:
        name = self.string()
        axes = self.number("I")
        gguf = package()
        if not 1 <= axes <= 4:
            self.fail(f"the tensor {name!r:.80} has {axes} axes")
        shape = tuple(self.number("Q") for _ in range(axes))[::-1]
        kind, offset = self.number("I"), self.number("Q")
        if kind not in gguf.GGML_QUANT_SIZES:
            raise CheckpointError(
                f"{self.name}: the tensor {name!r:.80} has the type {kind}, which this gguf "
                "package does not know. Upgrade it, or choose another quantization."
            )
        if 0 in shape or shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            self.fail(f"the tensor {name!r:.80} has the shape {list(shape)}")
        return offset, name, shape, gguf.GGMLQuantizationType(kind)

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind != _ARRAY:
            self.fail(f"a setting has the type {kind}")
        kind, count = self.number("I"), self.number("Q")
        self.items += count
        if self.items > _MOST_ITEMS:
            self.fail(f"its arrays claim over {_MOST_ITEMS:,} items")
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind not in _NUMBERS:
            self.fail(f"an array's items have the type {kind}")
        dtype = np.dtype(f"<{_NUMBERS[kind]}")
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def number(self, code: str) -> Any:
        (value,) = struct.unpack(f"<{code}", self.take(struct.calcsize(code)))
        # As it was most likely written: 1e-5, and not the nearest float32's long decimal.
        return float(str(np.float32(value))) if code == "f" else value

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > min(self.size, _MOST_HEADER_BYTES):
            self.fail(f"its header claims {self.position:,} bytes or more, of {self.size:,}")
        return self.file.read(count)

    def fail(self, problem: str) -> NoReturn:
        raise CheckpointError(f"{self.name} is cut short or damaged: {problem}. Fetch it again.")
