"""Gemma 3: Gemma 2 with normalized queries and keys, and a lower rotary base in windowed layers."""

from dataclasses import replace
from typing import Any, ClassVar

from nnjax.formats.families import rope
from nnjax.formats.families.family import InGGUF, Json, require_values
from nnjax.formats.families.gemma2 import Gemma2
from nnjax.formats.families.llama import FULL, SLIDING
from nnjax.layers import Block


class Gemma3(Gemma2):
    model_type = "gemma3_text"
    architectures = ("Gemma3ForCausalLM", "Gemma3TextModel")
    # transformers stores a cap for the scores, and never applies it.
    defaults = {k: v for k, v in Gemma2.defaults.items() if k != "attn_logit_softcapping"} | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window_pattern": 6,
        "final_logit_softcapping": None,
    }
    gguf: ClassVar[InGGUF | None] = InGGUF(
        "gemma3", windows=True, implied={"attention_bias": False}
    )
    depth_of_27b = 62

    def fields(self, config: Json) -> Json:
        return super().fields(config) | {"qk_norm": True, "qk_scale": True}

    def rope_parameters(self, config: Json, kind: str = FULL) -> Json:
        own = (config["rope_parameters"] or {}).get(kind) or {}
        if kind == FULL:
            own = {"rope_theta": config["rope_theta"]} | own | (config["rope_scaling"] or {})
        inner = {"rope_theta": config["rope_local_base_freq"], "rope_parameters": own}
        return rope.parameters(config | inner | {"rope_scaling": None, rope.ORIGINAL: None})

    def block(self, config: Json, stock: Block, layer: int) -> Block:
        block = super().block(config, stock, layer)
        if not self.slides(config, layer):
            return block
        local = self.rope_parameters(config, SLIDING)
        require_values(local, partial_rotary_factor=1)
        attention = replace(
            block.attention,
            window=config["sliding_window"],  # even one that spans the context: it marks the kind
            rope_theta=local["rope_theta"],
            rope_scaling=rope.read_scaling(local, config["max_position_embeddings"]),
        )
        return replace(block, attention=attention)

    def slides_by_default(self, config: Json, layer: int) -> bool:
        return bool((layer + 1) % config["sliding_window_pattern"])

    def config(self, model: Any) -> Json:
        config = super().config(model)
        kinds = {SLIDING if block.attention.window else FULL: block for block in model.blocks}
        rotary = {
            kind: rope.write(kinds.get(kind, model.blocks[0]).attention, model.context)
            for kind in (FULL, SLIDING)
        }
        return config | {
            "rope_parameters": rotary,
            "rope_theta": rotary[FULL]["rope_theta"],
            "rope_scaling": None if rotary[FULL]["rope_type"] == "default" else rotary[FULL],
            "rope_local_base_freq": rotary[SLIDING]["rope_theta"],
        }

    def from_gguf(self, config: Json) -> Json:
        every_layer_full = {} if config.get("sliding_window") else {"sliding_window_pattern": 1}
        rotary = {"rope_parameters": {FULL: config["rope_parameters"]}}
        return super().from_gguf(config) | every_layer_full | rotary


class Gemma3WithVision(Gemma3):
    """The language model of a Gemma 3 that also sees. It is exported as the text model."""

    model_type = "gemma3"
    architectures = ("Gemma3ForConditionalGeneration", "Gemma3Model")
    prefix = r"language_model\.(model\.)?|model\.(language_model\.)?"
    unused = r"(vision_tower|multi_modal_projector)\..*"
    gguf = None

    def read(self, stored: Json) -> Any:
        require_values(stored, quantization_config=None)
        outer = {"architectures": stored.get("architectures"), "final_logit_softcapping": None}
        return super().read((stored.get("text_config") or {}) | outer)

    def config(self, model: Any) -> Json:
        raise NotImplementedError
