"""Writing a model for other frameworks."""

from collections.abc import Mapping
from typing import Any

import jax

from nnjax._paths import StrPath, local_path
from nnjax._tree import Params, parameter_shapes, restore
from nnjax.data import Tokenizer
from nnjax.errors import InputError
from nnjax.formats import _gguf, _huggingface
from nnjax.models import LoRA
from nnjax.models.lora import merged

_SHORT_NAMES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}


def export(
    path: StrPath,
    model: Any,
    params: Params,
    *,
    tokenizer: Tokenizer | None = None,
    dtype: str | None = None,
    generation: Mapping[str, Any] | None = None,
    family: str | None = None,
) -> str:
    """Write a model for transformers or llama.cpp.

    It is written as a family that computes the same; if there is none, the error names what has no
    counterpart. The model appears whole or not at all.

    Args:
        path: a new or empty folder, or a new file whose name ends in `.gguf`.
        model, params: what to write. A `LoRA` is merged into the kernels.
        tokenizer: it is written too.
        dtype: `float32`, `bfloat16` or `float16`, and for GGUF also `q8_0` or `q4_0`. By default a
            folder has the first and GGUF the third. A loaded model's own is `metadata["dtype"]`.
        generation: the content of `generation_config.json`; by default the tokenizer's.
        family: a `model_type` to prefer where several fit, such as `metadata["family"]`.

    Returns:
        The class in transformers, or the architecture in llama.cpp.

    >>> from nnjax.models import Decoder
    >>> model = Decoder.llama(vocab=16, width=16, depth=1, heads=2, context=8)
    >>> export("for-transformers", model, model.init(jax.random.key(0)))
    'LlamaForCausalLM'
    """
    target = local_path(path)
    dtype = dtype and dtype.lower()
    dtype = dtype and _SHORT_NAMES.get(dtype, dtype)
    model, params = merged(model, _checked(model, params))
    if _gguf.has_gguf_name(target):
        return _gguf.write(target, model, params, tokenizer, dtype or "float16", family)
    if dtype in _gguf.QUANTIZED:
        raise InputError(f"Only a GGUF file holds {dtype}. End the name in .gguf.")
    dtype = dtype or "float32"
    return _huggingface.write_model(target, model, params, tokenizer, dtype, generation, family)


def export_adapter(
    path: StrPath,
    model: LoRA,
    params: Params,
    *,
    base: StrPath,
    tokenizer: Tokenizer | None = None,
    family: str | None = None,
) -> None:
    """Write a LoRA adapter alone, in the format that PEFT and `nnjax.load` open.

    Args:
        path: a new or empty folder.
        model, params: a `LoRA`, and its parameters.
        base: the hub id or the folder of the model that was adapted, such as `metadata["source"]`.
        tokenizer: it is written too.
        family: that model's `model_type`, such as `metadata["family"]`.

    >>> from nnjax.models import Decoder
    >>> model = LoRA(Decoder.llama(vocab=16, width=16, depth=1, heads=2, context=8), rank=2)
    >>> export_adapter("adapter", model, model.init(jax.random.key(0)), base="owner/name")
    """
    if not isinstance(model, LoRA):
        raise InputError(f"A {type(model).__name__} has no adapter. Export it whole.")
    target = local_path(path)
    if _gguf.has_gguf_name(target):
        raise InputError("An adapter is exported as a folder. For GGUF, export the whole model.")
    params = _checked(model, params)
    params = params | {"lora": jax.device_get(params["lora"])}
    _huggingface.write_adapter(target, model, params, tokenizer, str(base), family)


def _checked(model: Any, params: Params) -> Params:
    return restore(parameter_shapes(model), params, "The weights do not fit", any_float=True)
