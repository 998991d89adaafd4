"""Multi-head self-attention."""

from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnjax import ops
from nnjax._checks import check_int
from nnjax._tree import Params
from nnjax.errors import InputError
from nnjax.layers._linear import Linear
from nnjax.layers.cache import KVCache
from nnjax.layers.parts import NoCacheError, nested_parts
from nnjax.layers.positions import lengths_after, token_positions
from nnjax.layers.probes import NO_PROBE, Probe
from nnjax.ops.cached_attention import CacheView, cached_attention, ring_slots, split_and_rotate
from nnjax.ops.choice import Requested, inherit
from nnjax.ops.precision import lower
from nnjax.ops.rope import Angles, LongRoPE, Scaling, check_scaling, rotary_angles, rotate
from nnjax.ops.scoring import MaskFn, Rules, ScoreFn
from nnjax.runtime.model_axis import model_axis_size, split_along


@dataclass(frozen=True)
class SelfAttention:
    """Multi-head attention: project to queries, keys and values, attend, and project back.

    The `qkv` kernel's columns are all query heads, then key heads, then value heads.

    Its probe points are `weights` [batch, heads, queries, keys] and `heads` [batch, time, heads,
    dim]. With a cache, the keys are its slots; but a ring's are the window before the new tokens,
    and then those.

    Args:
        width, heads: of its input, and of queries.
        kv_heads: of keys and values, for grouped-query attention; by default `heads`.
        head_dim: by default `width / heads`.
        causal, window, scale, mask_fn, score_fn: as in `ops.attention`, with the tokens' positions
            as the indices. To be saved, a function must be a frozen dataclass. A `score_fn` that
            has `init(key)` is called with its `params=` too.
        rope_theta, rope_scaling, rope_features: as in `ops.rotary`. Without the first, there are no
            rotary positions.
        qk_norm, qk_epsilon: give each query and key a root mean square of 1.
        qk_across_heads: normalize all of a token's queries together, and all its keys.
        qk_scale: then give each side a learned scale.
        bias: in both projections.
        qkv_bias: in the first, even without `bias`.
        std, out_std: start the two kernels, as in `Linear`.
        precision, implementation: a model passes its own.

    >>> layer = SelfAttention(16, 4, causal=True)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((2, 5, 16))).shape
    (2, 5, 16)
    """

    width: int
    heads: int
    _: KW_ONLY
    kv_heads: int = 0
    head_dim: int = 0
    causal: bool = False
    window: int | None = None
    scale: float | None = None
    mask_fn: MaskFn | None = None
    score_fn: ScoreFn | None = None
    rope_theta: float | None = None
    rope_scaling: Scaling | None = None
    rope_features: int | None = field(default=None, metadata={"stored": "if set"})
    qk_norm: bool = False
    qk_across_heads: bool = field(default=False, metadata={"stored": "if set"})
    qk_scale: bool = False
    qk_epsilon: float = 1e-5
    bias: bool = True
    qkv_bias: bool = False
    std: float | None = None
    out_std: float | None = None
    precision: str = "f32"
    implementation: Requested = "auto"
    rewinds: ClassVar[bool] = True
    # Along a model axis each device has some heads. No even cut of the qkv kernel's columns gives
    # a head's query, key and value to one device, so it is stored by rows; see `_project_by_head`.
    splits: ClassVar[dict[str, int]] = {"qkv/kernel": -2, "out/kernel": -2}

    def __post_init__(self) -> None:
        check_heads(self.width, self.heads, self.kv_heads, self.head_dim)
        Rules(window=self.window, scale=self.scale, mask_fn=self.mask_fn, score_fn=self.score_fn)
        for function in (self.mask_fn, self.score_fn):
            if getattr(function, "heads", self.heads) != self.heads:
                raise InputError(f"{function} is not for this layer's {self.heads} heads.")
        head_dim = self.head_dim or self.width // self.heads
        check_scaling(self.rope_scaling)
        if self.qk_across_heads and not self.qk_norm:
            raise InputError("qk_across_heads needs qk_norm=True.")
        if self.rope_features is not None:
            check_int("rope_features", self.rope_features, low=2, high=head_dim)
        vars(self).update(kv_heads=self.kv_heads or self.heads, head_dim=head_dim)

    def init(self, key: jax.Array) -> Params:
        qkv, out = jax.random.split(key)
        params = {"qkv": self._qkv.init(qkv), "out": self._out.init(out)}
        if self.qk_scale:
            for name, heads in (("q_norm", self.heads), ("k_norm", self.kv_heads)):
                size = self.head_dim * (heads if self.qk_across_heads else 1)
                params[name] = {"scale": jnp.ones(size)}
        if init := getattr(self.score_fn, "init", None):
            params["score_fn"] = init(jax.random.fold_in(key, 2))
        return params

    def _rules(self, params: Params) -> Rules:
        """What it passes to `ops.attention`."""
        score_fn = self.score_fn
        if score_fn is not None and hasattr(score_fn, "init"):
            score_fn = partial(score_fn, params=params["score_fn"])
        return Rules(window=self.window, scale=self.scale, mask_fn=self.mask_fn, score_fn=score_fn)

    def apply(
        self,
        params: Params,
        x: jax.Array,
        *,
        key: jax.Array | None = None,
        positions: jax.Array | None = None,
        mask: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        cache: KVCache | None = None,
        probe: Probe = NO_PROBE,
    ) -> Any:
        """Mix x [batch, time, width] over time, within each segment. `mask` is False at padding.

        With a cache, the tokens follow those in it, and the result is `(y, cache)`.
        """
        rules = self._rules(params)
        if positions is None and (cache is not None or rules.uses_indices):
            positions = token_positions(x.shape[:2], mask, segment_ids, cache)
        positions = jnp.arange(x.shape[1])[None] if positions is None else positions
        if cache is not None:
            y, cache = self.apply_cached(
                params, x, cache, cache.layer, positions=positions, mask=mask, probe=probe
            )
            return y, replace(cache, lengths=lengths_after(cache, x.shape[1], mask))

        q, k, v = self._queries_keys_values(params, lower(x, self.precision), positions)
        heads = ops.attention(
            q,
            k,
            v,
            self.causal,
            mask,
            inherit(self.implementation),
            segment_ids=segment_ids,
            positions=positions,
            on_weights=probe.hook("weights"),
            **vars(rules),
        )
        return self._merge(params, probe("heads", heads))

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> KVCache:
        """An empty cache for this layer alone. With a `window`, it is a ring of that size or so."""
        if not self.causal:
            raise NoCacheError("It sees later tokens, so it cannot keep a cache. Set causal=True.")
        slots = min(capacity, ring_slots(self.window)) if self.window else capacity
        shape = batch, slots, self.kv_heads, self.head_dim
        keys, values = jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)
        expires = self.rope_scaling.context if isinstance(self.rope_scaling, LongRoPE) else None
        return KVCache(keys, values, jnp.zeros(batch, jnp.int32), expires_past=expires)

    def apply_cached(
        self,
        params: Params,
        x: jax.Array,
        cache: KVCache,
        layer: jax.Array | int | None,
        *,
        positions: jax.Array,
        mask: jax.Array | None = None,
        probe: Probe = NO_PROBE,
    ) -> tuple[jax.Array, KVCache]:
        """Add the real tokens of `x` to one layer of the cache, and attend causally over it.

        `layer` is None for a cache of this layer alone.
        """
        if layer is None:
            stored = CacheView(cache.keys[None], cache.values[None], 0, cache.rows)
        else:
            stored = CacheView(cache.keys, cache.values, layer, cache.rows)
        qkv = self._project(params, x)
        heads, stored = cached_attention(
            qkv,
            stored,
            positions,
            mask,
            angles=self._angles(qkv, positions, cache.text_lengths),
            rules=self._rules(params),
            on_weights=probe.hook("weights"),
            implementation=inherit(self.implementation),
        )
        keys, values = (array.reshape(cache.keys.shape) for array in stored[:2])
        return self._merge(params, probe("heads", heads)), replace(cache, keys=keys, values=values)

    def _queries_keys_values(
        self, params: Params, x: jax.Array, positions: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        devices = model_axis_size()
        is_array = isinstance(params["qkv"]["kernel"], jax.Array)
        if self.qk_across_heads or not (devices > 1 and self.kv_heads % devices == 0 and is_array):
            # A rotation keeps a vector's length, so a norm with no scale can follow the cut.
            is_plain = not (self.qk_scale or self.qk_across_heads or self.rope_scaling)
            norms_last = self.qk_norm and is_plain
            qkv = self._project(params, x, normed=not norms_last)
            is_learned = jnp.issubdtype(jnp.result_type(positions), jnp.inexact)
            request = "xla" if is_learned else inherit(self.implementation)
            q, k, v = split_and_rotate(qkv, self.heads, self._angles(qkv, positions), request)
            if norms_last:
                q, k = self._normed(params, q), self._normed(params, k)
            return q, k, v
        qk, v = self._project_by_head(params, x)  # [batch, time, kv_heads, group + 1 or 1, dim]
        qk = self._normed(params, qk).reshape(*x.shape[:2], -1, self.head_dim)
        if angles := self._angles(qk, positions):
            qk = rotate(qk, angles)
        qk = qk.reshape(*x.shape[:2], self.kv_heads, -1, self.head_dim)
        q = qk[..., :-1, :].reshape(*x.shape[:2], self.heads, self.head_dim)
        return q, qk[..., -1, :], v[..., 0, :]

    def _angles(self, x: jax.Array, positions: jax.Array, lengths: Any = None) -> Angles | None:
        if self.rope_theta is None:
            return None
        theta, scaling = self.rope_theta, self.rope_scaling
        return rotary_angles(x, positions, theta, scaling, self.rope_features, lengths)

    def _project(self, params: Params, x: jax.Array, normed: bool = True) -> jax.Array:
        """[batch, time, heads + 2 * kv_heads, head_dim], whole on each device."""
        qkv = split_along(self._qkv.apply(params["qkv"], x), None)
        qkv = qkv.reshape(*x.shape[:2], -1, self.head_dim)
        if not (normed and (self.qk_norm or self.qk_scale)):
            return qkv
        qk, v = jnp.split(qkv, [self.heads + self.kv_heads], axis=2)
        return jnp.concatenate([self._normed(params, qk, self.kv_heads), v], axis=2)

    def _project_by_head(self, params: Params, x: jax.Array) -> list[jax.Array]:
        """Each key-value head's queries and key, and its value, on the device that has that head.

        The devices trade their rows of the kernel for columns, which moves far less than summing
        their products would.
        """

        def by_head(leaf: jax.Array) -> jax.Array:
            ends = [self.heads * self.head_dim, (self.heads + self.kv_heads) * self.head_dim]
            sections = [
                s.reshape(*s.shape[:-1], self.kv_heads, -1) for s in jnp.split(leaf, ends, -1)
            ]
            sorted_leaf = jnp.concatenate(sections, axis=-1).reshape(leaf.shape)
            stored = split_along(sorted_leaf, 0 if leaf.ndim > 1 else None, rows=None)
            return split_along(stored, -1, rows=None)

        qkv = self._qkv.apply(jax.tree.map(by_head, params["qkv"]), x)
        qkv = qkv.reshape(*x.shape[:2], self.kv_heads, -1, self.head_dim)
        return jnp.split(qkv, [self.heads // self.kv_heads + 1], axis=3)

    def _normed(self, params: Params, qk: jax.Array, keys: int = 1) -> jax.Array:
        """For qk [..., queries + keys, dim]."""
        implementation = inherit(self.implementation)
        norm = partial(ops.rms_norm, epsilon=self.qk_epsilon, implementation=implementation)
        if self.qk_across_heads:
            sides = []
            q, k = jnp.split(qk, [self.heads], axis=2)
            for name, side in (("q_norm", q), ("k_norm", k)):
                scale = params[name]["scale"] if self.qk_scale else None
                sides.append(norm(side.reshape(*side.shape[:2], -1), scale).reshape(side.shape))
            return jnp.concatenate(sides, axis=2).astype(qk.dtype)
        y = norm(qk) if self.qk_norm else qk
        if self.qk_scale:
            is_query = jnp.arange(qk.shape[-2])[:, None] < qk.shape[-2] - keys
            y *= jnp.where(is_query, params["q_norm"]["scale"], params["k_norm"]["scale"])
        return y.astype(qk.dtype)

    def _merge(self, params: Params, heads: jax.Array) -> jax.Array:
        return self._out.apply(params["out"], heads.reshape(*heads.shape[:2], -1))

    @property
    def _qkv(self) -> Linear:
        outputs = (self.heads + 2 * self.kv_heads) * self.head_dim
        return replace(
            self._out,
            inputs=self.width,
            outputs=outputs,
            bias=self.bias or self.qkv_bias,
            std=self.std,
        )

    @property
    def _out(self) -> Linear:
        return Linear(
            self.heads * self.head_dim,
            self.width,
            bias=self.bias,
            std=self.out_std,
            precision=self.precision,
            implementation=self.implementation,
        )


def refuse_functions_of_the_row(model: Any) -> None:
    """For a server, where a request's row is wherever there happened to be room."""

    def check(layer: SelfAttention) -> None:
        if name := layer._rules(layer.init(jax.random.key(0))).reading_the_row():
            raise InputError(
                f"The model's {name} reads `batch`, and a server's requests have no rows of their "
                "own. Leave `batch` unused, or generate with a TextSession."
            )

    for part in nested_parts(model):
        if isinstance(part, SelfAttention) and (part.mask_fn or part.score_fn):
            jax.eval_shape(partial(check, part))


def check_heads(
    width: int, heads: int, kv_heads: int | None = None, dim: int | None = None
) -> None:
    """Require heads that can share a width, and key-value heads that they can share."""
    check_int("heads", heads)
    if not dim and width % heads:
        raise InputError(f"width ({width}) must be a multiple of heads ({heads}).")
    if kv_heads and heads % kv_heads:
        raise InputError(f"heads ({heads}) must be a multiple of kv_heads ({kv_heads}).")
