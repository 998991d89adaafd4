"""Any language model, as the generation loops see it: a cache with rows, and a step that fills it.

There are three kinds. A model built on `apply_blocks` has such a cache already. A cache of a
model's own is kept inside one. And a model with none keeps its tokens there, to read them again.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from nnjax._tree import Params, Tree
from nnjax.errors import InputError
from nnjax.layers.cache import AnyCache, Cache, join_layers, read_layer, write_layer
from nnjax.layers.parts import NoCacheError, accepts, declared, require_causal
from nnjax.layers.positions import lengths_after, token_positions
from nnjax.layers.probes import Patches, captured, start_probe
from nnjax.models.language import check_language_model, features_of, logits_of
from nnjax.ops.choice import Implementation, inherit
from nnjax.ops.narrow import Narrow
from nnjax.ops.packed import Packed
from nnjax.ops.weights import StandIn
from nnjax.runtime.model_axis import gather_along

_ONE_LAYER = ((0, 0),)


@dataclass(frozen=True)
class Runner:
    """For a model whose `init_cache` gives a cache of nnjax's. It is a static argument of `jit`."""

    model: Any
    rewinds: bool  # whether a row can go back to any shorter length, or else only to 0
    patch: Any = None  # a `_Steering`
    cache_dtype: Any = None  # by default, that of the weights
    keeps_a_cache: ClassVar[bool] = True

    @property
    def vocab(self) -> int:
        return int(self.model.vocab)

    @property
    def context(self) -> int:
        return int(self.model.context)

    @property
    def implementation(self) -> Implementation:
        return inherit(getattr(self.model, "implementation", "auto"))

    def init_cache(self, params: Params, rows: int, capacity: int) -> AnyCache:
        unstacked = isinstance(params, dict) and isinstance(params.get("blocks"), list)
        options = {"stacked": False} if unstacked else {}
        return _model_cache(self.model, rows, capacity, self._dtype(params), **options)

    def step(
        self, params: Params, tokens: jax.Array, mask: Any, cache: Any
    ) -> tuple[jax.Array, Any]:
        """The logits of tokens [batch, time] that follow those in the cache, and the new cache."""
        logits, cache = self._call(self.model.apply, params, tokens, mask=mask, cache=cache)
        return gather_along(logits, -1), cache

    def patched(self, patch: Patches | None) -> "Runner":
        """The same, with a probe's patches in every step."""
        if not patch:
            return self
        if not accepts(self.model.apply, "probe"):
            raise InputError(f"{type(self.model).__name__} declares no `probe`, so has no points.")
        return replace(self, patch=_Steering(patch))

    def _dtype(self, params: Params) -> Any:
        return self.cache_dtype or _working_dtype(params)

    def _call(self, function: Any, *arguments: Any, **options: Any) -> Any:
        if self.patch is None:
            return function(*arguments, **options)
        probe = start_probe(patch=self.patch.patches)
        result = function(*arguments, probe=probe, **options)
        captured(probe)  # which refuses a pattern that matched nothing
        return result


@dataclass(frozen=True, eq=False)
class _Steering:
    """Equal only to itself, so each call traces its patches anew and sees what they now read."""

    patches: Patches


@dataclass(frozen=True)
class _OwnCache(Runner):
    """`row_axes` has an entry for each leaf of the model's cache."""

    row_axes: tuple[int, ...] = ()

    def init_cache(self, params: Params, rows: int, capacity: int) -> AnyCache:
        own = _model_cache(self.model, rows, capacity, self._dtype(params))
        return join_layers([self._rows_first(own)], _ONE_LAYER, rows, capacity)

    def step(
        self, params: Params, tokens: jax.Array, mask: Any, cache: Any
    ) -> tuple[jax.Array, Any]:
        fresh = _model_cache(self.model, len(tokens), cache.capacity, self._dtype(params))
        leaves = read_layer(cache.stacks[0], 0, cache, self._rows_first(fresh))
        leaves = [jnp.moveaxis(x, 0, axis) for x, axis in zip(leaves, self.row_axes, strict=True)]
        own = jax.tree.unflatten(jax.tree.structure(fresh), leaves)
        real = jnp.ones(tokens.shape, bool) if mask is None else mask
        logits, own = super().step(params, tokens, real, own)
        stack = write_layer(cache.stacks[0], 0, cache, self._rows_first(own), mask)
        return logits, _after(cache, stack, tokens, mask)

    def _rows_first(self, own: Tree) -> list[jax.Array]:
        pairs = zip(jax.tree.leaves(own), self.row_axes, strict=True)
        return [jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs]


