"""Scaled dot-product attention (Vaswani et al., 2017), with grouped key-value heads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np

from nnjax.errors import BackendError, InputError
from nnjax.ops import _blockwise, _cudnn
from nnjax.ops._forward_mode import with_forward_mode
from nnjax.ops._softmax import softmax
from nnjax.ops.choice import Candidate, ForGradients, Operation, Requested, parse
from nnjax.ops.common import check_integers, wide_dtype, widen
from nnjax.ops.cpu import attention as cpu_attention
from nnjax.ops.gpu_kernels import kernels
from nnjax.ops.kernel_timings import Work
from nnjax.ops.scoring import MaskFn, Rules, ScoreFn
from pallas_kernels.pairwise import Scoring
from pallas_kernels.spmd import on_any_mesh
from pallas_kernels.visibility import HIDDEN, Visibility, visible_pairs


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    causal: bool = False,
    key_mask: jax.Array | None = None,
    implementation: Requested = "auto",
    *,
    segment_ids: jax.Array | tuple[jax.Array, jax.Array] | None = None,
    query_positions: jax.Array | None = None,
    window: int | None = None,
    scale: float | None = None,
    mask_fn: MaskFn | None = None,
    score_fn: ScoreFn | None = None,
    positions: jax.Array | tuple[jax.Array, jax.Array] | None = None,
    on_weights: Callable[[jax.Array], jax.Array] | None = None,
) -> jax.Array:
    """Average the values by each query's softmax over the keys that it may see.

    Args:
        q: [batch, queries, heads, dim].
        k, v: [batch, keys, kv_heads, dim]. Neighbouring query heads share a key-value head.
        causal: hide later keys. The last query lines up with the last key.
        key_mask: [batch, keys], True where visible. A query that sees no key gives zeros.
        implementation: as for every operation; also `cudnn`, `mosaic` and `mosaic_interpret`.
        segment_ids: integers [batch, time] for sequences packed into one row, or a pair of them
            for the queries and the keys. A query sees only the keys with its own id.
        query_positions: [batch, queries], with `causal`: the key that each query lines up
            with, for rows that fill a cache to different lengths.
        window: a query sees its own key and the `window - 1` before it; without `causal`, as many
            after it too.
        scale: multiplies each product of a query and a key; by default, 1 / sqrt(dim).
        mask_fn: `(batch, head, q_index, k_index)` to True where the key is visible. It is written
            for one pair, in `jax.numpy`, and may read any array. The other masks hold too.
        score_fn: `(score, batch, head, q_index, k_index)` to a new score, after `scale` and before
            the masks. An array that it reads gets its gradient.
        positions: integers [batch or 1, time], or a pair of them for the queries and the keys: the
            indices for `window` and the two functions. By default keys count from 0, and a query
            has the index of the key that it lines up with.
        on_weights: given the softmax's weights [batch, heads, queries, keys], returns those to
            use; see `Probe.hook`. Only the plain implementation has them, so it runs.

    Returns:
        [batch, queries, heads, dim].

    >>> x = jnp.ones((1, 5, 4, 8))
    >>> attention(x, x[:, :, :2], x[:, :, :2], causal=True).shape
    (1, 5, 4, 8)
    """
    check_shapes(q, k, v)
    rules = Rules(window=window, scale=scale, mask_fn=mask_fn, score_fn=score_fn)
    seen, scoring = describe(q, k, causal, rules, key_mask, segment_ids, query_positions, positions)
    if on_weights is not None:
        if (name := parse(implementation).name) not in ("auto", "plain", "xla", "native"):
            raise BackendError(
                f"attention cannot run as {name!r}: its weights are watched, and a fused kernel "
                "never forms them. Use auto."
            )
        return plain(q, k, v, seen, scoring, on_weights=on_weights)

    regular = seen.key_ids is None and query_positions is None and not scoring.functions
    variant = ("causal" if causal else "full") + ("" if regular else ", masked")
    variant += ", functions" if scoring.functions else ""
    length = jax.core.min_dim(q.shape[1], k.shape[1])
    work = Work("attention", jnp.result_type(q, k, v).name, q.shape[3], length, variant)
    triangle = causal and query_positions is None and q.shape[1] == k.shape[1]
    masks = _cudnn.Masks.of(causal, triangle, rules, key_mask, segment_ids)
    indices = _for_both(positions) if window and positions is not None else None
    return ATTENTION(work, implementation, indices, q, k, v, seen, scoring, masks=masks)


def describe(
    q: Any,
    k: Any,
    causal: bool,
    rules: Rules,
    key_mask: Any = None,
    segment_ids: Any = None,
    query_positions: Any = None,
    positions: Any = None,
) -> tuple[Visibility, Scoring]:
    """`attention`'s arguments as every implementation reads them."""
    batch, queries = q.shape[:2]
    keys = k.shape[1]
    seen = _visibility(q.shape, k.shape, causal, key_mask, segment_ids, query_positions)
    if positions is None or not rules.uses_indices:
        xp: Any = jnp if any(map(jax.export.is_symbolic_dim, (queries, keys))) else np
        lined_up = xp.arange(keys - queries, keys)[None]
        q_index = lined_up if query_positions is None else query_positions
        k_index = xp.arange(keys)[None]
    else:
        of_q, of_k = _for_both(positions)
        q_index = check_integers("The queries' positions", of_q, (batch, queries), (1, queries))
        k_index = check_integers("The keys' positions", of_k, (batch, keys), (1, keys))
    return seen, rules.traced(q.shape, wide_dtype(q), q_index, k_index)


