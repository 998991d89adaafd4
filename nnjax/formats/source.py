"""A model that has been recognised and checked, but whose weights have not been read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nnjax._tree import Tree, map_named, parameter_shapes
from nnjax.data import Tokenizer
from nnjax.errors import CheckpointError

# (name, layer) -> a float32 leaf, or one layer of a leaf under `blocks`
Reader = Callable[[str, int | None], np.ndarray]


@dataclass(frozen=True)
class Loaded:
    """A source's content, on the host. `state` is what `fit(resume=...)` takes."""

    model: Any
    params: Tree = field(repr=False)
    tokenizer: Tokenizer | None = field(default=None, repr=False)
    state: Tree = field(default=None, repr=False)
    metadata: dict[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class ForeignModel:
    """`open` gives a reader of one leaf at a time, so that no second copy of a model is needed."""

    name: str
    format: str
    model: Any
    file_bytes: int | None  # unknown for a model that has not been downloaded
    open: Callable[[], Reader]
    tokenizer: Callable[[], Tokenizer | None] = lambda: None
    metadata: dict[str, Any] = field(default_factory=dict)
    files: Callable[[], list[Path]] = list  # all that its weights depend on, if that is known

    def reader(self) -> Reader:
        """One that refuses weights that are not finite."""
        return partial(self._checked, self.open())

    def load(self) -> Loaded:
        """Everything, with blocks stacked."""
        read, tokenizer = self.reader(), self.tokenizer()

        def whole(name: str, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
            if not name.startswith("blocks/"):
                return read(name, None)
            stack = np.empty(leaf.shape, np.float32)
            for layer in range(len(stack)):
                stack[layer] = read(name, layer)
            return stack

        params = map_named(whole, parameter_shapes(self.model))
        return Loaded(self.model, params, tokenizer, metadata=self.metadata)

    def _checked(self, read: Reader, name: str, layer: int | None) -> np.ndarray:
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                leaf = np.asarray(read(name, layer), np.float32)
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.name}: {error.strerror or error}.") from None
        if not (np.isfinite(leaf.min()) and np.isfinite(leaf.max())):
            where = "" if layer is None else f" of layer {layer}"
            raise CheckpointError(
                f"{self.name}: the leaf {name!r}{where} holds NaN or infinity in float32. "
                "Fetch the file again, or use an earlier checkpoint."
            )
        return leaf
