"""A weight matrix stored for inference: in fewer bits, and in the order in which it is read."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

WIDTHS = ("f32", "bf16", "int8")
GROUP = 64  # inputs that share a scale
_AT_ONCE = 1 << 18  # weights, so that packing works in the cache and adds little memory


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Stands in for a float32 matrix in `ops.linear`, and its `T` for a table in `ops.embed`.

    Inputs are padded to whole groups, and outputs to whole panels. A bfloat16 is kept as its bits,
    because XLA on a CPU widens a whole bfloat16 array to read any part of it.
    """

    values: Any  # [panels, inputs / step, panel, step], in float32, bfloat16 or int8
    scales: Any  # for int8, [panels, inputs / GROUP, panel] in bfloat16; else None
    inputs: int = field(metadata={"static": True})
    outputs: int = field(metadata={"static": True})
    transposed: bool = field(default=False, metadata={"static": True})
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, int]:
        return (self.outputs, self.inputs) if self.transposed else (self.inputs, self.outputs)

    @property
    def T(self) -> Self:
        return replace(self, transposed=not self.transposed)

    def unpack(self) -> jax.Array:
        """The matrix, as it was rounded."""
        panels, _, panel, _ = self.values.shape
        grouped = _widen(self.values).transpose(1, 3, 0, 2).reshape(-1, GROUP, panels * panel)
        if self.scales is not None:
            grouped *= _widen(self.scales).swapaxes(0, 1).reshape(-1, 1, panels * panel)
        matrix = grouped.reshape(-1, panels * panel)[: self.inputs, : self.outputs]
        return matrix.T if self.transposed else matrix

    def columns(self, ids: jax.Array) -> jax.Array:
        """The weights of some outputs, [..., inputs]. An id past the last gives NaN."""
        panel, lane = jnp.divmod(ids, self.values.shape[2])
        grouped = _widen(self.values[panel, :, lane]).reshape(*ids.shape, -1, GROUP)
        if self.scales is not None:
            grouped *= _widen(self.scales[panel, :, lane])[..., None]
        found = grouped.reshape(*ids.shape, -1)[..., : self.inputs]
        return jnp.where(ids[..., None] < self.outputs, found, jnp.nan)


def pack(
    matrix: np.ndarray, width: str, panel: int | None = None, empty: Callable[..., Any] = np.empty
) -> Packed:
    """Pack [inputs, outputs] on the host, for a native kernel with this `panel` or else for XLA.

    int8 maps the largest magnitude of each output's group of inputs to 127.
    """
    (inputs, outputs), step = matrix.shape, 2 if panel and width != "f32" else 1
    panel = panel or outputs
    panels, groups = -(-outputs // panel), -(-inputs // GROUP)
    dtype = {"f32": np.float32, "bf16": np.uint16, "int8": np.int8}[width]
    values = empty((panels, groups * GROUP // step, panel, step), dtype)
    scales = empty((panels, groups, panel), np.uint16) if width == "int8" else None

    count = -(-_AT_ONCE // (panel * inputs))
    for first in range(0, panels, count):
        these = slice(first, first + count)
        part = np.zeros((groups * GROUP, len(values[these]) * panel), np.float32)
        real = matrix[:, first * panel : (first + count) * panel]
        part[:inputs, : real.shape[1]] = real
        if scales is not None:
            part, bits = _quantize(part.reshape(groups, GROUP, -1))
            scales[these] = bits.reshape(groups, -1, panel).swapaxes(0, 1)
        elif width == "bf16":
            part = part.astype(jnp.bfloat16).view(np.uint16)
        part = part.reshape(groups * GROUP // step, step, -1, panel)
        for n in range(step):
            values[these, ..., n] = part[:, n].swapaxes(0, 1)
    return Packed(values, scales, inputs, outputs)


def _quantize(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Integers, and the bits of their scales. A weight that is not finite spoils its scale."""
    exact = np.maximum(np.abs(groups).max(axis=1, keepdims=True) / 127, np.float32(1e-30))
    with np.errstate(invalid="ignore"):
        scales = (exact * np.float32(1 + 2**-8)).astype(jnp.bfloat16)  # never rounded down
        return np.rint(groups / scales.astype(np.float32)).astype(np.int8), scales.view(np.uint16)


def _widen(stored: jax.Array) -> jax.Array:
    if stored.dtype == jnp.uint16:
        return jax.lax.bitcast_convert_type(stored.astype(jnp.uint32) << 16, jnp.float32)
    return jnp.asarray(stored, jnp.float32)