def plain(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    seen: Visibility,
    scoring: Scoring,
    on_weights: Callable[[jax.Array], jax.Array] = lambda weights: weights,
) -> jax.Array:
    """The definition."""
    group = q.shape[2] // k.shape[2]
    k, v = jnp.repeat(widen(k), group, axis=2), jnp.repeat(widen(v), group, axis=2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", widen(q), k) * scoring.scale
    visible = visible_pairs(seen, scoring, k.shape[1])
    if scoring.score:
        scores = _blockwise.rescore(scoring.score, scores, visible)
    weights = softmax(scores, visible, implementation="plain")
    return jnp.einsum("bhqk,bkhd->bqhd", on_weights(weights), v).astype(q.dtype)


def xla(q: jax.Array, k: jax.Array, v: jax.Array, seen: Visibility, scoring: Scoring) -> jax.Array:
    """In tiles if it is long, and else all scores at once."""
    sparse = scoring.mask is not None or seen.key_ids is not None
    size = _blockwise.tile_size(q.shape, k.shape[1], sparse)
    if size is None:
        return _whole(q, k, v, seen, scoring)

    def tiled(*arguments: Any) -> jax.Array:
        return on_any_mesh(_blockwise.attention, *arguments, size)

    return with_forward_mode(tiled, _whole)(q, k, v, seen, scoring)


def _whole(
    q: jax.Array, k: jax.Array, v: jax.Array, seen: Visibility, scoring: Scoring
) -> jax.Array:
    """Two batched products, with a group's heads as extra rows so that no key is repeated."""
    batch, queries, heads, dim = q.shape
    _, keys, kv_heads, _ = k.shape
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))  # [batch, heads, time, dim]
    q = q.reshape(batch, kv_heads, -1, dim)
    products = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=wide_dtype(q))
    visible = visible_pairs(seen, scoring, keys)
    scores = _blockwise.to_scores(products * scoring.scale, scoring.score, visible, heads)
    weights = softmax(scores, implementation="xla")
    out = jnp.einsum("bhqk,bhkd->bhqd", weights.astype(v.dtype), v)
    return out.reshape(batch, heads, queries, dim).swapaxes(1, 2).astype(q.dtype)


def _kernel(
    run: Callable[..., jax.Array],
    positions: Any,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    seen: Visibility,
    scoring: Scoring,
    **_: Any,
) -> jax.Array:
    dtype = jnp.result_type(q, k, v)
    out = run(*(jnp.asarray(x, dtype) for x in (q, k, v)), seen, scoring).astype(q.dtype)
    learns = scoring.score and scoring.score.learned
    return _learning(out, (q, k, v, seen), scoring) if learns else out


