"""Moving a model's weights to a backend, a leaf at a time."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax

from nnjax import formats, runtime
from nnjax._tree import Params, map_named, named_leaves, parameter_shapes, restore
from nnjax.data import Tokenizer
from nnjax.decoding.text import check_tokenizer, require_tokenizer
from nnjax.errors import InputError
from nnjax.formats.foreign import open_source
from nnjax.formats.loading import is_checkpoint
from nnjax.formats.source import Reader
from nnjax.inference import _packed_files
from nnjax.inference._packer import Options, Packer
from nnjax.layers.stacking import parameter_places, stack_name
from nnjax.models import Decoder, Encoder
from nnjax.models.lora import merged
from nnjax.native.inference import library
from nnjax.runtime import Backend, Boundary
from nnjax.telemetry import Counts

Source = (
    formats.Loaded | tuple[Any, Params] | tuple[Any, Params, Tokenizer] | str | os.PathLike[str]
)


class Opened(NamedTuple):
    """A model of the wanted kind, with its weights still to be read."""

    model: Any
    tokenizer: Tokenizer
    read: Reader
    metadata: dict[str, Any]
    files: Callable[[], list[Path]] = list
    file_bytes: int | None = None


def open_model(source: Source, is_wanted: Callable[[Any], bool], what: str) -> Opened:
    """Refuse the wrong kind of model, or one without a tokenizer, before any weight is fetched."""
    if isinstance(source, tuple):
        source = formats.Loaded(*source)
    if not isinstance(source, formats.Loaded | str | os.PathLike):
        raise InputError(f"Name a source, or give (model, params, tokenizer); got {source!r:.80}.")
    name = "The model" if isinstance(source, formats.Loaded) else str(source)
    if not isinstance(source, formats.Loaded) and is_checkpoint(source):
        source = formats.load(source)
    if isinstance(source, formats.Loaded):
        source = formats.Loaded(
            *merged(source.model, source.params), source.tokenizer, None, source.metadata
        )
    found = source if isinstance(source, formats.Loaded) else open_source(source)
    if not is_wanted(found.model):
        uses = {
            "Decoder": "TextSession",
            "Encoder": "EmbeddingSession",
            "MLP": "DenseSession",
            "TextClassifier": "ClassifierSession",
        }
        other = type(found.model).__name__
        remedy = uses.get(other, "apply, or see nnjax.models.LanguageModel")
        raise InputError(f"{name} is not {what}; its kind is {other}. Use {remedy}.")
    given = found.tokenizer if isinstance(found, formats.Loaded) else found.tokenizer()
    tokenizer = require_tokenizer(given, name)
    check_tokenizer(tokenizer, getattr(found.model, "encoder", found.model).vocab)
    if not isinstance(found, formats.Loaded):
        # Making a reader checks every tensor, which weights that are kept on disk can spare.
        reader = cache(found.reader)
        return Opened(
            found.model,
            tokenizer,
            lambda *leaf: reader()(*leaf),
            found.metadata,
            found.files,
            found.file_bytes,
        )
    template = parameter_shapes(found.model)
    leaves = named_leaves(restore(template, found.params, "The weights do not fit", any_float=True))

    def read(name: str, layer: int | None) -> Any:
        return leaves[name] if layer is None else leaves[name][layer]

    return Opened(found.model, tokenizer, read, found.metadata)


def entry_on_disk(opened: Opened, packer: Packer) -> Path | None:
    """Where its packed weights can be kept, if any are packed and their files are known."""
    packs = packer.layout or packer.weights != "f32"
    files = opened.files() if packs and not packer.narrows else []
    kernels = packer.layout and library().name
    return _packed_files.entry_for(files, packer.weights, kernels) if files else None


def upload(
    opened: Opened, backend: Backend, counts: Counts, packer: Packer, entry: Path | None = None
) -> Params:
    """The weights as the packer wants them, from an `entry` on disk, or else also into it."""
    with runtime.batch(backend, counts=counts) as boundary:
        if entry and (kept := _packed_files.read(entry, packer.threads)):
            params = jax.tree.map(boundary._give, kept)
        else:
            params = _read_and_put(opened, boundary, packer)
            if entry:
                _packed_files.write(entry, params, jax.device_get)
        boundary.wait(params)
    return params


def upload_unpacked(opened: Opened, backend: Backend, counts: Counts) -> Params:
    """The weights in float32, for XLA."""
    packer = Packer(opened.model, backend, Options(implementation="xla"))
    return upload(opened, backend, counts, packer)


def _read_and_put(opened: Opened, boundary: Boundary, packer: Packer) -> Params:
    model = opened.model
    shapes = parameter_shapes(opened.model)

    def put(name: str, layer: int | None = None) -> Any:
        return packer.put(boundary, name, opened.read(name, layer))

    def put_whole(name: str, leaf: jax.ShapeDtypeStruct) -> Any:
        if not (isinstance(model, Decoder | Encoder) and name.startswith("blocks/")):
            return put(name)
        layers = (opened.read(name, layer) for layer in range(len(leaf)))
        return packer.put_stack(boundary, name, layers, len(leaf))

    def put_block(place: tuple[int, int]) -> Params:
        stack = stack_name(places, place[0])
        tree = {"blocks": {stack: shapes["blocks"][stack]} if stack else shapes["blocks"]}
        block = map_named(lambda name, _: put(name, place[1]), tree)["blocks"]
        return block[stack] if stack else block

    if not isinstance(model, Decoder):
        return map_named(put_whole, shapes)
    packer.find_outliers(boundary._read(opened.read("final_norm/scale", None)))
    places, blocks = parameter_places(model.blocks), {"blocks": shapes["blocks"]}
    # The embedding goes first: it is the largest, and passes through several copies.
    params = map_named(put_whole, shapes | {"blocks": None})
    # A compiled loop would copy each layer's matrices out of their stacks, unless the native kernel
    # reads them all. So elsewhere the blocks become a list, and each is compiled.
    matrices = {name: leaf for name, leaf in named_leaves(blocks).items() if leaf.ndim > 2}
    if packer.layout and all(x.ndim == 3 and name in packer.packs for name, x in matrices.items()):
        return params | map_named(put_whole, blocks)
    return params | {"blocks": list(map(put_block, places))}
