"""transformers' `rope_parameters`, to and from the arguments of `ops.rotary`."""

import math
from typing import Any

from nnjax.formats.families.family import Json, refuse
from nnjax.ops.rope import Interpolation, LongRoPE, Scaling, YaRN

ORIGINAL = "original_max_position_embeddings"
_LLAMA3 = ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL)
# Today's field, and those that held its content before.
FIELDS: Json = dict.fromkeys(("rope_parameters", "rope_scaling", "partial_rotary_factor", ORIGINAL))


def parameters(config: Json) -> Json:
    """As transformers gathers them."""
    given = config["rope_scaling"] or config["rope_parameters"] or {}
    outer = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config["rope_theta"],
        "partial_rotary_factor": config["partial_rotary_factor"] or 1,
    }
    return outer | given | ({ORIGINAL: config[ORIGINAL]} if config[ORIGINAL] else {})


def read_scaling(rope: Json, context: int) -> Scaling | None:
    """For a model of this `context`."""
    rope = {ORIGINAL: context} | rope
    kind, magnitude = rope.get("rope_type", rope.get("type")), rope.get("attention_factor")
    factor = rope.get("factor") or context / rope[ORIGINAL]
    match kind:
        case "default" | None:
            return None
        case "linear":
            return Interpolation(rope["factor"])
        case "llama3":
            return tuple(rope[name] for name in _LLAMA3)
        case "yarn":
            if magnitude is None and rope.get("mscale") and rope.get("mscale_all_dim"):
                growth = 0.1 * math.log(max(factor, 1))
                magnitude = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
            fast = rope.get("beta_fast") or 32.0
            slow = rope.get("beta_slow") or 1.0
            whole_pairs = bool(rope.get("truncate", True))
            return YaRN(factor, rope[ORIGINAL], fast, slow, magnitude, whole_pairs)
        case "longrope":
            if magnitude is None:
                magnitude = math.sqrt(1 + math.log(max(factor, 1), rope[ORIGINAL]))
            short, long = tuple(rope["short_factor"]), tuple(rope["long_factor"])
            return LongRoPE(short, long, rope[ORIGINAL], magnitude)
    return refuse("rope_type", kind, "default", "linear", "llama3", "yarn", "longrope")


def read_features(rope: Json, head_dim: int) -> int | None:
    """How many of a head's features rotate, if not all."""
    features = int(head_dim * rope["partial_rotary_factor"])
    return None if features == head_dim else features


def write(attention: Any, context: int) -> Json:
    """The parameters of a `SelfAttention`."""
    rope: Json = {"rope_type": "default", "rope_theta": float(attention.rope_theta)}
    if attention.rope_features:
        rope["partial_rotary_factor"] = share(attention.rope_features, attention.head_dim)
    match scaling := attention.rope_scaling:
        case tuple():
            rope |= dict(zip(_LLAMA3, scaling, strict=True), rope_type="llama3")
        case Interpolation():
            rope |= {"rope_type": "linear", "factor": scaling.factor}
        case YaRN():
            rope |= {"rope_type": "yarn", "factor": scaling.factor, "truncate": scaling.whole_pairs}
            rope |= {"beta_fast": scaling.fast, "beta_slow": scaling.slow}
        case LongRoPE():
            rope |= {"rope_type": "longrope", "factor": context / scaling.context}
            rope |= {"short_factor": list(scaling.short), "long_factor": list(scaling.long)}
    if isinstance(scaling, YaRN | LongRoPE):
        rope |= {ORIGINAL: scaling.context, "attention_factor": scaling.magnitude}
    return rope


def share(features: int, head_dim: int) -> float:
    """A `partial_rotary_factor` whose product with the size of a head is not rounded down."""
    exact = features / head_dim
    return exact if int(exact * head_dim) == features else math.nextafter(exact, 1)
