"""Finding the family as which a model can be exported: one that, read back, is the same model."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from nnjax._tree import Params, named_leaves
from nnjax.errors import InputError
from nnjax.formats.families import Family
from nnjax.formats.leaves import Leaf, Place, leaves_of
from nnjax.layers import (
    Block,
    FeedForward,
    LayerNorm,
    MixtureOfExperts,
    RMSNorm,
    SelfAttention,
)
from nnjax.layers.parts import RUN_SETTINGS
from nnjax.models import Decoder, Encoder, TextClassifier, ViT
from nnjax.ops.rope import LongRoPE, slowdown

# Of built-in parts, these change no result, or else show in the leaves.
_IGNORED = {*RUN_SETTINGS, "remat", "dropout", "std", "out_std", "bias", "qkv_bias", "qk_scale"}
_BUILT_IN = (Block, FeedForward, LayerNorm, MixtureOfExperts, RMSNorm, SelfAttention)
_OUTSIDE_BLOCKS = (
    *("vocab", "width", "context", "norm", "norm_epsilon", "tied_head", "head_bias"),
    *("after_embedding", "after_head"),
)
_NEUTRAL = {"bias": 0, "scale": 1}
_MISFITS = (ArithmeticError, AttributeError, LookupError, NotImplementedError, StopIteration)


@dataclass(frozen=True)
class Counterpart:
    """A family's `model`, and for each of its leaves the place of ours, or None for a spare one."""

    family: Family
    model: Any
    places: dict[Leaf, Place | None]

    @property
    def in_order(self) -> list[Leaf]:
        """The leaves outside the blocks, and then each layer's."""
        return sorted(self.places, key=lambda leaf: -1 if leaf.layer is None else leaf.layer)

    def values(self, params: Params) -> Iterator[tuple[Leaf, np.ndarray]]:
        """In order. A spare bias is zeros and a spare scale ones, which change nothing."""
        arrays = named_leaves(params)
        for leaf in self.in_order:
            if (place := self.places[leaf]) is None:
                yield leaf, np.full(leaf.shape, _NEUTRAL[leaf.role], np.float32)
                continue
            name, index = place
            arrays[name] = jax.device_get(arrays[name])
            yield leaf, arrays[name] if index is None else arrays[name][index]


def find_counterpart(
    model: Any,
    families: Iterable[Family],
    round_trip: Callable[[Family], Any],
    where: str,
    preferred: str | None = None,
) -> Counterpart:
    """The `preferred` family if it fits, and else the first that needs the fewest spare leaves.

    `round_trip(family)` describes the model in that family's terms, and builds one from that.
    """
    if not isinstance(model, Decoder | Encoder | TextClassifier | ViT):
        raise InputError(f"No family has a counterpart of {type(model).__name__}. Use nnjax.save.")
    ours = dict(_essence(model))
    places = {leaf: at for at, leaf in leaves_of(model).items()}
    fits, misses = [], []
    for family in sorted(families, key=lambda family: family.model_type != preferred):
        try:
            twin = round_trip(family)
        except (*_MISFITS, TypeError, ValueError):  # it lacks what the family looks for
            continue
        if type(twin) is not type(model):
            continue
        if differences := _differences(ours, dict(_essence(twin))):
            misses.append((differences, family))
            continue
        theirs = leaves_of(twin).values()
        spare = set(theirs) - places.keys()
        odd = (places.keys() - set(theirs)) | {x for x in spare if x.role not in _NEUTRAL}
        if odd:
            misses.append((sorted({f"{leaf.module}/{leaf.role}" for leaf in odd}), family))
            continue
        fits.append((len(spare), Counterpart(family, twin, {x: places.get(x) for x in theirs})))
        if not spare or family.model_type == preferred:
            return fits[-1][1]
    if fits:
        return min(fits, key=lambda fit: fit[0])[1]

    raise InputError(f"{_refusal(model, misses, where)}. Keep it as it is, with nnjax.save.")