@dataclass(frozen=True)
class _NoCache(Runner):
    """What lies past a row's length is padding on its right, which a causal model never sees."""

    keeps_a_cache: ClassVar[bool] = False

    def init_cache(self, params: Params, rows: int, capacity: int) -> AnyCache:
        return join_layers([jnp.zeros((rows, capacity), jnp.int32)], _ONE_LAYER, rows, capacity)

    def step(
        self, params: Params, tokens: jax.Array, mask: Any, cache: Any
    ) -> tuple[jax.Array, Any]:
        rows = jnp.arange(len(tokens))[:, None]
        positions = token_positions(tokens.shape, mask, None, cache)
        slots = positions if mask is None else jnp.where(mask, positions, cache.capacity)
        window = read_layer(cache.stacks[0], 0, cache).at[rows, slots].set(tokens, mode="drop")
        features = self._call(features_of, self.model, params, window)
        logits = logits_of(self.model, params, features[rows, positions])
        stack = write_layer(cache.stacks[0], 0, cache, window, mask)
        return logits, _after(cache, stack, tokens, mask)


def runner_for(model: Any) -> Runner:
    """The fastest way to run this model."""
    check_language_model(model)
    require_causal(model, "generate")
    return _runner_for(model)


@lru_cache
def _runner_for(model: Any) -> Runner:
    if not (hasattr(model, "init_cache") and accepts(model.apply, "cache")):
        return _NoCache(model, rewinds=True)

    def shapes(rows: int) -> Any:
        return jax.eval_shape(lambda: _model_cache(model, rows, model.context, jnp.float32))

    kind = type(model).__name__
    if not accepts(model.apply, "mask"):
        raise InputError(f"{kind} has a cache and declares no `mask`, which prompts need. Add it.")
    try:
        small = shapes(2)
    except NoCacheError:
        return _NoCache(model, rewinds=True)
    if isinstance(small, AnyCache) and (isinstance(small, Cache) or small.keys.ndim == 5):
        return Runner(model, rewinds=bool(getattr(model, "rewinds", False)))

    axes = []
    for a, b in zip(jax.tree.leaves(small), jax.tree.leaves(shapes(3)), strict=True):
        sizes = list(zip(a.shape, b.shape, strict=True))
        if sizes.count((2, 3)) != 1:
            raise InputError(
                f"Each array of {kind}'s cache needs an axis for the rows, which have lengths of "
                f"their own; for 2 rows one has the shape {list(a.shape)}."
            )
        axes.append(sizes.index((2, 3)))
    # Where it keeps its lengths is not known, so it cannot be rewound.
    return _OwnCache(model, rewinds=False, row_axes=tuple(axes))


def _model_cache(model: Any, rows: int, capacity: int, dtype: Any, **options: Any) -> Any:
    options |= {"capacity": capacity, "dtype": dtype}
    return model.init_cache(rows, **declared(model.init_cache, options))


def _after(cache: Cache, stack: Tree, tokens: jax.Array, mask: Any) -> Cache:
    return replace(cache, stacks=(stack,), lengths=lengths_after(cache, tokens.shape[1], mask))


def _working_dtype(params: Params) -> Any:
    """That of the largest weight."""
    not_arrays = Narrow, Packed, StandIn
    leaves = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, not_arrays))
    if any(isinstance(leaf, not_arrays) for leaf in leaves):
        return jnp.float32
    floats = [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return max(floats, key=lambda leaf: leaf.size).dtype if floats else jnp.float32
