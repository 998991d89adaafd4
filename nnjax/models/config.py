"""Models to and from JSON, under names that do not depend on where a class is defined.

Reading never imports anything. A class that is not built in must be among the caller's `parts`.
"""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from typing import Any

from nnjax import layers, ops
from nnjax.errors import InputError
from nnjax.layers.flax_part import FlaxPart
from nnjax.layers.parts import RUN_SETTINGS, is_part
from nnjax.models._classifier import TextClassifier
from nnjax.models._decoder import Decoder
from nnjax.models._dual_encoder import DualEncoder
from nnjax.models._encoder import Encoder
from nnjax.models._mlp import MLP
from nnjax.models._skip_gram import SkipGram
from nnjax.models._vision import ViT
from nnjax.models.lora import LoRA
from nnjax.models.seq2seq import Seq2Seq

_BUILT_IN: dict[str, type] = {
    "decoder": Decoder,
    "encoder": Encoder,
    "lora": LoRA,
    "mlp": MLP,
    "dual_encoder": DualEncoder,
    "seq2seq": Seq2Seq,
    "skip_gram": SkipGram,
    "text_classifier": TextClassifier,
    "vit": ViT,
    "cap": layers.Cap,
    "scale": layers.Scale,
    "batch_norm": layers.BatchNorm,
    "block": layers.Block,
    "conv1d": layers.Conv1d,
    "conv2d": layers.Conv2d,
    "cross_attention": layers.CrossAttention,
    "embedding": layers.Embedding,
    "feed_forward": layers.FeedForward,
    "flax": FlaxPart,
    "fourier_features": layers.FourierFeatures,
    "gated_recurrence": layers.GatedRecurrence,
    "graph_conv": layers.GraphConv,
    "gru": layers.GRU,
    "layer_norm": layers.LayerNorm,
    "linear": layers.Linear,
    "mixture_of_experts": layers.MixtureOfExperts,
    "rms_norm": layers.RMSNorm,
    "self_attention": layers.SelfAttention,
    "alibi": ops.ALiBi,
    "bucketed_bias": ops.BucketedBias,
    "interpolation": ops.Interpolation,
    "long_rope": ops.LongRoPE,
    "yarn": ops.YaRN,
    "neighbourhood_2d": ops.Neighbourhood2D,
    "prefix_mask": ops.PrefixMask,
    "relative_bias": ops.RelativeBias,
    "soft_cap": ops.SoftCap,
    "window_with_sinks": ops.WindowWithSinks,
}
_NAMES = {cls: name for name, cls in _BUILT_IN.items()}
_CUSTOM, _NESTED = "custom:", "nnjax_model"
# A field that holds a class, or an NNX module, keeps only its name.
_CLASS, _INSTANCE = "nnjax_class", "nnjax_instance"
_RUN_DEFAULTS = dict(zip(RUN_SETTINGS, ("f32", "auto"), strict=True))


def to_config(model: Any) -> dict[str, Any]:
    """Describe a model in JSON.

    A field with `metadata={"stored": False}` says how to run the model, not what it is, and is left
    out. So are the `precision` and `implementation` of its parts.

    Args:
        model: a frozen dataclass.

    Returns:
        A dict of its `type` and `fields`, ready for `json.dumps`.

    >>> model = Decoder.gpt2(vocab=65, width=32, depth=2, heads=2, context=16)
    >>> from_config(json.loads(json.dumps(to_config(model)))) == model
    True
    """
    return _Writer().model(model)


def parts_of(model: Any) -> list[Any]:
    """What `from_config` will need as `parts` to rebuild this model."""
    writer = _Writer()
    writer.model(model)
    return list(writer.needed.values())


def can_be_given(value: Any) -> bool:
    """Whether this is something that `from_config` may need among its `parts`."""
    if isinstance(value, FlaxPart) or _is_nnx_module(value):
        return True
    if not isinstance(value, type) or value in _NAMES:
        return False
    return dataclasses.is_dataclass(value) or _is_nnx_class(value)


def from_config(
    config: dict[str, Any], model: type | None = None, *, parts: Iterable[Any] = ()
) -> Any:
    """Rebuild a model: the inverse of `to_config`.

    Args:
        config: what `to_config` gave.
        model: its class, if that is your own.
        parts: your classes that it holds, which may include its own.

    Returns:
        The model, with the default run settings.

    >>> from_config(to_config(MLP((2, 8, 3)))).sizes
    (2, 8, 3)
    """
    given = _by_name(parts if isinstance(parts, Iterable) else [parts])
    needed = dict.fromkeys(_needs(config["fields"] if model else {_NESTED: config}))
    if missing := [name for name in needed if name not in given]:
        names = ", ".join(name.removeprefix("an instance of ") for name in missing)
        if config["type"] == _CUSTOM + names:
            raise InputError(
                f"{names} is not a built-in model; pass its class as model={names}, or give a "
                "command --import and the module that defines it."
            )
        raise InputError(
            f"The model needs {', '.join(missing)}, which nnjax does not have. Pass "
            f"parts=[{names}], or give a command --import and the module that defines them."
        )
    return _build(config, given, model)


