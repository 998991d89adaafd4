"""How a model's leaves are made of another framework's tensors, for reading and for writing."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Protocol

import numpy as np

from nnjax._tree import named_leaves, parameter_shapes
from nnjax.errors import CheckpointError, InputError
from nnjax.formats.source import Reader
from nnjax.layers.stacking import parameter_places

_NAME = re.compile(r"(?:encoder/)?(blocks/)?(?:stack_(\d+)/)?(.*)/(\w+)")


@dataclass(frozen=True)
class Leaf:
    """One of a model's arrays, or what one layer and one expert have of a stacked one."""

    module: str  # such as `blocks/attention/qkv`
    role: str  # `kernel`, `bias`, `scale` or `embedding`
    shape: tuple[int, ...]
    layer: int | None = None
    expert: int | None = None


@dataclass(frozen=True)
class Tensor:
    """A stored array. A leaf is what it takes from each of its tensors, side by side.

    It takes `view(array) + offset`, of the transposed array if that is stored so. `view` may only
    slice, split axes and reorder them, since export writes through it.
    """

    name: str
    shape: tuple[int, ...]  # as stored
    transposed: bool = False
    view: Callable[[np.ndarray], np.ndarray] = field(default=lambda array: array, compare=False)
    offset: float = 0

    def seen(self, array: np.ndarray) -> np.ndarray:
        return self.view(array.T if self.transposed else array)


class Stored(Protocol):
    """A tensor in a file, known from the file's header."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def read(self) -> np.ndarray: ...


Sources = Callable[[Leaf], list[Tensor]]
Place = tuple[str, int | None]  # a leaf's name, and an index in it if it is stacked over layers


def leaves_of(model: Any) -> dict[Place, Leaf]:
    """Each layer's share of each leaf. Experts are still on its first axis."""
    body = getattr(model, "encoder", model)
    found: dict[Place, Leaf] = {}
    stacks = [0] * body.depth
    if hasattr(body, "blocks"):
        stacks = [stack for stack, _ in parameter_places(body.blocks)]
    for name, array in named_leaves(parameter_shapes(model)).items():
        match = _NAME.fullmatch(name)
        blocks, stack, module, role = match.groups() if match else (None, None, name, "")
        if not blocks:
            found[name, None] = Leaf(module, role, array.shape)
            continue
        layers = [layer for layer, own in enumerate(stacks) if own == int(stack or 0)]
        for index, layer in enumerate(layers):
            found[name, index] = Leaf(blocks + module, role, array.shape[1:], layer)
    return found


def by_expert(leaf: Leaf) -> Iterator[Leaf]:
    """Each expert's share of a leaf, or else the leaf."""
    if "/experts/" not in leaf.module:
        yield leaf
        return
    for expert in range(leaf.shape[0]):
        yield replace(leaf, shape=leaf.shape[1:], expert=expert)


def whole_tensors(names: Iterable[str], leaf: Leaf, model: Any) -> list[Tensor]:
    """In PyTorch's way: kernels are [outputs, inputs]. Three names share queries, keys and values.

    A name may hold `{layer}` and `{expert}`, and gets the ending `.weight` or `.bias`.
    """
    names = list(names)
    widths = [leaf.shape[-1]]
    if len(names) == 3:
        body = getattr(model, "encoder", model)
        kv_heads = getattr(body, "kv_heads", None) or body.heads
        dim = leaf.shape[-1] // (body.heads + 2 * kv_heads)
        widths = [body.heads * dim, kv_heads * dim, kv_heads * dim]
    ending = ".bias" if leaf.role == "bias" else ".weight"
    transposed = leaf.role == "kernel"
    tensors = []
    for name, width in zip(names, widths, strict=True):
        name = name.format(layer=leaf.layer, expert=leaf.expert)
        shape = (*leaf.shape[:-1], width)
        tensors.append(Tensor(name + ending, shape[::-1] if transposed else shape, transposed))
    return tensors


