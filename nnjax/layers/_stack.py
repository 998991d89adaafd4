"""Running a stack of blocks: one loop for every model."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nnjax._tree import Tree
from nnjax.errors import InputError
from nnjax.layers import cache as caches
from nnjax.layers import parts
from nnjax.layers.positions import document_starts, lengths_after, token_positions
from nnjax.layers.probes import NO_PROBE, Probe, treats_layers_alike
from nnjax.layers.stacking import parameter_places, stack_name
from nnjax.ops.packed import Packed
from nnjax.runtime.gathering import gather_layer, read_layer_by_layer
from nnjax.runtime.model_axis import split_along
from pallas_kernels.target import current_target

# A loop over blocks copies what the backward pass needs in and out, which a shallow model feels. So
# does a deeper one on a GPU, or where the activations are large beside the time to compile. Up to
# these depths the loop is unrolled; past them, compile time is that of a single block. With `remat`
# there is little to copy.
_UNROLL_DEPTH = 4
_COSTLY_UNROLL_DEPTH = 24
_LARGE_ACTIVATION = 2**19


def apply_blocks(
    blocks: Any,
    params: Tree,
    x: jax.Array,
    *,
    cache: Any = None,
    remat: bool = False,
    key: jax.Array | None = None,
    probe: Probe = NO_PROBE,
    per_layer: Mapping[str, Tree] | None = None,
    **context: Any,
) -> Any:
    """Pass x through blocks, in a compiled loop wherever they repeat.

    Args:
        blocks: a part for each layer, or one for all of them.
        params: from `init_blocks`, or a list with each layer's. Fully sharded ones are gathered
            a layer at a time.
        x: the residual stream [batch, time, width].
        cache: from `init_blocks_cache`. A real token that does not fit in it gives NaN.
        remat: keep only each block's input for the backward pass, and compute the block again.
        key: split into one for each layer.
        probe: gets each layer's points under `blocks/N`, and its `blocks/N/output`.
        per_layer: keywords whose values are stacked over depth, for the blocks that name them.
        **context: `mask`, `segment_ids`, `positions` (by default counted from those and the cache),
            and any keywords of your own, for the blocks that declare them. `precision` and
            `implementation` are set in every nested part that has those fields.

    Returns:
        The last block's output; with a cache, also the new cache.

    >>> from nnjax.layers import FeedForward, init_blocks
    >>> blocks = [FeedForward(8, 32)] * 6
    >>> apply_blocks(blocks, init_blocks(blocks, jax.random.key(0)), jnp.ones((2, 5, 8))).shape
    (2, 5, 8)
    """
    blocks = _each_layer(blocks, params)
    weights = _Weights.of(blocks, read_layer_by_layer(params))
    settings = {name: context.pop(name) for name in parts.RUN_SETTINGS if name in context}
    running = {block: parts.with_run_settings(block, **settings) for block in set(blocks)}
    context = _with_positions(context, x, cache)
    inputs = dict(per_layer or {}), None if key is None else jax.random.split(key, len(blocks))

    # A block's share of the cache is in `stacks[stack]`, at `index`.
    places = [(0, 0)] * len(blocks) if cache is None else caches.places_of(cache)
    stacks: tuple[Tree, ...] = (None,) if cache is None else caches.stacks_of(cache)
    if len(places) != len(blocks):
        raise InputError(
            f"The cache has {len(places)} layers and the model has {len(blocks)}; "
            "make it with this model's init_cache."
        )

    # Layers of one kind are traced once.
    alike = treats_layers_alike(probe)
    kinds = [(block, None if alike else n) for n, block in enumerate(blocks)]
    layers: dict[Any, Callable[..., Any]] = {}
    for n, kind in enumerate(kinds):
        if kind not in layers:
            layer: Any = partial(_layer, running[blocks[n]], f"blocks/{n}", cache, probe, context)
            layer = jax.checkpoint(layer) if remat else layer
            layers[kind] = jax.jit(layer) if alike else layer

    def through(
        first: int, carry: tuple[jax.Array, Any], period: Sequence[Any]
    ) -> tuple[tuple[jax.Array, Any], list[Any]]:
        """Neighbouring layers from `first`, each given its parameters, cache index and inputs."""
        x, stacks = carry
        stacks = list(stacks)
        reached = []
        for n, (taken, *others) in enumerate(period, first):
            stack = places[n][0]
            own = weights.complete(n, taken)
            x, stacks[stack], points = layers[kinds[n]](x, stacks[stack], own, *others)
            reached.append(points)
        return (x, tuple(stacks)), reached

    target = current_target()
    is_large = target.platform == "cpu" and isinstance(x.size, int) and x.size >= _LARGE_ACTIVATION
    most = _COSTLY_UNROLL_DEPTH if (target.is_gpu or is_large) and not remat else _UNROLL_DEPTH
    loopable = [(kinds[n], weights.places[n][0], places[n][0]) for n in range(len(blocks))]
    for span in _spans(loopable):
        arguments = [
            (weights.take(own), _indices(places, own), _take(inputs, own)) for own in span.layers
        ]
        body = partial(through, span.start)
        if span.repeats == 1:
            (x, stacks), reached = body((x, stacks), arguments)
        else:
            unroll = cache is None and len(blocks) <= most
            (x, stacks), reached = jax.lax.scan(body, (x, stacks), arguments, unroll=unroll)
        _report(probe, span, reached)

    if cache is None:
        return x
    mask = context.get("mask")
    overflows = (context["positions"] >= cache.capacity) & (True if mask is None else mask)
    cache = replace(cache, lengths=lengths_after(cache, x.shape[1], mask))
    return jnp.where(overflows[..., None], jnp.nan, x), caches.with_stacks(cache, stacks)


def _layer(
    block: Any,
    name: str,
    cache: Any,
    outer: Probe,
    context: dict[str, Any],
    x: jax.Array,
    stack: Tree,
    params: Tree,
    index: Any,
    inputs: tuple[dict[str, Tree], jax.Array | None],
) -> tuple[jax.Array, Tree, Any]:
    """One block. What its probe saw is returned, since it may have to leave a loop."""
    probe = outer if outer.reached is None else replace(outer, reached=OrderedDict())
    per_layer, key = inputs
    named = {word: value for word, value in per_layer.items() if parts.names(block.apply, word)}
    context = context | named

    own = None
    if cache is not None and parts.mixes_time(block, mixer=True):
        start = None
        if not parts.rewinds(block, mixer=True):
            start = block.init_cache(len(x), cache.capacity, x.dtype)
        own = caches.read_layer(stack, index, cache, start)
    params = gather_layer(params)
    x = split_along(x, None)
    y = parts.apply_part(
        block, params, x, name=name, mixer=True, cache=own, key=key, probe=probe, **context
    )
    if own is not None:
        y, own = y
        stack = caches.write_layer(stack, index, cache, own, context.get("mask"))

    y = probe(f"{name}/output", parts.same_shape(y, x, name, block).astype(x.dtype))
    y = split_along(y, None)  # the residual stream is whole on each device of a model axis
    prefix = f"{probe.prefix}{name}/"
    points = probe.reached.items() if probe.reached else ()
    return y, stack, OrderedDict((point.removeprefix(prefix), value) for point, value in points)


class _Span(NamedTuple):
    """`period` neighbouring layers from `start`, which come `repeats` times in a row."""

    start: int
    period: int
    repeats: int

    @property
    def layers(self) -> list[range]:
        """For each place in the period, the layers that have it."""
        stop = self.start + self.period * self.repeats
        return [range(self.start + n, stop, self.period) for n in range(self.period)]


def _spans(kinds: list[Any]) -> Iterator[_Span]:
    """Cover the layers, each time with the repetition that reaches furthest."""
    start = 0
    while start < len(kinds):
        best = _Span(start, 1, 1)
        rest = kinds[start:]
        for period in range(1, len(rest) // 2 + 1):
            repeats = 1
            while rest[repeats * period :][:period] == rest[:period]:
                repeats += 1
            if repeats > 1 and period * repeats > best.period * best.repeats:
                best = _Span(start, period, repeats)
        yield best
        start += best.period * best.repeats


@dataclass(frozen=True)
class _Weights:
    """The trees that hold the blocks' parameters, and where each layer's are."""

    trees: Sequence[Tree]
    places: Sequence[tuple[int, int | None]]

    @classmethod
    def of(cls, blocks: tuple[Any, ...], params: Tree) -> "_Weights":
        if isinstance(params, list):
            if len(params) != len(blocks):
                raise InputError(f"There are {len(blocks)} blocks and {len(params)} in the list.")
            return cls(params, [(n, None) for n in range(len(blocks))])
        places = parameter_places(blocks)
        depths = {stack: index + 1 for stack, index in places}
        names = [stack_name(places, stack) for stack in depths]
        trees = [params[name] if name else params for name in names]
        for tree, depth in zip(trees, depths.values(), strict=True):
            if any(leaf.shape[:1] != (depth,) for leaf in jax.tree.leaves(tree)):
                raise InputError(
                    f"Each leaf of these blocks' parameters needs their {depth} layers on axis 0. "
                    "Make them with this model's init."
                )
        return cls(trees, places)

    def take(self, layers: range) -> Tree:
        """What a loop is given of the parameters of one layer, or of several of one kind.

        A loop would copy each layer out of a stack, so of a packed stack it gets only the indices.
        """
        stack, first = self.places[layers[0]]
        _, last = self.places[layers[-1]]
        if first is None or last is None:
            return self.trees[stack], None
        step = (last - first) // max(len(layers) - 1, 1)
        tree = jax.tree.map(
            lambda node: None if _is_packed(node) else node, self.trees[stack], is_leaf=_is_packed
        )
        has_packed = any(map(_is_packed, jax.tree.leaves(self.trees[stack], is_leaf=_is_packed)))
        indices = _indices(self.places, layers) if has_packed else None
        return _take(tree, range(first, last + 1, step or 1)), indices

    def complete(self, layer: int, taken: Tree) -> Tree:
        """The parameters of a layer of this one's kind, from its part of what `take` gave."""
        tree, index = taken
        if index is None:
            return tree

        def put_back(whole: Any, own: Any) -> Any:
            return replace(whole, layer=index) if _is_packed(whole) else own

        return jax.tree.map(put_back, self.trees[self.places[layer][0]], tree, is_leaf=_is_packed)


