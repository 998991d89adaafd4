"""The vision Transformer."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from nnjax import models
from nnjax.data import Tokenizer
from nnjax.formats.families import labels
from nnjax.formats.families.family import Family, Json, require_values, shape_in, shape_of
from nnjax.formats.leaves import Leaf, Tensor

_LAYER, _PREPROCESSOR = "vit.encoder.layer.{layer}", "preprocessor_config.json"
_TABLES = {"class_token": "cls_token", "positions": "position_embeddings"}


class ViT(Family):
    model_type = "vit"
    architectures = ("ViTModel", "ViTForImageClassification")
    defaults = labels.FIELDS | {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "image_size": 224,
        "patch_size": 16,
        "num_channels": 3,
    }
    fixed: ClassVar[Json] = {"qkv_bias": True}
    modules: ClassVar[dict[str, str | tuple[str, ...]]] = {
        "patches": "vit.embeddings.patch_embeddings.projection",
        "blocks/attention_norm": f"{_LAYER}.layernorm_before",
        "blocks/attention/qkv": tuple(
            f"{_LAYER}.attention.attention.{name}" for name in ("query", "key", "value")
        ),
        "blocks/attention/out": f"{_LAYER}.attention.output.dense",
        "blocks/feed_forward_norm": f"{_LAYER}.layernorm_after",
        "blocks/feed_forward/up": f"{_LAYER}.intermediate.dense",
        "blocks/feed_forward/down": f"{_LAYER}.output.dense",
        "final_norm": "vit.layernorm",
        "head": "classifier",
    }
    prefix = r"vit\."
    unused = r"pooler\..*|embeddings\.mask_token"

    def model(self, config: Json) -> models.ViT:
        classifies = self.architectures[1] in (config["architectures"] or ())
        return models.ViT(
            **shape_in(config),
            **labels.read(config) if classifies else {},
            side=config["image_size"],
            patch=config["patch_size"],
            channels=config["num_channels"],
            activation=self.activation(config),
            norm_epsilon=config["layer_norm_eps"],
        )

    def tensors(self, model: Any, leaf: Leaf) -> list[Tensor]:
        if leaf.module in _TABLES:
            return [Tensor(f"vit.embeddings.{_TABLES[leaf.module]}", (1, *leaf.shape))]
        tensors = super().tensors(model, leaf)
        if (leaf.module, leaf.role) != ("patches", "kernel"):
            return tensors
        shape = model.width, model.channels, model.patch, model.patch  # a convolution's
        return [Tensor(tensors[0].name, shape, view=lambda kernel: kernel.transpose(2, 3, 1, 0))]

    def config(self, model: Any) -> Json:
        config = shape_of(model, model.activation, model.hidden or 4 * model.width) | {
            "image_size": model.side,
            "patch_size": model.patch,
            "num_channels": model.channels,
            "layer_norm_eps": model.norm_epsilon,
        }
        return config | (labels.write(model) if model.classes else {})

    def architecture(self, model: Any) -> str:
        return self.architectures[1 if model.classes else 0]

    def finish(self, model: Any, files: Any) -> Any:
        settings = files.json(_PREPROCESSOR)
        require_values(settings, do_rescale=True, rescale_factor=1 / 255)
        if not settings.get("do_normalize", True):
            return replace(model, pixel_mean=(0.0,), pixel_std=(1.0,))
        mean, std = (np.ravel(settings.get(f"image_{x}", 0.5)).tolist() for x in ("mean", "std"))
        return replace(model, pixel_mean=tuple(mean), pixel_std=tuple(std))

    def other_files(self, model: Any, tokenizer: Tokenizer | None) -> Json:
        settings = {
            "image_processor_type": "ViTImageProcessor",
            "size": {"height": model.side, "width": model.side},
            "image_mean": np.broadcast_to(model.pixel_mean, model.channels).tolist(),
            "image_std": np.broadcast_to(model.pixel_std, model.channels).tolist(),
        }
        return {_PREPROCESSOR: settings}
