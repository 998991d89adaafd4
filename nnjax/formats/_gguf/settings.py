"""A GGUF file's settings, to and from a family's configuration."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from nnjax.errors import InputError
from nnjax.formats.families import FAMILIES, Family, InGGUF, rope
from nnjax.formats.families.family import Json, refuse
from nnjax.formats.families.llama import FULL, SLIDING
from nnjax.models import Decoder
from nnjax.ops.rope import Interpolation, LongRoPE, YaRN, slowdown

_KEYS = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "sliding_window": "attention.sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "use_parallel_residual": "use_parallel_residual",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "rope_local_base_freq": "rope.freq_base_swa",
}
_REQUIRED = ("context_length", "embedding_length", "block_count", "attention.head_count")
_PATTERN = "attention.sliding_window_pattern"
Factors = Mapping[str, np.ndarray]  # for the rotary frequencies, by the names of their tensors


def family_of(architecture: Any, settings: Json) -> Family:
    """llama.cpp's `llama` is a Mixtral if it has experts."""
    known = [family for family in FAMILIES.values() if family.gguf]
    for family in known:
        has_experts = "num_local_experts" in family.defaults
        is_named = layout_of(family).architecture == architecture
        if is_named and has_experts == bool(settings.get("expert_count")):
            return family
    names = sorted({layout_of(family).architecture for family in known})
    raise InputError(
        f"its architecture is {architecture!r:.60}, and nnjax knows {', '.join(names)}. "
        "To add a family, see 'Adding a family' in docs/families.md."
    )


def layout_of(family: Family) -> InGGUF:
    assert family.gguf is not None
    return family.gguf


def read(family: Family, settings: Json, tensors: Collection[str], factors: Factors) -> Decoder:
    """The model, from the settings of its architecture and the names of its tensors."""
    if lacking := [key for key in _REQUIRED if key not in settings]:
        raise InputError(f"it has no {lacking[0]}. Convert the model again.")
    for key, value in settings.items():
        if isinstance(value, np.ndarray) and key in (*_KEYS.values(), *_REQUIRED):
            raise InputError(f"its {key} differs by layer, which nnjax does not implement.")
    if settings.get("attention.causal") is False or settings.get("pooling_type"):
        raise InputError("it is an embedding model, and from GGUF nnjax reads language models.")
    config = {name: settings[key] for name, key in _KEYS.items() if key in settings}
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    config |= {
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "rope_parameters": _read_rope(settings, config["head_dim"], factors),
    }
    if isinstance(pattern := settings.get(_PATTERN), np.ndarray):
        config["layer_types"] = [SLIDING if slides else FULL for slides in pattern]
    elif pattern is not None:
        config["sliding_window_pattern"] = pattern
    if config.get("sliding_window") and "sliding_window" not in family.defaults:
        refuse(_KEYS["sliding_window"], config["sliding_window"], None)
    return family.read(family.spelled(family.from_gguf(config) | layout_of(family).implied))


def _read_rope(settings: Json, head_dim: int, factors: Factors) -> Json:
    theta, features = settings.get("rope.freq_base", 1e4), settings.get("rope.dimension_count")
    kind, factor = settings.get("rope.scaling.type", "linear"), settings.get("rope.scaling.factor")
    magnitude = settings.get("rope.scaling.attn_factor", 1.0)
    factor = factor or settings.get("rope.scale_linear") or 1
    context: Any = settings.get("rope.scaling.original_context_length", settings["context_length"])
    found = {
        "rope_theta": theta,
        "partial_rotary_factor": rope.share(features or head_dim, head_dim),
        rope.ORIGINAL: context,
    }
    if factors:
        short = factors["rope_freqs" if "rope_freqs" in factors else "rope_factors_short"]
        long = factors.get("rope_factors_long", short)
        if "rope_freqs" in factors and (llama3 := _as_llama3(theta, factors["rope_freqs"])):
            return found | llama3
        lists = {"short_factor": short.tolist(), "long_factor": long.tolist()}
        return found | lists | {"rope_type": "longrope", "attention_factor": magnitude}
    if kind == "yarn":
        yarn = {"attention_factor": magnitude * YaRN(factor, context).magnitude, "factor": factor}
        speeds = {
            f"beta_{x}": settings.get(f"rope.scaling.yarn_beta_{x}") for x in ("fast", "slow")
        }
        return found | yarn | speeds | {"rope_type": "yarn"}
    if kind == "none" or (kind == "linear" and factor == 1):
        return found
    return found | {"rope_type": kind, "factor": factor}


def _as_llama3(theta: float, factors: np.ndarray) -> Json | None:
    """A file has Llama 3's scaling only as its factors, from which the published one is known."""
    factor, low, high, context = scaling = round(float(factors.max()), 3), 1.0, 4.0, 8192
    if not np.allclose(slowdown(theta, 2 * len(factors), scaling), factors, rtol=1e-6, atol=0):
        return None
    named = {"factor": factor, "low_freq_factor": low, "high_freq_factor": high}
    return named | {"rope_type": "llama3", rope.ORIGINAL: context}


def write(family: Family, model: Decoder) -> tuple[Json, Factors]:
    """As much of a model as llama.cpp reads for this family."""
    config = family.config(model)
    layout = layout_of(family)
    written = {name for name in _KEYS if name in family.defaults and config.get(name) is not None}
    settings = {key: config[name] for name, key in _KEYS.items() if name in written}
    for key in settings:
        if key.endswith(("epsilon", "softcapping", "_swa")):
            settings[key] = float(settings[key])
    if "head_dim" in written:
        settings["attention.value_length"] = config["head_dim"]
    if layout.windows:
        settings[_PATTERN] = np.array([kind == SLIDING for kind in config["layer_types"]])
    else:
        settings.pop(_KEYS["sliding_window"], None)

    rotating = [block.attention for block in model.blocks if block.attention.rope_theta]
    if not rotating:
        return settings, {}
    attention = min(rotating, key=lambda each: each.window is not None)  # a full layer's, if any
    features, theta = attention.rope_features or attention.head_dim, attention.rope_theta
    settings |= {"rope.freq_base": float(theta), "rope.dimension_count": features}
    factors: dict[str, Any] = {}
    match scaling := attention.rope_scaling:
        case Interpolation() | YaRN():
            settings["rope.scaling.type"] = "yarn" if isinstance(scaling, YaRN) else "linear"
            settings["rope.scaling.factor"] = float(scaling.factor)
        case LongRoPE():
            settings["rope.scaling.type"] = "longrope"
            settings["rope.scaling.attn_factor"] = float(scaling.magnitude)
            factors = {"rope_factors_short": scaling.short, "rope_factors_long": scaling.long}
        case tuple():
            factors = {"rope_freqs": slowdown(theta, features, scaling)}
    if isinstance(scaling, YaRN | LongRoPE):
        settings["rope.scaling.original_context_length"] = scaling.context
    known = (name for name in factors if name in layout.rope_tensors)
    return settings, {name: np.array(factors[name], np.float32) for name in known}
