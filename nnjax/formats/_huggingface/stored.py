"""The tensors in safetensors files, found from their headers and read one at a time."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from nnjax.errors import CheckpointError
from nnjax.formats._huggingface.files import Folder

_AT_ONCE = 1 << 24  # numbers


class SafeTensor(NamedTuple):
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> np.ndarray:
        """In float32. The pages of an open file count as memory, so it is opened for each piece."""
        tensor = np.empty(self.shape, np.float32)
        rows = max(_AT_ONCE // max(math.prod(self.shape[1:]), 1), 1)
        for first in range(0, len(tensor), rows):
            piece = slice(first, min(first + rows, len(tensor)))
            with safe_open(self.path, framework="numpy") as file:
                tensor[piece] = file.get_slice(self.key)[piece]
        return tensor


def catalogue(files: Folder, shards: Iterable[str]) -> dict[str, SafeTensor]:
    """Every tensor by its name."""
    found = {}
    for shard in shards:
        if (path := files.find(shard)) is None:
            remedy = files.remedy
            if "-of-" not in shard:
                remedy += " nnjax unpickles nothing; convert .bin weights to safetensors."
            raise CheckpointError(f"{files.name} lacks {shard}. {remedy}")
        try:
            with safe_open(path, framework="numpy") as file:
                for key in file.keys():  # noqa: SIM118
                    header = file.get_slice(key)
                    found[key] = SafeTensor(
                        path, key, tuple(header.get_shape()), header.get_dtype()
                    )
        except (SafetensorError, OSError) as error:
            raise CheckpointError(
                f"{shard} of {files.name} is damaged ({error}). Fetch it again."
            ) from None
    return found
