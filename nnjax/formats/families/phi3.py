"""Phi-3, Phi-3.5 and Phi-4: a Llama with fused projections, partial rotation and LongRoPE."""

from typing import Any

from nnjax.formats.families import rope
from nnjax.formats.families.family import InGGUF, Json, refuse
from nnjax.formats.families.llama import COMMON, LAYER, Llama
from nnjax.formats.leaves import Leaf, Tensor, half_of

_GATE, _UP = "blocks/feed_forward/gate", "blocks/feed_forward/up"


class Phi3(Llama):
    model_type = "phi3"
    architectures = ("Phi3ForCausalLM", "Phi3Model")
    defaults = COMMON | {
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        rope.ORIGINAL: 4096,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }
    modules = Llama.modules | {
        "blocks/attention/qkv": f"{LAYER}.self_attn.qkv_proj",
        _GATE: f"{LAYER}.mlp.gate_up_proj",
        _UP: f"{LAYER}.mlp.gate_up_proj",
    }
    overrides_tokenizer_class = True
    gguf = InGGUF(
        "phi3",
        fused_qkv=True,
        fused_gate=True,
        rope_tensors=("rope_factors_short", "rope_factors_long"),
        implied={"head_dim": None},
    )
    has_partial_rotary = True

    def rope_parameters(self, config: Json) -> Json:
        rotary = rope.parameters(config)
        if rotary["rope_type"] in ("su", "yarn"):  # LongRoPE's names in early releases
            return rotary | {"rope_type": "longrope"}
        if rotary["rope_type"] not in ("default", "longrope"):
            refuse("rope_type", rotary["rope_type"], "default", "longrope")
        return rotary

    def tensors(self, model: Any, leaf: Leaf) -> list[Tensor]:
        (tensor,) = super().tensors(model, leaf)
        is_fused = leaf.module in (_GATE, _UP)
        return [half_of(tensor, first=leaf.module == _GATE) if is_fused else tensor]

    def config(self, model: Any) -> Json:
        config = super().config(model)
        rotary = config["rope_parameters"]
        return config | {
            rope.ORIGINAL: rotary.get(rope.ORIGINAL, model.context),
            "partial_rotary_factor": rotary.get("partial_rotary_factor", 1.0),
        }

    def from_gguf(self, config: Json) -> Json:
        return config | {rope.ORIGINAL: config["rope_parameters"][rope.ORIGINAL]}
