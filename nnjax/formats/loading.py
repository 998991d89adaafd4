"""Opening any source: one of our checkpoints, or another framework's model."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax

from nnjax._paths import StrPath, path_or_url
from nnjax._tree import parameter_shapes
from nnjax.errors import CheckpointError, InputError
from nnjax.formats import checkpoint
from nnjax.formats.folders import MANIFEST
from nnjax.formats.foreign import open_source, path_of
from nnjax.formats.source import Loaded
from nnjax.models import to_config
from nnjax.runtime import Backend


def load(
    source: StrPath,
    *,
    model: type | None = None,
    parts: Iterable[Any] = (),
    onto: Backend | None = None,
) -> Loaded:
    """Read a model onto the host, and check every leaf. A file never causes an import.

    Args:
        source: an nnjax checkpoint, here or at a URL; a GGUF, TGPT or ZNN file; a Hugging Face
            folder; or a hub id: `owner/name` or `owner/name/file.gguf`, perhaps with `@revision`.
            Other frameworks' weights come as float32.
        model: its class, if that is your own.
        parts: your classes that it holds.
        onto: a backend. Leaves that were saved sharded then skip the host, and are sharded over
            however many devices it has. Each of its processes must make this call.

    Returns:
        A `Loaded`, with the `model`, `params`, `tokenizer`, training `state` and `metadata`.

    >>> from nnjax import models, save
    >>> model = models.MLP((2, 8, 3))
    >>> save("mlp", model, model.init(jax.random.key(0)))
    >>> loaded = load("mlp")
    >>> loaded.model.apply(loaded.params, [[1.0, 2.0]]).shape
    (1, 3)
    """
    if is_checkpoint(source):
        return checkpoint.load(_folder(source), model, parts, onto)
    if model is not None:
        if not path_of(source).exists():
            raise CheckpointError(f"{source} does not exist. Name a folder that nnjax.save wrote.")
        raise InputError(f"model= is for nnjax's own checkpoints, and {source} is not one.")
    return open_source(source).load()


def inspect(source: StrPath) -> dict[str, Any]:
    """Describe a model without reading or downloading its weights.

    Args:
        source: as in `load`.

    Returns:
        A dict of its `format`, its `model` as `to_config` gives it, `parameters` and `file_bytes`.

    >>> from nnjax import models, save
    >>> model = models.MLP((2, 8, 3))
    >>> save("mlp", model, model.init(jax.random.key(0)))
    >>> inspect("mlp")["parameters"]
    51
    """
    if is_checkpoint(source):
        return checkpoint.inspect(_folder(source))
    opened = open_source(source)
    parameters = sum(leaf.size for leaf in jax.tree.leaves(parameter_shapes(opened.model)))
    return asdict(
        checkpoint.Inspection(opened.format, to_config(opened.model), parameters, opened.file_bytes)
    )


def is_checkpoint(source: StrPath) -> bool:
    """Whether this is one of nnjax's own. Nothing else can be at a URL."""
    folder = _folder(source)
    return hasattr(folder, "fs") or os.path.exists(folder / MANIFEST)


def _folder(source: StrPath) -> Path:
    return Path(source) if os.path.exists(str(source)) else path_or_url(source)
