"""Attention for one new token a row, over a cache that rows fill to different lengths."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nnjax.errors import InputError
from nnjax.ops import _attention, _cudnn
from nnjax.ops._blockwise import to_scores
from nnjax.ops._softmax import softmax
from nnjax.ops.choice import Candidate, Operation, Requested
from nnjax.ops.common import check_integers, wide_dtype
from nnjax.ops.gpu_kernels import kernels
from nnjax.ops.kernel_timings import Work
from nnjax.ops.scoring import MaskFn, Rules, ScoreFn
from nnjax.runtime.model_axis import model_axis_size
from pallas_kernels.pairwise import Scoring
from pallas_kernels.target import current_target
from pallas_kernels.visibility import Visibility, visible_pairs


def decode_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    lengths: ArrayLike,
    *,
    layer: jax.Array | int | None = None,
    implementation: Requested = "auto",
    window: int | None = None,
    scale: float | None = None,
    mask_fn: MaskFn | None = None,
    score_fn: ScoreFn | None = None,
) -> jax.Array:
    """`attention` for one new token a row, over a KV cache.

    The kernel is forward only: derivatives are those of the `xla` implementation.

    Args:
        q: [batch, 1, heads, dim].
        k, v: [batch, capacity, kv_heads, dim].
        lengths: [batch], the keys that each row holds. Its query has the index `length - 1`.
        layer: if given, k and v have a leading axis of layers, as in a `KVCache`, and this one is
            read in place.
        implementation, window, scale, mask_fn, score_fn: as in `attention`.

    Returns:
        [batch, 1, heads, dim].

    >>> cache = jnp.ones((2, 16, 1, 8))
    >>> decode_attention(jnp.ones((2, 1, 4, 8)), cache, cache, [3, 16]).shape
    (2, 1, 4, 8)
    """
    if layer is None:
        k = k[None]
        v = v[None]
        layer = 0
    _attention.check_shapes(q, *(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in (k, v)))
    if q.shape[1] != 1:
        raise InputError(
            f"decode_attention takes one query a row, got {q.shape[1]}; use attention."
        )
    if isinstance(layer, int) and not 0 <= layer < len(k):
        raise InputError(f"layer must be from 0 to {len(k) - 1}, got {layer}.")
    lengths = check_integers("lengths", lengths, q.shape[:1])
    rules = Rules(window=window, scale=scale, mask_fn=mask_fn, score_fn=score_fn)
    scoring = rules.traced(
        q.shape, wide_dtype(q), lengths[:, None] - 1, np.arange(k.shape[2])[None]
    )
    spans = jnp.stack([lengths - (window or lengths), lengths], axis=1)
    variant = "functions" if scoring.functions else ""
    work = Work("decode_attention", k.dtype.name, q.shape[3], len(q) * k.shape[2], variant)
    cache = jnp.asarray(k), jnp.asarray(v), spans, jnp.asarray(layer, jnp.int32)
    return DECODE_ATTENTION(work, implementation, q, *cache, scoring)


def _by(
    function: Callable[..., jax.Array],
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    spans: jax.Array,
    layer: jax.Array,
    scoring: Scoring,
) -> jax.Array:
    k, v = (jax.lax.dynamic_index_in_dim(x, layer, keepdims=False) for x in (k, v))
    return function(q, k, v, Visibility(spans[:, 1:] - 1), scoring)


def in_place(
    q: jax.Array, k: jax.Array, v: jax.Array, seen: Visibility, scoring: Scoring
) -> jax.Array:
    """With a device's key-value heads side by side, as they lie in the cache.

    For a product with each head, XLA on a GPU would transpose the whole cache. So a query gets
    zeros for the other heads' features. That wastes arithmetic, which a step has to spare.
    """
    batch, _, heads, dim = q.shape
    _, keys, kv_heads, _ = k.shape
    devices = math.gcd(model_axis_size(), kv_heads)
    k, v = (x.reshape(batch, keys, devices, -1) for x in (k, v))
    is_own = np.eye(kv_heads // devices, dtype=bool)[:, None, :, None]
    grouped = q.reshape(batch, devices, len(is_own), -1, 1, dim)
    spread = jnp.where(is_own, grouped, 0)  # [batch, devices, kv_heads, group, kv_heads, dim]

    queries = spread.reshape(batch, devices, heads // devices, -1)
    # With the queries first, XLA would still transpose a cache that is split over devices.
    products = jnp.einsum(
        "bdkf,bdhf->bdkh", k.swapaxes(1, 2), queries, preferred_element_type=wide_dtype(q)
    )
    products = products.swapaxes(2, 3).reshape(batch, kv_heads, -1, keys) * scoring.scale
    scores = to_scores(products, scoring.score, visible_pairs(seen, scoring, keys), heads)
    weights = softmax(scores, implementation="xla").reshape(*queries.shape[:3], keys)
    mixed = jnp.einsum("bdhk,bkdf->bdhf", weights.astype(v.dtype), v).reshape(spread.shape)
    return jnp.where(is_own, mixed, 0).sum(axis=4).reshape(q.shape).astype(q.dtype)


def _xla(*arguments: Any) -> jax.Array:
    return _by(in_place if current_target().is_gpu else _attention.xla, *arguments)


_plain = partial(_by, _attention.plain)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _kernel(run: Callable[..., jax.Array], q: jax.Array, *cache: jax.Array) -> jax.Array:
    return run(q[:, 0], *cache)[:, None]


@_kernel.defjvp
def _kernel_jvp(
    run: Callable[..., jax.Array], primals: tuple, tangents: tuple
) -> tuple[jax.Array, jax.Array]:
    return _kernel(run, *primals), jax.jvp(_xla, primals, tangents)[1]


DECODE_ATTENTION = Operation(
    {
        "plain": Candidate(_plain),
        "xla": Candidate(_xla),
        "cudnn": Candidate(
            _cudnn.decode, _cudnn.decode_obstacle, needs_gpu=True, trusted=True, reverse_only=True
        ),
        **kernels("decode_attention", _kernel, widest=256),
    }
)
