"""A model's safetensors files, read one tensor at a time."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from nnjax._tree import named_leaves, parameter_shapes
from nnjax.errors import CheckpointError
from nnjax.formats._huggingface.files import Folder
from nnjax.formats._huggingface.names import HEAD, Part, parts
from nnjax.formats._source import Reader

WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PREFIX = re.compile(r"^(transformer|model|bert)\.")
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
# Buffers that are computed afresh, and BERT's heads for pretraining.
_UNUSED = re.compile(
    r"h\.\d+\.attn\.(masked_)?bias|.*rotary_emb\.inv_freq|embeddings\.position_ids|(pooler|cls)\..*"
)


class _Stored(NamedTuple):
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> np.ndarray:
        # Opened for each tensor, since the pages of an open file count as this process's memory.
        with safe_open(self.path, framework="numpy") as file:
            return file.get_tensor(self.key)


def shards(files: Folder) -> list[str]:
    """The names of the weights' files."""
    if files.find(WEIGHTS, fetch=False):
        return [WEIGHTS]
    return sorted(set(files.json(_INDEX).get("weight_map", {}).values())) or [WEIGHTS]


def catalogue(files: Folder) -> dict[str, _Stored]:
    """Every tensor by name, from the files' headers."""
    found = {}
    for shard in shards(files):
        if (path := files.find(shard)) is None:
            remedy = "Fetch it again."
            if shard == WEIGHTS:
                remedy = "nnjax unpickles nothing; convert .bin weights to safetensors."
            raise CheckpointError(f"{files.name} lacks {shard}. {remedy}")
        try:
            with safe_open(path, framework="numpy") as file:
                for key in file.keys():  # noqa: SIM118
                    name, header = _PREFIX.sub("", key), file.get_slice(key)
                    for old, new in _OLD_NAMES.items():
                        name = name.replace(old, new)
                    found[name] = _Stored(path, key, tuple(header.get_shape()), header.get_dtype())
        except (SafetensorError, OSError) as error:
            raise CheckpointError(
                f"{shard} of {files.name} is damaged ({error}). Fetch it again."
            ) from None
    return found


def reader(model: Any, files: Folder) -> Reader:
    """Check that the files hold exactly the model's tensors, before any is read."""
    stored, plan = catalogue(files), dict[tuple[str, int | None], list[Part]]()
    if getattr(model, "tied_head", False) and HEAD in stored:
        (table,) = parts(model, "tokens/embedding", (model.vocab, model.width), None)
        head = stored.pop(HEAD)
        if stored.setdefault(table.name, head) != head and not np.array_equal(
            head.read(), stored[table.name].read()
        ):
            raise CheckpointError(
                f"{files.name} sets tie_word_embeddings, but its {HEAD} differs from its "
                "embedding. Set it to false in config.json."
            )
    for name, leaf in named_leaves(parameter_shapes(model)).items():
        stacked = name.startswith("blocks/")
        for layer in range(model.depth) if stacked else [None]:
            plan[name, layer] = parts(model, name, leaf.shape[stacked:], layer)
            for part in plan[name, layer]:
                _check(part, stored.get(part.name), files.name)
    used = {part.name for pieces in plan.values() for part in pieces}
    if extra := sorted(name for name in stored.keys() - used if not _UNUSED.fullmatch(name)):
        raise CheckpointError(
            f"{files.name} holds the tensor {stored[extra[0]].key!r}, for which its config.json "
            "has no place. Check that both are of one model."
        )

    def read(name: str, layer: int | None) -> np.ndarray:
        pieces = [
            stored[part.name].read().T if part.turned else stored[part.name].read()
            for part in plan[name, layer]
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=-1)

    return read


def _check(part: Part, stored: _Stored | None, source: str) -> None:
    if stored is None:
        problem = "is missing"
    elif stored.shape != part.shape:
        problem = f"is {list(stored.shape)}, where config.json implies {list(part.shape)}"
    elif stored.dtype not in ("F32", "BF16", "F16", "F64"):
        problem = f"is {stored.dtype}, and nnjax reads no quantized weights"
    else:
        return
    raise CheckpointError(f"{source}: the tensor {part.name!r} {problem}. Check the model's files.")
