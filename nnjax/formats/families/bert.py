"""BERT, as an encoder or with a head that classifies or reranks."""

from dataclasses import replace
from typing import Any, ClassVar

from nnjax.data import Tokenizer
from nnjax.formats.families import labels, sentences
from nnjax.formats.families.family import Family, Json, shape_in, shape_of
from nnjax.models import Encoder, TextClassifier

COMMON: Json = labels.FIELDS | {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
    "hidden_act": "gelu",
}


def encoder_modules(base: str) -> dict[str, str | tuple[str, ...]]:
    """BERT's names, under the name of a family's base model."""
    layer = f"{base}.encoder.layer.{{layer}}"
    return {
        "tokens": f"{base}.embeddings.word_embeddings",
        "positions": f"{base}.embeddings.position_embeddings",
        "types": f"{base}.embeddings.token_type_embeddings",
        "embedding_norm": f"{base}.embeddings.LayerNorm",
        "blocks/attention/qkv": tuple(
            f"{layer}.attention.self.{name}" for name in ("query", "key", "value")
        ),
        "blocks/attention/out": f"{layer}.attention.output.dense",
        "blocks/attention_norm": f"{layer}.attention.output.LayerNorm",
        "blocks/feed_forward/up": f"{layer}.intermediate.dense",
        "blocks/feed_forward/down": f"{layer}.output.dense",
        "blocks/feed_forward_norm": f"{layer}.output.LayerNorm",
    }


class BERT(Family):
    """The first two `architectures` are the encoder and the classifier."""

    model_type = "bert"
    architectures: ClassVar[tuple[str, ...]] = (
        *("BertModel", "BertForSequenceClassification"),
        *("BertForMaskedLM", "BertForPreTraining"),
    )
    defaults = COMMON | {"type_vocab_size": 2, "layer_norm_eps": 1e-12}
    fixed: ClassVar[Json] = {"is_decoder": False}
    modules = encoder_modules("bert") | {"pooler": "bert.pooler.dense", "head": "classifier"}
    prefix = r"bert\."
    unused = r"embeddings\.position_ids|(pooler|cls)\..*"  # a buffer, and the heads of pre-training
    tokenizer_class = "BertTokenizer"
    pooler: ClassVar[str] = "tanh"

    def model(self, config: Json) -> Encoder | TextClassifier:
        encoder = Encoder(**self.fields(config))
        if self.architectures[1] not in (config["architectures"] or ()):
            return encoder
        first_token = replace(encoder, pooling="first")
        return TextClassifier(first_token, **labels.read(config), pooler=self.pooler)

    def fields(self, config: Json) -> Json:
        """The arguments of `Encoder`."""
        return shape_in(config) | {
            "types": config.get("type_vocab_size", 0),
            "norm_epsilon": config.get("layer_norm_eps", 1e-12),
            "activation": self.activation(config),
        }

    def config(self, model: Any) -> Json:
        encoder = getattr(model, "encoder", model)
        config = shape_of(encoder, encoder.activation, encoder.hidden or 4 * encoder.width)
        config |= {"type_vocab_size": encoder.types or 1, "layer_norm_eps": encoder.norm_epsilon}
        return config | (labels.write(model) if isinstance(model, TextClassifier) else {})

    def architecture(self, model: Any) -> str:
        return self.architectures[1 if isinstance(model, TextClassifier) else 0]

    def finish(self, model: Any, files: Any) -> Any:
        return sentences.with_pooling(model, files) if isinstance(model, Encoder) else model

    def other_files(self, model: Any, tokenizer: Tokenizer | None) -> Json:
        if not isinstance(model, Encoder):
            return {}
        return sentences.pooling_files(model, getattr(tokenizer, "max_tokens", 0) or model.context)