def half_of(tensor: Tensor, *, first: bool) -> Tensor:
    """As one half of the outputs of a kernel that is twice as wide."""
    outputs, inputs = tensor.shape
    half = slice(outputs) if first else slice(outputs, None)
    return replace(tensor, shape=(2 * outputs, inputs), view=lambda kernel: kernel[..., half])


def checked_reader(
    model: Any,
    sources: Sources,
    stored: Mapping[str, Stored],
    name: str,
    fetch: Callable[[Tensor], np.ndarray] | None = None,
    unused: str = "",
) -> Reader:
    """Require exactly the model's tensors, in their shapes, before any is read.

    `fetch` reads a tensor, by default as it is stored. Those that match `unused` may be there too.
    """
    leaves, used = leaves_of(model), set()
    for leaf in leaves.values():
        for tensor in (each for part in by_expert(leaf) for each in sources(part)):
            _check(tensor, stored.get(tensor.name), name)
            used.add(tensor.name)
    if extra := sorted(key for key in stored.keys() - used if not re.fullmatch(unused, key)):
        raise CheckpointError(
            f"{name} holds the tensor {extra[0]!r}, for which its configuration has no place. "
            "Check that both are of one model."
        )

    def assemble(leaf: Leaf, get: Callable[[Tensor], np.ndarray]) -> np.ndarray:
        pieces = []
        for tensor in sources(leaf):
            piece = tensor.seen(get(tensor))
            piece = piece.reshape(*leaf.shape[:-1], -1)
            pieces.append(piece + np.float32(tensor.offset) if tensor.offset else piece)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=-1)

    def read(name: str, index: int | None) -> np.ndarray:
        if (name, index) not in leaves:  # all of its layers
            return np.stack([read(*place) for place in leaves if place[0] == name])
        get = cache(fetch or (lambda tensor: stored[tensor.name].read()))
        parts = [assemble(part, get) for part in by_expert(leaves[name, index])]
        return np.stack(parts) if "/experts/" in name else parts[0]

    return read


def _check(tensor: Tensor, stored: Stored | None, source: str) -> None:
    if stored is None:
        problem = "is missing"
    elif stored.shape != tensor.shape:
        problem = f"is {list(stored.shape)}, where its configuration implies {list(tensor.shape)}"
    else:
        return
    raise CheckpointError(
        f"{source}: the tensor {tensor.name!r} {problem}. Check the model's files."
    )


def scatter(value: np.ndarray, tensors: list[Tensor], into: dict[str, np.ndarray]) -> None:
    """Write a leaf into its tensors. What no leaf fills of one is zero."""
    start = 0
    rows = math.prod(value.shape[:-1])
    for tensor in tensors:
        if tensor.name not in into:
            into[tensor.name] = np.zeros(tensor.shape, np.float32)
        view = tensor.seen(into[tensor.name])
        end = start + view.size // rows
        view[...] = value[..., start:end].reshape(view.shape)
        view -= tensor.offset
        start = end


def finite_in(
    dtype: str, values: Iterable[tuple[Leaf, np.ndarray]]
) -> Iterator[tuple[Leaf, np.ndarray]]:
    """The same leaves, unless one is too large for a float type."""
    for leaf, value in values:
        with np.errstate(over="ignore"):
            extremes = np.array([value.min(), value.max()], np.float32).astype(dtype)
        if not np.isfinite(extremes).all():
            raise InputError(
                f"The leaf '{leaf.module}/{leaf.role}' is not finite in {dtype}. "
                "Try --dtype float32."
            )
        yield leaf, value


def tensors_of(
    values: Iterable[tuple[Leaf, np.ndarray]], sources: Sources
) -> Iterator[tuple[str, np.ndarray]]:
    """Every tensor, in float32. Leaves must come by layer, so that one layer at a time is held."""
    held: dict[str, np.ndarray] = {}
    group: object = None
    for leaf, value in values:
        own = leaf.module if leaf.layer is None else leaf.layer
        if own != group:
            yield from held.items()
            held, group = {}, own
        for part in by_expert(leaf):
            scatter(value if part.expert is None else value[part.expert], sources(part), held)
    yield from held.items()
