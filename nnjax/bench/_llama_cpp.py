"""A Llama as the GGUF file that llama.cpp runs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from nnjax.errors import NnjaxError
from nnjax.inference.resident import Opened
from nnjax.models import Decoder

FORMATS = {"f32": "F32", "bf16": "BF16", "int8": "Q8_0"}
_STYLE = ("positions", "norm", "activation", "gated", "bias", "qkv_bias", "qk_norm", "rope_scaling")


def write(opened: Opened, weight_format: str, path: Path) -> None:
    """What llama.cpp's converter makes of a Llama: matrices in one format, and norms in F32."""
    model, kind = opened.model, gguf.GGMLQuantizationType[FORMATS[weight_format]]
    plain = Decoder.llama(vocab=1, width=2, depth=1, heads=1, context=1)
    if model.head_bias or any(getattr(model, name) != getattr(plain, name) for name in _STYLE):
        raise NnjaxError("only a plain Llama is converted for llama.cpp")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(model.vocab)
    writer.add_context_length(model.context)
    writer.add_embedding_length(model.width)
    writer.add_block_count(model.depth)
    writer.add_feed_forward_length(model.block.feed_forward.hidden)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.block.attention.kv_heads)
    writer.add_key_length(model.block.attention.head_dim)
    writer.add_value_length(model.block.attention.head_dim)
    writer.add_rope_dimension_count(model.block.attention.head_dim)
    writer.add_rope_freq_base(model.rope_theta)
    writer.add_layer_norm_rms_eps(model.norm_epsilon)
    for name, leaf in _tensors(opened):
        array = np.ascontiguousarray(leaf, np.float32)
        own = kind if array.ndim == 2 else gguf.GGMLQuantizationType.F32
        try:
            writer.add_tensor(f"{name}.weight", gguf.quantize(array, own), raw_dtype=own)
        except gguf.QuantError as error:
            raise NnjaxError(f"llama.cpp has no {own.name} for this model: {error}") from None
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(opened: Opened) -> Iterator[tuple[str, Any]]:
    model, read, dim = opened.model, opened.read, opened.model.block.attention.head_dim
    yield "token_embd", read("tokens/embedding", None)
    yield "output_norm", read("final_norm/scale", None)
    if not model.tied_head:
        yield "output", read("head/kernel", None).T
    ends = dim * np.cumsum([model.heads, model.block.attention.kv_heads])
    for n in range(model.depth):
        q, k, v = np.split(read("blocks/attention/qkv/kernel", n).T, ends)
        for name, rows in (("q", q), ("k", k)):  # llama.cpp turns neighbouring features together
            paired = rows.reshape(-1, 2, dim // 2, model.width).swapaxes(1, 2)
            yield f"blk.{n}.attn_{name}", paired.reshape(rows.shape)
        yield f"blk.{n}.attn_v", v
        yield f"blk.{n}.attn_output", read("blocks/attention/out/kernel", n).T
        yield f"blk.{n}.attn_norm", read("blocks/attention_norm/scale", n)
        yield f"blk.{n}.ffn_norm", read("blocks/feed_forward_norm/scale", n)
        for name in ("gate", "up", "down"):
            yield f"blk.{n}.ffn_{name}", read(f"blocks/feed_forward/{name}/kernel", n).T
