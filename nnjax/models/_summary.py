"""A table of a model's parameters."""

from dataclasses import dataclass

import jax

from nnjax._printable import printable
from nnjax._tree import Tree, named_leaves, parameter_shapes
from nnjax.telemetry.counts import format_bytes


@dataclass(frozen=True, repr=False)
class Summary:
    """Prints as a table. `leaves` has each one's shape and dtype, by name."""

    leaves: dict[str, jax.ShapeDtypeStruct]

    @property
    def parameters(self) -> int:
        return sum(leaf.size for leaf in self.leaves.values())

    @property
    def bytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in self.leaves.values())

    def _rows(self) -> list[tuple[str, ...]]:
        total = self.parameters
        rows: list[tuple[str, ...]] = []
        for name, leaf in self.leaves.items():
            kind = f"{leaf.dtype}{list(leaf.shape)}"
            share = leaf.size / max(total, 1)
            rows.append((printable(name), kind, f"{leaf.size:,}", f"{share:.1%}"))
        last = "total", format_bytes(self.bytes), f"{total:,}", ""
        return [("leaf", "shape", "parameters", "share"), *rows, last]

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligned = [str.ljust, str.ljust, str.rjust, str.rjust]
        lines = (zip(aligned, row, widths, strict=True) for row in rows)
        return "\n".join(
            "  ".join(align(cell, width) for align, cell, width in line).rstrip() for line in lines
        )


def summary(model: Tree) -> Summary:
    """A table of parameters. Nothing is computed or read back.

    Args:
        model: a model, a part, or any tree of arrays.

    Returns:
        An object that prints as the table, in a terminal or a notebook.

    >>> from nnjax.layers import Linear
    >>> summary(Linear(3, 2))
    leaf    shape          parameters  share
    bias    float32[2]              2  25.0%
    kernel  float32[3, 2]           6  75.0%
    total   32 B                    8
    """
    if hasattr(model, "init"):
        return Summary(named_leaves(parameter_shapes(model)))
    leaves = named_leaves(model).items()
    return Summary({name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in leaves})
