"""A decoder as a GGUF file that llama.cpp runs."""

import logging
import math
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nnjax._checks import check_choice
from nnjax._tree import Params
from nnjax.data import Tokenizer
from nnjax.errors import CheckpointError, InputError
from nnjax.formats import folders
from nnjax.formats._gguf import names, settings
from nnjax.formats._gguf.header import package
from nnjax.formats._gguf.tokenizer_out import tokenizer_settings
from nnjax.formats.counterpart import find_counterpart, within_its_window
from nnjax.formats.families import FAMILIES, Family
from nnjax.formats.leaves import Tensor, by_expert, finite_in, leaves_of, tensors_of
from nnjax.models import Decoder

QUANTIZED = {"q8_0": "Q8_0", "q4_0": "Q4_0"}
_KINDS = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"} | QUANTIZED
_BLOCK = 32  # weights that share a scale


def has_gguf_name(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def write(
    path: Path,
    model: Any,
    params: Params,
    tokenizer: Tokenizer | None,
    dtype: str,
    preferred: str | None,
) -> str:
    """See `formats.export`."""
    gguf = package()
    check_choice("dtype", dtype, _KINDS)
    if not isinstance(model, Decoder):
        raise InputError(f"GGUF is for decoders. Export this {type(model).__name__} as a folder.")
    if path.exists():
        raise CheckpointError(f"{path} exists. Choose a new name.")
    known = [family for family in FAMILIES.values() if family.gguf]
    found = _counterpart(model, known, preferred)
    layout = settings.layout_of(found.family)
    own, factors = settings.write(found.family, found.model)
    keys = {f"{layout.architecture}.{key}": value for key, value in own.items()}
    keys |= tokenizer_settings(tokenizer, model.vocab)
    keys["general.file_type"] = gguf.LlamaFileType[
        "ALL_F32" if dtype == "float32" else f"MOSTLY_{_KINDS[dtype]}"
    ].value
    keys["general.quantization_version"] = gguf.GGML_QUANT_VERSION

    sources = partial(names.tensors, layout, found.model)
    listed = {
        x.name: x for leaf in found.in_order for part in by_expert(leaf) for x in sources(part)
    }
    kinds = {name: _kind(tensor, _KINDS[dtype], model.tied_head) for name, tensor in listed.items()}
    shapes = {name: tensor.shape for name, tensor in listed.items()}
    extra = {f"{name}.weight": array for name, array in factors.items()}
    kinds = dict.fromkeys(extra, "F32") | kinds
    shapes |= {name: array.shape for name, array in extra.items()}
    values = finite_in("float16" if dtype in QUANTIZED else dtype, found.values(params))

    def fill(draft: Path) -> None:
        writer = gguf.GGUFWriter(draft, layout.architecture)
        for key, value in keys.items():
            _add_setting(writer, key, value)
        for name, kind in kinds.items():
            stored = gguf.quant_shape_to_byte_shape(shapes[name], gguf.GGMLQuantizationType[kind])
            size = math.prod(stored)
            writer.add_tensor_info(name, stored, np.uint8, size, gguf.GGMLQuantizationType[kind])
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensors in (extra.items(), tensors_of(values, sources)):
                for name, array in tensors:
                    kind = gguf.GGMLQuantizationType[kinds[name]]
                    writer.write_tensor_data(gguf.quantize(array, kind))
        finally:
            writer.close()

    try:
        with (
            folders.created(path.parent),
            tempfile.TemporaryDirectory(dir=path.parent, prefix=".nnjax-") as draft,
        ):
            folders.write(Path(draft, path.name), fill)
            Path(draft, path.name).replace(path)
    except OSError as error:
        raise CheckpointError(
            f"Cannot write {path}: {error.strerror or error}. Choose another place."
        ) from None
    if found.model.context < model.context:
        logging.getLogger(__name__).warning(
            "llama.cpp has no sliding window for a %s, so the file's context is the window: %s.",
            layout.architecture,
            f"{found.model.context:,} tokens",
        )
    return layout.architecture


def _counterpart(model: Decoder, families: Iterable[Family], preferred: str | None) -> Any:
    def search(model: Decoder) -> Any:
        modules = {(leaf.module, leaf.role) for leaf in leaves_of(model).values()}
        present = {  # the tensors from which a reader learns a setting
            "output.weight": not model.tied_head,
            "blk.0.attn_output.bias": ("blocks/attention/qkv", "bias") in modules,
            "blk.0.ffn_down.bias": ("blocks/feed_forward/down", "bias") in modules,
        }

        def round_trip(family: Family) -> Decoder:
            own, factors = settings.write(family, model)
            return settings.read(family, own, list(filter(present.get, present)), factors)

        return find_counterpart(model, families, round_trip, "llama.cpp", preferred)

    try:
        return search(model)
    except InputError:
        if (shorter := within_its_window(model)) == model:
            raise
    return search(shorter)


def _kind(tensor: Tensor, asked: str, tied: bool) -> str:
    """As llama.cpp's own tools choose, but for the head, whose Q6_K the package cannot write."""
    if len(tensor.shape) == 1 or "ffn_gate_inp" in tensor.name or "position" in tensor.name:
        return "F32"
    if asked in QUANTIZED.values() and tensor.shape[-1] % _BLOCK:
        return "F16"
    is_head = tensor.name == ("token_embd.weight" if tied else "output.weight")
    return "Q8_0" if is_head and asked == "Q4_0" else asked


def _add_setting(writer: Any, key: str, value: Any) -> None:
    if isinstance(value, np.ndarray | list):
        writer.add_array(key, value.tolist() if isinstance(value, np.ndarray) else value)
    elif isinstance(value, str):
        writer.add_string(key, value)
    elif isinstance(value, bool):
        writer.add_bool(key, value)
    elif isinstance(value, float):
        writer.add_float32(key, value)
    else:
        writer.add_uint32(key, value)
