"""Attention in cuDNN, which knows a causal mask, a window and lengths; the rest becomes a bias.

What is assumed of it here was read in `jax.nn.dot_product_attention` and the module behind it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from nnjax.ops.scoring import Rules
from nnjax.runtime.compiling import NO_DEVICE
from pallas_kernels.pairwise import Pairwise, Scoring, interpret
from pallas_kernels.target import current_target
from pallas_kernels.visibility import HIDDEN, Visibility, visible_pairs

_LARGEST_BIAS = 2**30  # entries; past that the call is left to XLA, whose tiles store none


class Masks(NamedTuple):
    """What is known of a call's masks while it is traced."""

    triangle: bool  # causal, on as many queries as keys: cuDNN lines up the first of each
    window: int | None
    by_lengths: bool  # there is a `key_mask`
    by_bias: bool  # there is more than a `key_mask` alone, or than a triangle and its window

    @classmethod
    def of(cls, causal: bool, triangle: bool, rules: Rules, key_mask: Any, ids: Any) -> Self:
        """From the arguments of `ops.attention`."""
        padded, windowed = key_mask is not None, rules.window is not None
        unknown = any(x is not None for x in (ids, rules.mask_fn, rules.score_fn))
        ill_matched = padded if triangle else causal or windowed
        return cls(triangle, rules.window, padded, unknown or ill_matched)


def attention(
    positions: Any,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    seen: Visibility,
    scoring: Scoring,
    *,
    masks: Masks,
) -> jax.Array:
    """`positions` are the queries' and the keys', if the caller gave any."""
    if masks.by_bias:
        return _with_a_bias(q, k, v, seen, scoring, masks.triangle)
    if masks.by_lengths:
        return _with_lengths(q, k, v, seen.key_ids != HIDDEN, scoring.scale)
    window = None if masks.window is None else (masks.window - 1, 0)
    options = {"scale": scoring.scale, "is_causal": masks.triangle, "local_window_size": window}
    if window is None or positions is None:
        return _call(options, q, k, v)
    # cuDNN measures a window in places, which agree with positions that count up one by one.
    of_queries, of_keys = map(jnp.asarray, positions)
    in_step = (jnp.diff(of_queries) == 1).all() & (of_queries == of_keys).all()
    otherwise = partial(_with_a_bias, seen=seen, scoring=scoring, triangle=True)
    return jax.lax.cond(in_step, partial(_call, options), otherwise, q, k, v)


def obstacle(*arrays: Any, masks: Masks) -> str | None:
    """Why it cannot run this call."""
    positions, q, k, v, seen, scoring = arrays
    if reason := _unsupported(q, k, v):
        return reason
    if scoring.score and not _only_adds(scoring.score):
        return f"{scoring.score.name} does more than add a bias to the score"
    if masks.by_bias or (masks.window and positions is not None):
        bias, _ = jax.eval_shape(partial(_bias, keys=k.shape[1]), seen, scoring)
        if bias.size > _LARGEST_BIAS:
            return f"its masks would need a bias of {bias.size:,} entries"
    return _refusal(partial(attention, masks=masks), *arrays)


def decode(
    q: jax.Array, k: jax.Array, v: jax.Array, spans: jax.Array, layer: jax.Array, scoring: Scoring
) -> jax.Array:
    """`decode_attention`, which stops at each row's length. A row with no key gives zeros."""
    k, v = (jax.lax.dynamic_index_in_dim(x, layer, keepdims=False) for x in (k, v))
    lengths = spans[:, 1]
    options = {"scale": scoring.scale}
    out = _call(options, q, k, v, key_value_seq_lengths=lengths.clip(1, k.shape[1]))
    return jnp.where(lengths[:, None, None, None] > 0, out, 0)


def decode_obstacle(*arrays: Any) -> str | None:
    """Why it cannot run this call."""
    q, k, v, _, _, scoring = arrays
    if reason := _unsupported(q, k, v):
        return reason
    if scoring.functions:
        return "it takes no window and no function over a cache"
    return _refusal(decode, *arrays)


def _unsupported(*qkv: Any) -> str | None:
    if (target := current_target()).platform != "cuda":
        return f"it needs an NVIDIA GPU, and the device is {target.kind}"
    if {x.dtype.name for x in qkv} not in ({"bfloat16"}, {"float16"}):
        return f"it takes bfloat16 or float16, not {jnp.result_type(*qkv)}"
    if target.is_before_ampere:
        return f"it needs an Ampere GPU or a later one, and the device is {target.kind}"
    return "it is compiled only on a real GPU" if NO_DEVICE.get() else None


def _refusal(function: Callable[..., Any], *arrays: Any) -> str | None:
    try:  # JAX checks the library's version and the head size as it traces
        jax.eval_shape(function, *arrays)
    except (RuntimeError, ValueError) as error:
        return str(error).rstrip(".")
    return None


