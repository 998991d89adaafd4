"""SmolLM3: a Llama in which every fourth layer has no positions."""

from dataclasses import replace
from typing import Any

from nnjax.formats.families.family import InGGUF, Json, refuse
from nnjax.formats.families.llama import Llama
from nnjax.layers import Block


class SmolLM3(Llama):
    model_type = "smollm3"
    architectures = ("SmolLM3ForCausalLM", "SmolLM3Model")
    defaults = Llama.defaults | {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
        "sliding_window": None,
        "layer_types": None,
        "no_rope_layers": None,  # despite its name, true where a layer has rotary positions
        "no_rope_layer_interval": 4,
    }
    gguf = InGGUF(
        "smollm3", paired_rotary=True, implied={"attention_bias": False, "mlp_bias": False}
    )

    def block(self, config: Json, stock: Block, layer: int) -> Block:
        if self.slides(config, layer) and not config["use_sliding_window"]:
            # transformers would then keep the window in some forms of attention and not in others.
            refuse("use_sliding_window, with sliding layer_types,", False, True)
        block = super().block(config, stock, layer)
        if _has_rope(config, layer):
            return block
        attention = replace(block.attention, rope_theta=None, rope_scaling=None)
        return replace(block, attention=attention)

    def slides_by_default(self, config: Json, layer: int) -> bool:
        return bool(config["use_sliding_window"]) and not _has_rope(config, layer)

    def config(self, model: Any) -> Json:
        has_rope = [int(block.attention.rope_theta is not None) for block in model.blocks]
        return super().config(model) | {"no_rope_layers": has_rope}


def _has_rope(config: Json, layer: int) -> bool:
    listed = config["no_rope_layers"]
    return bool(listed[layer] if listed else (layer + 1) % config["no_rope_layer_interval"])
