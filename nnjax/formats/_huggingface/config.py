"""From `config.json` to a model. A setting that would change the numbers is honoured or refused."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

from nnjax.errors import InputError
from nnjax.formats._huggingface.files import Folder
from nnjax.models import Decoder, Encoder

ACTIVATIONS = {  # the first name for each of ours is the one that is exported
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu_squared",
    "silu": "silu",
    "swish": "silu",
}
SHAPE = {
    "vocab": "vocab_size",
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "context": "max_position_embeddings",
    "hidden": "intermediate_size",
}
SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_ARCHITECTURES = {
    "gpt2": ("GPT2LMHeadModel", "GPT2Model"),
    "llama": ("LlamaForCausalLM", "LlamaModel"),
    "mistral": ("MistralForCausalLM", "MistralModel"),
    "qwen2": ("Qwen2ForCausalLM", "Qwen2Model"),
    "qwen3": ("Qwen3ForCausalLM", "Qwen3Model"),
    "bert": ("BertModel", "BertForMaskedLM", "BertForPreTraining"),
}
_FIXED: dict[str, Any] = {  # the one value of each that is implemented
    "add_cross_attention": False,
    "auto_map": {},
    "partial_rotary_factor": 1,
    "position_embedding_type": "absolute",
    "pruned_heads": {},
    "quantization_config": None,
    "rope_interleaved": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "use_sliding_window": False,
}
_FIXED_FOR_SENTENCES: dict[str, Any] = {
    "do_lower_case": False,
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "processing_kwargs": {},
    "transformer_task": "feature-extraction",
}
_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "first", "cls_token": "first"}
_POOLINGS |= {"max": "max", "max_tokens": "max"}


def read_model(config: dict[str, Any], files: Folder) -> Decoder | Encoder:
    """An absent setting has the default that transformers gives it."""
    family = config.get("model_type")
    if family not in tuple(_ARCHITECTURES):
        _refuse("model_type", family, *_ARCHITECTURES)
    for name in config.get("architectures") or ():
        if name not in _ARCHITECTURES[family]:
            _refuse("architectures", name, *_ARCHITECTURES[family])
    _require(config, **_FIXED)
    if family == "bert":
        return _with_pooling(_bert(config), files)
    _require(config, is_causal=True)
    return _gpt2(config) if family == "gpt2" else _llama(config)


def _gpt2(config: dict[str, Any]) -> Decoder:
    return Decoder.gpt2(
        vocab=config.get("vocab_size", 50257),
        width=config.get("n_embd", 768),
        depth=config.get("n_layer", 12),
        heads=config.get("n_head", 12),
        context=config.get("n_positions", 1024),
        hidden=config.get("n_inner"),
        norm_epsilon=config.get("layer_norm_epsilon", 1e-5),
        activation=_activation(config, "activation_function", "gelu_new"),
        tied_head=bool(config.get("tie_word_embeddings", True)),
    )


def _llama(config: dict[str, Any]) -> Decoder:
    family, shape = config["model_type"], _shape(config)
    window = config.get("sliding_window", 4096) if family == "mistral" else None
    if window is not None and window < shape["context"]:
        _refuse("sliding_window", window, None)
    if family == "qwen3":
        _require(config, attention_bias=False)
    for kind in set(config.get("layer_types") or ()) - {"full_attention"}:
        _refuse("layer_types", kind, "full_attention")
    bias = family == "llama" and bool(config.get("attention_bias"))
    if family == "llama" and bool(config.get("mlp_bias")) != bias:
        _refuse("mlp_bias, unlike attention_bias,", not bias, bias)

    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    _require(rope, partial_rotary_factor=1)
    if (kind := rope.get("rope_type", rope.get("type", "default"))) not in ("default", "llama3"):
        _refuse("rope_type", kind, "default", "llama3")
    return Decoder.llama(
        **shape,
        kv_heads=config.get("num_key_value_heads"),
        head_dim=config.get("head_dim", 128 if family == "qwen3" else None),
        rope_theta=rope.get("rope_theta", config.get("rope_theta", 10_000.0)),
        rope_scaling=tuple(rope[name] for name in SCALING) if kind == "llama3" else None,
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        activation=_activation(config, "hidden_act", "silu"),
        bias=bias,
        qkv_bias=family == "qwen2",
        qk_norm=family == "qwen3",
        qk_scale=family == "qwen3",
        tied_head=bool(config.get("tie_word_embeddings", False)),
    )


def _bert(config: dict[str, Any]) -> Encoder:
    _require(config, is_decoder=False)
    return Encoder(
        **_shape(config),
        types=config.get("type_vocab_size", 2),
        norm_epsilon=config.get("layer_norm_eps", 1e-12),
        activation=_activation(config, "hidden_act", "gelu"),
    )


def _with_pooling(model: Encoder, files: Folder) -> Encoder:
    """As sentence-transformers' files say. Without them it takes the mean, as we do."""
    for module in files.json("modules.json", list):
        match module["type"].rpartition(".")[2], module["path"]:
            case "Transformer", "":
                _require(files.json("sentence_bert_config.json"), **_FIXED_FOR_SENTENCES)
                _require(files.json("config_sentence_transformers.json"), default_prompt_name=None)
            case "Pooling", path:
                model = replace(model, pooling=_pooling(files.json(f"{path}/config.json")))
            case "Normalize", _:
                model = replace(model, normalize=True)
            case _:
                _refuse("The module", module["type"], "Transformer", "Pooling", "Normalize")
    return model


def _pooling(config: dict[str, Any]) -> str:
    prefix = "pooling_mode_"
    flags = [name.removeprefix(prefix) for name, on in config.items() if prefix in name and on]
    named = config.get("pooling_mode") or flags
    modes = [named] if isinstance(named, str) else named
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        _refuse("pooling_mode", named, "mean", "cls", "max")
    return _POOLINGS[modes[0]]


def _shape(config: dict[str, Any]) -> dict[str, Any]:
    return {ours: config[theirs] for ours, theirs in SHAPE.items()}


def _activation(config: dict[str, Any], name: str, default: str) -> str:
    if (value := config.get(name, default)) not in ACTIVATIONS:
        _refuse(name, value, *ACTIVATIONS)
    return ACTIVATIONS[value]


def _require(config: Mapping[str, Any], **values: Any) -> None:
    for name, value in values.items():
        if config.get(name) not in (None, value):
            _refuse(name, config[name], value)


def _refuse(name: str, value: Any, *implemented: Any) -> NoReturn:
    raise InputError(
        f"{name} is {value!r:.80}, and nnjax implements only {', '.join(map(repr, implemented))}. "
        "Choose another model, or run this one in transformers."
    )