@jax.custom_vjp
def _learning(out: jax.Array, inputs: Any, scoring: Scoring) -> jax.Array:
    """`out`. A kernel gives a score function's arrays no gradient, so XLA adds theirs."""
    return out


def _learning_backward(saved: Any, dout: jax.Array) -> Any:
    inputs, scoring = saved
    _, pull_back = jax.vjp(partial(xla, *inputs), scoring)
    return dout, None, *pull_back(dout)


_learning.defvjp(lambda out, *saved: (out, saved), _learning_backward)


def _visibility(
    q: tuple[int, ...], k: tuple[int, ...], causal: bool, key_mask: Any, ids: Any, positions: Any
) -> Visibility:
    """The masks as every implementation reads them, from the shapes of `q` and `k`."""
    queries, keys = q[1], k[1]
    if positions is None:
        xp: Any = jnp if any(map(jax.export.is_symbolic_dim, (queries, keys))) else np
        last = xp.arange(keys - queries, keys) if causal else xp.full(queries, keys - 1)
        seen = Visibility(last[None].astype(np.int32))
    elif causal:
        positions = check_integers("query_positions", positions, q[:2], (1, queries))
        seen = Visibility(jnp.minimum(positions, keys - 1))
    else:
        raise InputError("query_positions places the causal mask, so it needs causal=True.")
    if ids is None and key_mask is None:
        return seen

    if ids is None:
        query_ids, key_ids = jnp.zeros(q[:2], jnp.int32), jnp.zeros(k[:2], jnp.int32)
    else:
        pair = _for_both(ids)
        query_ids = check_integers("The queries' segment_ids", pair[0], q[:2]).clip(HIDDEN + 1)
        key_ids = check_integers("The keys' segment_ids", pair[1], k[:2]).clip(HIDDEN + 1)
    if key_mask is not None:
        if key_mask.shape != k[:2] or key_mask.dtype != bool:
            raise InputError(
                f"key_mask must be bool{list(k[:2])}, True where a key is visible; "
                f"got {key_mask.dtype}{list(key_mask.shape)}."
            )
        key_ids = jnp.where(key_mask, key_ids, HIDDEN)
    return seen._replace(query_ids=query_ids, key_ids=key_ids)


def _for_both(value: Any) -> tuple[Any, Any]:
    """What was given for the queries and for the keys."""
    return value if isinstance(value, tuple) and len(value) == 2 else (value, value)


def check_shapes(q: Any, k: Any, v: Any) -> None:
    """Require the shapes that `attention` documents."""
    if not (
        q.ndim == k.ndim == 4
        and k.shape == v.shape
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        and q.shape[2] % k.shape[2] == 0
    ):
        raise InputError(
            "attention expects q [batch, queries, heads, dim] and k, v [batch, keys, kv_heads, "
            f"dim] with heads a multiple of kv_heads; got {q.shape}, {k.shape} and {v.shape}."
        )


def _without_hints(run: Callable[..., Any]) -> Callable[..., Any]:
    """Only cuDNN needs the masks as they were given."""
    return lambda positions, *arrays, masks: run(*arrays)


ATTENTION = Operation(
    {
        "plain": Candidate(_without_hints(plain)),
        "xla": Candidate(_without_hints(xla)),
        "native_tiled": Candidate(
            _without_hints(cpu_attention.attention),
            _without_hints(cpu_attention.obstacle_forwards),
            for_cpu=True,
            reverse_only=True,
        ),
        "native_training": ForGradients(
            _without_hints(cpu_attention.attention), _without_hints(cpu_attention.obstacle)
        ),
        "cudnn": Candidate(
            _cudnn.attention, _cudnn.obstacle, needs_gpu=True, trusted=True, reverse_only=True
        ),
        **kernels("attention", _kernel, widest=256),
    }
)
