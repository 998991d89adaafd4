"""What a model family must say of itself: its configuration, and the names of its tensors."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn

from nnjax.data import Tokenizer
from nnjax.errors import InputError
from nnjax.formats.leaves import Leaf, Tensor, whole_tensors
from nnjax.models import Decoder

Json = dict[str, Any]
_ACTIVATIONS = {  # the first name for each of ours is the one that is exported
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu_squared",
    "silu": "silu",
    "swish": "silu",
}
_SHAPE = {
    "vocab": "vocab_size",
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "context": "max_position_embeddings",
    "hidden": "intermediate_size",
}
# Under these names transformers also finds a field that a family spells in its own way.
_ALIASES = (*_SHAPE.values(), "num_local_experts")
_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel")
_FIXED: Json = {  # in every family
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "per_layer_config": {},
    "position_embedding_type": "absolute",
    "pruned_heads": {},
    "quantization_config": None,
    "rope_interleaved": False,
}


@dataclass(frozen=True)
class InGGUF:
    """How llama.cpp stores and runs a family."""

    architecture: str
    fused_qkv: bool = False  # one tensor holds queries, keys and values
    fused_gate: bool = False  # one tensor holds the gate and then the up projection
    # Whether neighbouring features rotate together, so that their rows are reordered.
    paired_rotary: bool = False
    windows: bool = False  # whether llama.cpp applies them
    rope_tensors: tuple[str, ...] = ()  # of factors for the frequencies, that it may have
    implied: Json = field(default_factory=dict)  # settings that llama.cpp takes for granted


class Family:
    """A `model_type` of transformers. Subclass it, or a family like yours, and `register` that.

    Attributes:
        model_type: as in `config.json`.
        architectures: the classes that it can load. The first is the one that it exports.
        defaults: each field that `model` reads, with the value that transformers gives an absent
            one. `model` sees no other field, and export writes no other.
        spelling: the family's own name for a field of `defaults`, where it has one.
        fixed: fields for which only one value is implemented. Any other is refused.
        modules: for each of our modules, that of transformers, or three for queries, keys and
            values. A name may hold `{layer}` and `{expert}`.
        prefix: a pattern for the start of the base model's names, which a file may leave out.
        unused: a pattern for tensors that are no part of the model.
        tokenizer_class: the one that transformers takes if the files name none.
        gguf: how llama.cpp has it, if it does.
    """

    model_type: ClassVar[str]
    architectures: ClassVar[tuple[str, ...]]
    defaults: ClassVar[Json]
    spelling: ClassVar[dict[str, str]] = {}
    fixed: ClassVar[Json] = {}
    modules: ClassVar[dict[str, str | tuple[str, ...]]]
    prefix: ClassVar[str] = r"model\."
    unused: ClassVar[str] = r".*rotary_emb\.inv_freq"
    tokenizer_class: ClassVar[str] = ""
    overrides_tokenizer_class: ClassVar[bool] = False  # even where the files name another
    gguf: ClassVar[InGGUF | None] = None

    def model(self, config: Json) -> Any:
        """The model that a configuration describes."""
        raise NotImplementedError

    def config(self, model: Any) -> Json:
        """The configuration that comes nearest to a model. Export checks that it is exact."""
        raise NotImplementedError

    def tensors(self, model: Any, leaf: Leaf) -> list[Tensor]:
        """Those that a leaf is made of."""
        names = self.modules[leaf.module]
        return whole_tensors([names] if isinstance(names, str) else names, leaf, model)

    def architecture(self, model: Any) -> str:
        """The class that a model is exported as."""
        return self.architectures[0]

    def suits(self, tokenizer: Tokenizer) -> bool:
        """Whether transformers would split text for this family as the tokenizer does."""
        return True

    def finish(self, model: Any, files: Any) -> Any:
        """The model with what other files than `config.json` say; `files.json(name)` reads one."""
        return model

    def other_files(self, model: Any, tokenizer: Tokenizer | None) -> Json:
        """The content of those files, by name."""
        return {}

    def from_gguf(self, config: Json) -> Json:
        """A GGUF file's settings, with those that llama.cpp works out from them."""
        return config

    def read(self, stored: Json) -> Any:
        """The model for a `config.json`. As in transformers, its `auto_map` is ignored."""
        # transformers goes by `model_type`, so a language model's class may have any name.
        endings = _LANGUAGE_MODELS if self.architectures[0].endswith(_LANGUAGE_MODELS) else ()
        for name in stored.get("architectures") or ():
            if not name.endswith((*self.architectures, *endings)):
                refuse("architectures", name, *self.architectures)
        require_values(stored, **_FIXED | self.fixed)
        config = dict(self.defaults)
        for name in config:
            own = self.spelling.get(name, name)
            key = name if name in _ALIASES and name in stored else own
            config[name] = stored.get(key, config[name])
        return self.model(config)

    def write(self, model: Any) -> Json:
        """The `config.json` for a model."""
        known = {name: x for name, x in self.config(model).items() if name in self.defaults}
        named = {"model_type": self.model_type, "architectures": [self.architecture(model)]}
        return named | self.spelled(known)

    def spelled(self, config: Json) -> Json:
        """With the family's own names."""
        return {self.spelling.get(name, name): value for name, value in config.items()}

    def plain_name(self, key: str) -> str:
        """A tensor's name without the `prefix`, and as it is spelled today."""
        name = re.sub(f"^(?:{self.prefix})", "", key)
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def activation(self, config: Json) -> str:
        """Our name for `hidden_act`."""
        if (name := config["hidden_act"]) not in _ACTIVATIONS:
            refuse(self.spelling.get("hidden_act", "hidden_act"), name, *_ACTIVATIONS)
        return _ACTIVATIONS[name]


def shape_in(config: Json) -> Json:
    """A model's sizes, by our names."""
    return {ours: config[theirs] for ours, theirs in _SHAPE.items() if theirs in config}


def shape_of(model: Any, activation: str, hidden: int) -> Json:
    """A model's sizes and its activation, by transformers' names."""
    sizes = {theirs: getattr(model, ours, None) for ours, theirs in _SHAPE.items()}
    name = next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == activation)
    return sizes | {"intermediate_size": hidden, "hidden_act": name}


def with_layers(model: Decoder, blocks: Iterable[Any]) -> Decoder:
    """The model with a block for each layer, stored as the shortest pattern that repeats."""
    blocks = tuple(blocks)
    period = next(n for n in range(1, len(blocks) + 1) if blocks[n:] == blocks[:-n])
    return model if blocks[:period] == (model.block,) else model.with_blocks(*blocks[:period])


def require_values(config: Mapping[str, Any], **values: Any) -> None:
    """Refuse a setting that is there and has another value."""
    for name, value in values.items():
        if config.get(name) not in (None, value):
            refuse(name, config[name], value)


def refuse(name: str, value: Any, *implemented: Any) -> NoReturn:
    """For a setting that would change the numbers."""
    raise InputError(
        f"{name} is {value!r:.80}, and nnjax implements only {', '.join(map(repr, implemented))}. "
        "Choose another model, or run this one in transformers."
    )
