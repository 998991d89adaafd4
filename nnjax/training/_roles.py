"""What each leaf of a model's parameters is, in the conventions of the JAX libraries.

Blocks may be stacked, so rank alone does not tell: a stack of biases is a matrix. Flax and nnjax
name a leaf `kernel` or `embedding`. Equinox names it `weight`, in a module whose class says more.
"""

import re
from enum import Enum, auto
from functools import partial
from typing import Any

import jax
import numpy as np

from nnjax._tree import Tree, key_name

_FLAX_NAMES = ("kernel", "embedding")
_WEIGHT = re.compile(r"weight(_\w+)?|w|embeddings")  # Equinox's and Haiku's names
_VECTOR = re.compile(r"norm|bias|scale|offset|(^|[/_])(ln|b|gamma|beta|gain)([/_\d]|$)")
_TABLE = re.compile(r"embed|(^|/)(wte|wpe)(/|$)")


class Role(Enum):
    KERNEL = auto()  # [..., inputs, outputs]
    OUTPUTS_FIRST = auto()  # [outputs, inputs, ...], as in Equinox and PyTorch
    EMBEDDING = auto()
    HEAD = auto()
    OTHER = auto()  # biases, norms, and whatever has no known name


def leaf_roles(params: Tree) -> Tree:
    """A `Role` for each leaf. In a tree with none of the known names, rank decides."""
    named = jax.tree_util.tree_map_with_path(partial(_role, params, any_name=False), params)
    if any(role is not Role.OTHER for role in jax.tree.leaves(named)):
        return named
    return jax.tree_util.tree_map_with_path(partial(_role, params, any_name=True), params)


def _role(params: Tree, path: tuple[Any, ...], leaf: Any, *, any_name: bool) -> Role:
    names = list(map(key_name, path)) or [""]
    if len(names) > 1 and names[-1] == "value":  # Flax NNX wraps each leaf in a variable
        names.pop()
    if names[-1] in _FLAX_NAMES:
        if names[-1] == "embedding":
            return Role.EMBEDDING
        return Role.HEAD if names[0] == "head" else Role.KERNEL

    owner = _owner_class(params, path)
    words = "/".join([owner, *names[-2:]]).lower()
    if np.ndim(leaf) < 2 or _VECTOR.search(words) or not (any_name or _WEIGHT.fullmatch(names[-1])):
        return Role.OTHER
    if _TABLE.search(words) and not owner.startswith(("Linear", "Conv")):
        return Role.EMBEDDING
    if names[0] in ("head", "lm_head"):
        return Role.HEAD
    stacked = np.ndim(leaf) > 2 and not owner.startswith("Conv")
    return Role.OUTPUTS_FIRST if names[-1].startswith("weight") and not stacked else Role.KERNEL


def _owner_class(params: Tree, path: tuple[Any, ...]) -> str:
    """The name of the class of the node that holds a leaf."""
    node = params
    for entry in path[:-1]:
        children = jax.tree_util.tree_leaves_with_path(
            node, is_leaf=lambda x, top=node: x is not top
        )
        node = next(child for (key,), child in children if key == entry)
    return type(node).__name__
