"""Putting a model together from a GGUF file."""

import math
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from nnjax.data import Tokenizer
from nnjax.errors import CheckpointError, InputError
from nnjax.formats._gguf import names, settings
from nnjax.formats._gguf.header import GGUFTensor, package, read_header
from nnjax.formats._gguf.tokenizer_in import read_tokenizer
from nnjax.formats.leaves import checked_reader
from nnjax.formats.source import ForeignModel, Reader, explained

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_MOST_FACTORS = 1024


def open_file(path: Path, name: str, source: str) -> ForeignModel:
    """`name` is for messages, and `source` opens the same file from anywhere."""
    keys, stored = read_header(path, name)
    with explained(name, "Convert the model again."):
        if keys.get("split.count", 1) > 1:
            raise InputError("it is one of several parts. Join them with llama-gguf-split --merge.")
        if keys.get("general.type", "model") != "model":
            raise InputError(f"its type is {keys['general.type']!r:.40}, and not a model.")
        architecture = keys.get("general.architecture")
        prefix = f"{architecture}."
        own = {key.removeprefix(prefix): x for key, x in keys.items() if key.startswith(prefix)}
        family = settings.family_of(architecture, own)
        layout = settings.layout_of(family)
        _require_readable(stored)
        if "token_embd.weight" not in stored:
            raise InputError("it has no token_embd.weight, so it holds no model.")
        own["vocab_size"] = stored["token_embd.weight"].shape[0]
        factors = {}
        for factor in layout.rope_tensors:
            tensor = stored.get(f"{factor}.weight")
            if tensor and len(tensor.shape) == 1 and tensor.shape[0] < _MOST_FACTORS:
                factors[factor] = stored.pop(f"{factor}.weight").read()
        model = settings.read(family, own, stored, factors)
    if "blk.0.attn_qkv.weight" in stored and not layout.paired_rotary:
        layout = replace(layout, fused_qkv=True)

    def reader() -> Reader:
        with explained(name, "Convert the model again."):
            return checked_reader(model, partial(names.tensors, layout, model), stored, name)

    def tokenizer() -> Tokenizer | None:
        with explained(name, "Convert the model again."):
            return read_tokenizer(keys, model.vocab)

    sizes = Counter[str]()
    for tensor in stored.values():
        sizes[tensor.kind.name] += math.prod(tensor.shape)
    ((usual, _),) = sizes.most_common(1)
    metadata = {"family": family.model_type, "source": source}
    metadata |= {"dtype": _FLOATS[usual]} if usual in _FLOATS else {"quantization": usual}
    format = f"GGUF ({architecture}, mostly {usual})"
    size = path.stat().st_size
    return ForeignModel(name, format, model, size, reader, tokenizer, metadata, lambda: [path])


def _require_readable(stored: dict[str, GGUFTensor]) -> None:
    gguf = package()
    for kind, name in {tensor.kind: name for name, tensor in stored.items()}.items():
        try:
            gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except NotImplementedError:
            raise CheckpointError(
                f"The tensor {name!r:.80} is {kind.name}, which the gguf package cannot "
                "dequantize. Upgrade it, or choose another quantization."
            ) from None
