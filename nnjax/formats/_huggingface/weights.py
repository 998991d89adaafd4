"""From a model's tensors to its leaves, checked against its configuration."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from nnjax.errors import CheckpointError
from nnjax.formats._huggingface.adapter import Adapter
from nnjax.formats._huggingface.files import Folder
from nnjax.formats._huggingface.stored import SafeTensor, catalogue
from nnjax.formats.families import Family
from nnjax.formats.leaves import Leaf, Tensor, checked_reader
from nnjax.formats.source import Reader
from nnjax.models import Decoder

WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


def shards(files: Folder) -> list[str]:
    """The names of the weights' files."""
    if files.find(WEIGHTS, fetch=False):
        return [WEIGHTS]
    return sorted(set(files.json(_INDEX).get("weight_map", {}).values())) or [WEIGHTS]


def dtype(config: dict[str, Any], files: Folder) -> str:
    """The float type that transformers loads the model in: the configuration's, or the weights'."""
    named = config.get("dtype") or config.get("torch_dtype")
    if not named and files.find(first := shards(files)[0], fetch=False):
        stored = (DTYPES.get(tensor.dtype) for tensor in catalogue(files, [first]).values())
        named = next(filter(None, stored), None)
    return str(named) if named in DTYPES.values() else "float32"


def end_names(family: Family) -> list[str]:
    """The plain names of a decoder's embedding and of its head."""
    return [family.plain_name(f"{family.modules[end]}.weight") for end in ("tokens", "head")]


def reader(family: Family, model: Any, files: Folder, adapter: Adapter | None = None) -> Reader:
    """Check that the files hold exactly the model's tensors, before any is read."""
    found = catalogue(files, shards(files))
    stored = {family.plain_name(key): tensor for key, tensor in found.items()}
    for name, tensor in stored.items():
        if tensor.dtype not in (*DTYPES, "F64") and not re.fullmatch(family.unused, name):
            raise CheckpointError(
                f"{files.name}: the tensor {tensor.key!r} is {tensor.dtype}, and nnjax reads "
                "quantized weights only from GGUF. Check the model's files."
            )
    if isinstance(model, Decoder):
        table, head = end_names(family)
        if adapter and not model.tied_head and table in stored:
            stored.setdefault(head, stored[table])  # tied, until the adapter parts them
    if adapter:
        stored = adapter.replace(stored)
    if isinstance(model, Decoder) and model.tied_head:
        _drop_tied_head(stored, table, head, files.name)

    def sources(leaf: Leaf) -> list[Tensor]:
        tensors = family.tensors(model, leaf)
        return [replace(tensor, name=family.plain_name(tensor.name)) for tensor in tensors]

    fetch = adapter.reader(stored) if adapter else None
    return checked_reader(model, sources, stored, files.name, fetch, family.unused)


def _drop_tied_head(stored: dict[str, SafeTensor], table: str, head: str, source: str) -> None:
    if (copy := stored.pop(head, None)) is None or stored.setdefault(table, copy) == copy:
        return
    if not np.array_equal(copy.read(), stored[table].read()):
        raise CheckpointError(
            f"{source} sets tie_word_embeddings, but its {head} differs from its embedding. "
            "Set it to false in config.json."
        )