class _Writer:
    def __init__(self) -> None:
        self.needed: dict[str, Any] = {}

    def model(self, model: Any) -> dict[str, Any]:
        if not dataclasses.is_dataclass(model) or isinstance(model, type):
            raise InputError(f"A model must be an instance of a frozen dataclass, got {model!r}.")
        return self._config(model, skipped=())

    def _config(self, thing: Any, skipped: Iterable[str]) -> dict[str, Any]:
        cls, fields = type(thing), {}
        for field in dataclasses.fields(thing):
            value = getattr(thing, field.name)
            stored = field.metadata.get("stored", True)
            unset = stored == "if set" and value == field.default
            if not (field.init and stored) or unset or field.name in skipped:
                continue
            if callable(value) and value is field.default:  # such as Flax's initializers
                continue
            try:
                fields[field.name] = self._value(value)
            except (TypeError, ValueError) as error:
                if isinstance(error, InputError):
                    raise
                raise InputError(
                    f"{cls.__name__}'s field {field.name!r} holds {value!r:.80}, which JSON cannot "
                    "store. Use numbers, strings, booleans, None, frozen dataclasses, and tuples "
                    "of them."
                ) from None
        return {
            "type": _NAMES.get(cls) or _CUSTOM + self._need(cls.__name__, cls),
            "fields": fields,
        }

    def _value(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(self._value, value))
        if isinstance(value, type):
            return {_CLASS: self._need(value.__name__, value)}
        if _is_nnx_module(value):
            return {_INSTANCE: self._need(f"an instance of {type(value).__name__}", value)}
        if dataclasses.is_dataclass(value):
            return {_NESTED: self._config(value, RUN_SETTINGS if is_part(value) else ())}
        json.dumps(value, allow_nan=False)
        return value

    def _need(self, name: str, thing: Any) -> str:
        if self.needed.setdefault(name, thing) is not thing:
            raise InputError(
                f"The model holds two things that would both be stored as {name!r}. Rename a "
                "class, or give from_flax an NNX class and its arguments in place of an instance."
            )
        return name


def _is_nnx_module(value: Any) -> bool:
    return _is_nnx_class(type(value))


def _is_nnx_class(cls: type) -> bool:
    return any(kind.__module__.startswith("flax.nnx.module") for kind in cls.__mro__)


def _by_name(parts: Iterable[Any]) -> dict[str, Any]:
    """An instance of a part stands for its class, and a Flax part for its module."""
    found: dict[str, Any] = {}
    for part in parts:
        part = part.module if isinstance(part, FlaxPart) else part
        cls = part if isinstance(part, type) else type(part)
        if found.setdefault(cls.__name__, cls) is not cls:
            raise InputError(f"Two of the parts are named {cls.__name__}. Give only one.")
        if _is_nnx_module(part):
            found[f"an instance of {cls.__name__}"] = part
    return found


def _needs(value: Any) -> Iterator[str]:
    """The names that are not built in."""
    if isinstance(value, dict):
        yield from (str(value[word]) for word in (_CLASS, _INSTANCE) if word in value)
        if _NESTED in value and (kind := str(value[_NESTED]["type"])).startswith(_CUSTOM):
            yield kind.removeprefix(_CUSTOM)
        value = list(value.values())
    if isinstance(value, list | tuple):
        for each in value:
            yield from _needs(each)


def _build(config: dict[str, Any], given: dict[str, Any], cls: Any = None) -> Any:
    kind = str(config["type"])
    if cls is None:
        is_custom = kind.startswith(_CUSTOM)
        cls = given[kind.removeprefix(_CUSTOM)] if is_custom else _BUILT_IN.get(kind)
    if cls is None:
        raise InputError(f"The model type {kind!r} is unknown; a newer nnjax may have it.")
    try:
        fields = {name: _rebuilt(value, given) for name, value in config["fields"].items()}
        for field in dataclasses.fields(cls):
            if field.name in _RUN_DEFAULTS and field.init and field.default is dataclasses.MISSING:
                fields.setdefault(field.name, _RUN_DEFAULTS[field.name])
        return cls(**fields)
    except TypeError as error:
        raise InputError(f"The stored fields do not fit {cls.__name__}: {error}.") from None


def _rebuilt(value: Any, given: dict[str, Any]) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_rebuilt(each, given) for each in value)
    if isinstance(value, dict) and _NESTED in value:
        return _build(value[_NESTED], given)
    if isinstance(value, dict) and (name := value.get(_CLASS) or value.get(_INSTANCE)):
        return given[name]
    return value