def _refusal(model: Any, misses: list[tuple[list[str], Family]], where: str) -> str:
    for layer, block in enumerate(getattr(model, "blocks", ())):
        parts = [block.attention, block.feed_forward] if type(block) is Block else [block]
        if odd := [type(part).__name__ for part in parts if part and type(part) not in _BUILT_IN]:
            return f"The model's {odd[0]}, in block {layer}, has no counterpart in {where}"
    if not misses:
        return f"The model's shape has no counterpart in {where}"

    def distance(miss: tuple[list[str], Family]) -> int:
        """One change, such as the kind of norm, may show in several places."""
        return len({text.rpartition("=")[2] for text in miss[0]})

    differences, nearest = min(misses, key=distance)
    listed = " and ".join(differences[:3])
    return (
        f"The model's {listed} has no counterpart in {where}, whose nearest is {nearest.model_type}"
    )


def _differences(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    """Each setting once, and nothing from inside a part that is of another kind."""
    odd: dict[str, str] = {}
    for path, value in ours.items():
        if not _same(value, theirs.get(path)) and not path.startswith(tuple(odd)):
            odd[f"{path}."] = f"{path}={value!r:.40}"
    by_setting = {path.rpartition("]")[2]: text for path, text in reversed(odd.items())}
    return [text for text in odd.values() if text in by_setting.values()]


def _same(a: Any, b: Any) -> bool:
    """A GGUF file rounds its settings to float32."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    are_numbers = isinstance(a, float | int) and isinstance(b, float | int)
    if are_numbers and (isinstance(a, float) or isinstance(b, float)):
        return math.isclose(a, b, rel_tol=1e-6)
    return bool(a == b)


def _essence(model: Any) -> Iterator[tuple[str, Any]]:
    """The settings that decide what a model computes, by their paths."""
    if not isinstance(model, Decoder):
        yield from _flat("model", model, 0)
        return
    yield "learned_positions", model.positions == "learned"
    yield "depth", model.depth
    for name in _OUTSIDE_BLOCKS:
        yield from _flat(name, getattr(model, name), model.context)
    for layer, block in enumerate(model.blocks):
        yield from _flat(f"blocks[{layer}]", block, model.context)


def _flat(path: str, value: Any, context: int) -> Iterator[tuple[str, Any]]:
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        yield path, value
        return
    yield path, type(value).__name__
    for name, inner in _settings(value, context).items():
        yield from _flat(f"{path}.{name}", inner, context)


def _settings(part: Any, context: int) -> dict[str, Any]:
    """Its fields, in one form where several mean the same."""
    fields = {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
    if type(part) in (*_BUILT_IN, Encoder, ViT):
        fields = {name: value for name, value in fields.items() if name not in _IGNORED}
    if isinstance(part, Encoder | ViT):
        fields["hidden"] = part.hidden or 4 * part.width
    if isinstance(part, ViT):
        for name in ("pixel_mean", "pixel_std"):
            fields[name] = tuple(np.broadcast_to(fields[name], part.channels).tolist())
    if isinstance(part, MixtureOfExperts):
        fields["normalize"] &= part.active > 1
    if isinstance(part, SelfAttention):
        fields["scale"] = part.scale or part.head_dim**-0.5
        fields["window"] = part.window if (part.window or context) < context else None
        fields["qk_epsilon"] = part.qk_epsilon if part.qk_norm else None
        fields["rope_features"] = part.rope_theta and (part.rope_features or part.head_dim)
        fields["rope_scaling"] = _stretch(part, context)
    return fields


def _stretch(attention: SelfAttention, context: int) -> tuple[Any, ...] | None:
    """What a scaling does: its factors, its magnitude, and any other factors for long texts."""
    scaling, theta = attention.rope_scaling, attention.rope_theta
    if scaling is None or theta is None:
        return None
    if isinstance(scaling, LongRoPE) and scaling.context < context:
        return scaling.short, scaling.magnitude, scaling.long, scaling.context
    factors = slowdown(theta, attention.rope_features or attention.head_dim, scaling)
    return tuple(factors.tolist()), getattr(scaling, "magnitude", 1.0)


def within_its_window(model: Decoder) -> Decoder:
    """The model with its context cut to its smallest window, so that none has any effect."""
    if model.positions == "learned":  # whose table has the context's size
        return model
    attentions = (getattr(block, "attention", None) for block in model.blocks)
    windows = filter(None, (getattr(attention, "window", None) for attention in attentions))
    return replace(model, context=min([model.context, *windows]))
