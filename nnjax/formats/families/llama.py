"""Llama, from which most other decoders differ by a few lines."""

from dataclasses import replace
from typing import Any, ClassVar

from nnjax.errors import InputError
from nnjax.formats.families import rope
from nnjax.formats.families.family import (
    Family,
    InGGUF,
    Json,
    refuse,
    require_values,
    shape_in,
    shape_of,
    with_layers,
)
from nnjax.layers import Block
from nnjax.models import Decoder

LAYER = "model.layers.{layer}"
FULL, SLIDING = "full_attention", "sliding_attention"
COMMON: Json = rope.FIELDS | {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
}


class Llama(Family):
    """A subclass has the biases and the windows whose fields are among its `defaults`."""

    model_type = "llama"
    architectures = ("LlamaForCausalLM", "LlamaModel")
    defaults = COMMON | {"attention_bias": False, "mlp_bias": False}
    fixed: ClassVar[Json] = {"is_causal": True}
    modules: ClassVar[dict[str, str | tuple[str, ...]]] = {
        "tokens": "model.embed_tokens",
        "blocks/attention_norm": f"{LAYER}.input_layernorm",
        "blocks/attention/qkv": tuple(f"{LAYER}.self_attn.{x}_proj" for x in "qkv"),
        "blocks/attention/q_norm": f"{LAYER}.self_attn.q_norm",
        "blocks/attention/k_norm": f"{LAYER}.self_attn.k_norm",
        "blocks/attention/out": f"{LAYER}.self_attn.o_proj",
        "blocks/feed_forward_norm": f"{LAYER}.post_attention_layernorm",
        "blocks/feed_forward/gate": f"{LAYER}.mlp.gate_proj",
        "blocks/feed_forward/up": f"{LAYER}.mlp.up_proj",
        "blocks/feed_forward/down": f"{LAYER}.mlp.down_proj",
        "final_norm": "model.norm",
        "head": "lm_head",
    }
    gguf: ClassVar[InGGUF | None] = InGGUF(
        "llama",
        paired_rotary=True,
        rope_tensors=("rope_freqs", "rope_factors_short", "rope_factors_long"),
    )
    has_partial_rotary: ClassVar[bool] = False

    def model(self, config: Json) -> Decoder:
        model = Decoder.llama(**self.fields(config))
        stock = model.block
        return with_layers(model, (self.block(config, stock, n) for n in range(model.depth)))

    def fields(self, config: Json) -> Json:
        """The arguments of `Decoder.llama`."""
        rotary = self.rope_parameters(config)
        if not self.has_partial_rotary:
            require_values(rotary, partial_rotary_factor=1)
        return shape_in(config) | {
            "kv_heads": config["num_key_value_heads"],
            "head_dim": config["head_dim"],
            "rope_theta": rotary["rope_theta"],
            "rope_scaling": rope.read_scaling(rotary, config["max_position_embeddings"]),
            "norm_epsilon": config["rms_norm_eps"],
            "activation": self.activation(config),
            "bias": bool(config.get("attention_bias") and config.get("mlp_bias")),
            "tied_head": bool(config["tie_word_embeddings"]),
        }

    def block(self, config: Json, stock: Block, layer: int) -> Block:
        """One layer's block, from the one that `fields` describe."""
        attention = replace(
            stock.attention,
            bias=bool(config.get("attention_bias")),
            window=self.window(config, layer),
            rope_features=rope.read_features(
                self.rope_parameters(config), stock.attention.head_dim
            ),
        )
        feed_forward = replace(stock.feed_forward, bias=bool(config.get("mlp_bias")))
        return replace(stock, attention=attention, feed_forward=feed_forward)

    def rope_parameters(self, config: Json) -> Json:
        return rope.parameters(config)

    def window(self, config: Json, layer: int) -> int | None:
        """None also for one that spans the context."""
        size = config.get("sliding_window") if config.get("use_sliding_window", True) else None
        slides = self.slides(config, layer)
        return size if slides and size and size < config["max_position_embeddings"] else None

    def slides(self, config: Json, layer: int) -> bool:
        """Whether a layer has the window, if there is one."""
        if not config.get("layer_types"):
            return self.slides_by_default(config, layer)
        if (kind := config["layer_types"][layer]) not in (FULL, SLIDING):
            refuse("layer_types", kind, FULL, SLIDING)
        return bool(kind == SLIDING)

    def slides_by_default(self, config: Json, layer: int) -> bool:
        return True

    def config(self, model: Any) -> Json:
        if model.width % model.heads:
            raise InputError("transformers needs a width that is a multiple of the heads.")
        attention, feed_forward = model.blocks[0].attention, model.blocks[0].feed_forward
        windows = [block.attention.window for block in model.blocks]
        window = next(filter(None, windows), None)
        rotating = next(block.attention for block in model.blocks if block.attention.rope_theta)
        rotary = rope.write(rotating, model.context)
        return shape_of(model, feed_forward.activation, feed_forward.hidden) | {
            "num_key_value_heads": attention.kv_heads,
            "head_dim": attention.head_dim,
            "rms_norm_eps": model.norm_epsilon,
            "tie_word_embeddings": model.tied_head,
            "rope_parameters": rotary,
            "attention_bias": attention.bias or attention.qkv_bias,
            "mlp_bias": feed_forward.bias,
            "sliding_window": window,
            "use_sliding_window": window is not None,
            "layer_types": [SLIDING if each else FULL for each in windows],
            # Where transformers 4 looks for them.
            "rope_theta": rotary["rope_theta"],
            "rope_scaling": rotary if rotating.rope_scaling else None,
        }