def _with_lengths(
    q: jax.Array, k: jax.Array, v: jax.Array, present: jax.Array, scale: float
) -> jax.Array:
    """The keys' order does not matter here, so those that are present move to the front."""
    order = jnp.argsort(~present, axis=1, stable=True)
    counts = present.sum(axis=1, dtype=jnp.int32)

    def in_front(x: jax.Array) -> jax.Array:
        # The `where` also clears whatever cuDNN leaves in the padding's gradient.
        x = jnp.where(present[:, :, None, None], x, 0)
        return jnp.take_along_axis(x, order[:, :, None, None], axis=1)

    # A row with no key gets one of zeros, and so gives zeros.
    lengths = jnp.maximum(counts, 1)
    return _call({"scale": scale}, q, in_front(k), in_front(v), key_value_seq_lengths=lengths)


def _with_a_bias(
    q: jax.Array, k: jax.Array, v: jax.Array, seen: Visibility, scoring: Scoring, triangle: bool
) -> jax.Array:
    bias, visible = _bias(seen, scoring, k.shape[1])
    # A hidden score is only very low, so a query that sees nothing is shown all and then cleared.
    sees = visible.any(axis=3, keepdims=True)
    limit = float(jnp.finfo(q.dtype).max) / 4  # the mask is added to it
    bias = jnp.where(visible, bias, 0).clip(-limit, limit).astype(q.dtype)
    arrays = {"mask": visible | ~sees} | ({"bias": bias} if scoring.score else {})
    out = _call({"scale": scoring.scale, "is_causal": triangle}, q, k, v, **arrays)
    return jnp.where(sees.swapaxes(1, 2), out, 0)


def _bias(seen: Visibility, scoring: Scoring, keys: int) -> tuple[jax.Array, jax.Array]:
    """What the score function adds, and the mask: both [batch or 1, heads or 1, queries, keys]."""
    zero = jnp.zeros((1, 1, 1, 1), jnp.float32)
    bias = scoring.score(zero) if scoring.score else zero
    bias, visible = jnp.broadcast_arrays(bias, visible_pairs(seen, scoring, keys))
    return bias, visible & (bias != -jnp.inf)


def _only_adds(score: Pairwise) -> bool:
    """Whether the result is the score plus something that does not depend on it."""

    def count(equation: Any, *terms: float) -> list[float]:
        """How many times a value holds the score; NaN if it is any other function of it."""
        match equation.primitive.name:
            case "add":
                return [terms[0] + terms[1]]
            case "sub":
                return [terms[0] - terms[1]]
            case "convert_element_type" if equation.params["new_dtype"] == jnp.float32:
                return list(terms)
        return [float("nan") if any(terms) else 0] * len(equation.outvars)

    return interpret(score.program, [1, *[0] * len(score.operands)], count, lambda *_: 0) == [1]


def _call(options: dict[str, Any], *qkv: jax.Array, **arrays: jax.Array) -> jax.Array:
    """On even lengths, without which JAX refuses it a gradient. An added key is hidden."""
    batch, queries = qkv[0].shape[:2]
    keys = qkv[1].shape[1]
    for name in arrays.keys() & {"mask", "bias"}:
        wider = jnp.pad(arrays[name], ((0, 0), (0, 0), (0, 0), (0, keys % 2)))
        arrays[name] = jnp.pad(wider, ((0, 0), (0, 0), (0, queries % 2), (0, 0)), mode="edge")
    if keys % 2 and not arrays and not options.get("is_causal"):
        arrays["key_value_seq_lengths"] = jnp.full(batch, keys, jnp.int32)

    def run(qkv: Any, arrays: Any) -> jax.Array:
        settings: dict[str, Any] = options | arrays | {"implementation": "cudnn"}
        return jax.nn.dot_product_attention(*qkv, **settings)

    even = [jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0))) for x in qkv]
    return _never_mapped(run, even, arrays)[:, :queries]


def _never_mapped(function: Callable[..., jax.Array], *arguments: Any) -> jax.Array:
    """Under `vmap`, a loop of calls in each direction.

    JAX's own rules for cuDNN fail where a bias is shared by the heads, and before jax 0.11 wherever
    an operand is not mapped, as under `vmap(grad(...))` and `jacrev`.
    """
    structures = []

    def forward(*arguments: Any) -> tuple[jax.Array, list[jax.Array]]:
        out, pull_back = jax.vjp(function, *arguments)
        saved, structure = jax.tree.flatten(pull_back)
        structures.append(structure)
        return out, saved

    def backward(saved: list[jax.Array], dout: jax.Array) -> Any:
        gradients = jax.tree.unflatten(structures[0], saved)(dout)
        return jax.tree.map(lambda x: None if x.dtype == jax.dtypes.float0 else x, gradients)

    call = jax.custom_vjp(lambda *arguments: sequential_vmap(function)(*arguments))
    call.defvjp(
        lambda *arguments: sequential_vmap(forward)(*arguments),
        lambda *arguments: sequential_vmap(backward)(*arguments),
    )
    return call(*arguments)