def _is_packed(node: Any) -> bool:
    return isinstance(node, Packed)


def _take(stacked: Tree, indices: range) -> Tree:
    """One entry of each leaf, or several along its first axis."""

    def take(leaf: jax.Array) -> jax.Array:
        if len(indices) == 1:
            return leaf[indices[0]]
        if len(indices) == len(leaf):
            return leaf
        return jax.lax.slice_in_dim(leaf, indices[0], indices[-1] + 1, indices.step)

    return jax.tree.map(take, stacked)


def _indices(places: Sequence[Any], layers: range) -> Any:
    first, last = places[layers[0]][1], places[layers[-1]][1]
    if len(layers) == 1:
        return first
    return first + (last - first) // (len(layers) - 1) * jnp.arange(len(layers))


def _report(probe: Probe, span: _Span, reached: list[Any]) -> None:
    """Give the probe each layer's points, under that layer's number."""
    if probe.reached is None:
        return
    for offset in range(span.period * span.repeats):
        repeat, place = divmod(offset, span.period)
        for point, value in reached[place].items():
            own = value if span.repeats == 1 else _take(value, range(repeat, repeat + 1))
            probe.reached[f"{probe.prefix}blocks/{span.start + offset}/{point}"] = own


def _each_layer(blocks: Any, params: Tree) -> tuple[Any, ...]:
    if isinstance(blocks, Sequence):
        return tuple(blocks)
    return (blocks,) * len(params if isinstance(params, list) else jax.tree.leaves(params)[0])


def _with_positions(context: dict[str, Any], x: jax.Array, cache: Any) -> dict[str, Any]:
    """Each document also gets an id that no other in its row has."""
    mask, ids, positions = map(context.get, ("mask", "segment_ids", "positions"))
    mask = None if mask is None else jnp.asarray(mask, bool)
    if positions is None and x.ndim > 1:
        positions = token_positions(x.shape[:2], mask, ids, cache)
    if ids is not None:
        ids = jnp.cumsum(document_starts(jnp.asarray(ids)), axis=1)
    return context | {"mask": mask, "segment_ids": ids, "positions": positions}
