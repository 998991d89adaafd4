"""How the parameters and the caches of a list of blocks are stored.

Blocks whose parameters have equal shapes share one tree, stacked over their layers on axis 0. If
there are several shapes, the trees are `stack_0`, `stack_1` and so on, in order of appearance.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnjax._tree import Tree, parameter_shapes
from nnjax.layers.cache import Place, join_layers
from nnjax.layers.parts import init_part_cache


def init_blocks(blocks: Sequence[Any], key: jax.Array) -> Tree:
    """Fresh parameters for `apply_blocks`.

    Args:
        blocks: a part for each layer.
        key: it is split into one for each.

    Returns:
        Their parameters, stacked over the layers on axis 0. If the blocks have several shapes, a
        dict with such a stack for each: `stack_0`, `stack_1` and so on.

    >>> from nnjax.layers import Linear
    >>> init_blocks([Linear(4, 4)] * 3, jax.random.key(0))["kernel"].shape
    (3, 4, 4)
    """
    blocks = tuple(blocks)
    keys = jax.random.split(key, len(blocks))
    places = parameter_places(blocks)

    def init_stack(stack: int) -> Tree:
        layers = [n for n, place in enumerate(places) if place[0] == stack]
        by_block: dict[Any, list[int]] = {}
        for n in layers:
            by_block.setdefault(blocks[n], []).append(n)
        if len(by_block) == 1 and len(layers) == len(blocks):
            return jax.vmap(blocks[0].init)(keys)
        made = [jax.vmap(block.init)(keys[np.array(own)]) for block, own in by_block.items()]
        order = np.argsort(np.concatenate(list(by_block.values())))
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[order], *made)

    stacks = {stack_name(places, stack): init_stack(stack) for stack in range(max(places)[0] + 1)}
    return stacks.get("", stacks)


def init_blocks_cache(
    blocks: Sequence[Any], batch: int, capacity: int, dtype: DTypeLike, *, stacked: bool = True
) -> Any:
    """An empty cache for `apply_blocks`.

    Args:
        blocks: a part for each layer.
        batch, capacity: its rows, and the tokens that each holds.
        dtype: of the keys and values.
        stacked: False goes with parameters that are a list, one entry a layer. That compiles slower
            and decodes faster, since a loop over a stack copies each layer's weights out of it.

    Returns:
        A pytree, which for stock blocks is a `KVCache`.

    >>> from nnjax.layers import SelfAttention
    >>> init_blocks_cache([SelfAttention(8, 2, causal=True)] * 3, 1, 16, "float32").capacity
    16
    """
    made: dict[Any, Tree] = {}
    for n, block in enumerate(blocks):
        if block not in made:
            name = f"blocks/{n}"
            made[block] = init_part_cache(block, batch, capacity, dtype, name=name, mixer=True)
    layers = [made[block] for block in blocks]
    kinds: Iterable[Hashable] = map(_outline, layers) if stacked else range(len(layers))
    return join_layers(layers, _places(kinds), batch, capacity)


@lru_cache
def parameter_places(blocks: tuple[Any, ...]) -> tuple[Place, ...]:
    """For each layer, the stack that has its parameters and its index there."""
    if len(set(blocks)) == 1:
        return _places(blocks)
    outlines = {block: _outline(parameter_shapes(block)) for block in set(blocks)}
    return _places(outlines[block] for block in blocks)


def stack_name(places: Sequence[Place], stack: int) -> str:
    """Its key in the parameters. A lone stack has none."""
    return f"stack_{stack}" if max(places)[0] else ""


def _places(kinds: Iterable[Hashable]) -> tuple[Place, ...]:
    counts: Counter[Hashable] = Counter()
    places = []
    for kind in kinds:
        counts[kind] += 1
        places.append((list(counts).index(kind), counts[kind] - 1))
    return tuple(places)


def _outline(tree: Tree) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
