"""A weight matrix stored for inference: in fewer bits, and in the order in which it is read."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.native.inference import Layout
from nnjax.ops import int4

_DTYPES: dict[str, Any] = {"f32": np.float32, "bf16": np.uint16, "int8": np.int8, "int4": np.uint8}
WEIGHT_FORMATS = tuple(_DTYPES)
GROUP = 64  # inputs that share an int8 scale
_AT_ONCE = 1 << 18  # weights, so that packing works in the cache and adds little memory


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Stands in for a float32 matrix in `ops.linear`, and its `T` for a table in `ops.embed`.

    Inputs are padded to whole groups, and outputs to whole panels. A bfloat16 is kept as its bits,
    because XLA on a CPU widens a whole bfloat16 array to read any part of it. In int4, the low
    halves of `step` bytes are the weights of `step` inputs, and the high halves those of the next.

    The inputs in `repeated` come again as one more group, whose weights are what rounding took from
    theirs. That doubles their precision. int4 has none.

    With a `layer`, `values` and `scales` have one more axis first, and it stands for that entry.
    The native kernel reads it in place, so that a compiled loop over layers copies no weight.
    """

    values: Any  # [panels, inputs / step, panel, step]; in int4, half as long on axis 1
    scales: Any  # for int8 and int4, [panels, groups, panel] in bfloat16; else None
    repeated: Any  # [GROUP] or None
    inputs: int = field(metadata={"static": True})
    outputs: int = field(metadata={"static": True})
    transposed: bool = field(default=False, metadata={"static": True})
    threads: int = field(default=0, metadata={"static": True})  # of the native kernel; 0 for XLA
    layer: Any = None
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, int]:
        return (self.outputs, self.inputs) if self.transposed else (self.inputs, self.outputs)

    @property
    def T(self) -> Self:
        return replace(self, transposed=not self.transposed)

    def unpack(self) -> jax.Array:
        """The matrix, as it was rounded."""
        if self.layer is not None:
            values, scales = jax.tree.map(lambda x: x[self.layer], (self.values, self.scales))
            return replace(self, values=values, scales=scales, layer=None).unpack()
        panels, _, panel, _ = self.values.shape
        stored = _numbers(self.values).transpose(1, 3, 0, 2).reshape(-1, panels * panel)
        if self.scales is not None:
            scales = _widen(self.scales).swapaxes(0, 1).reshape(-1, 1, panels * panel)
            groups = stored.reshape(len(scales), -1, panels * panel)
            stored = (groups * scales).reshape(stored.shape)
        matrix = stored[: self.inputs]
        if self.repeated is not None:
            matrix = matrix.at[self.repeated].add(stored[-GROUP:])
        matrix = matrix[:, : self.outputs]
        return matrix.T if self.transposed else matrix

    def columns(self, ids: jax.Array) -> jax.Array:
        """The weights of some outputs, [..., inputs]. An id past the last gives NaN."""
        panel, lane = jnp.divmod(ids, self.values.shape[2])
        stored = _numbers(self.values[panel, :, lane]).reshape(*ids.shape, -1)
        if self.scales is not None:
            scales = _widen(self.scales[panel, :, lane])[..., None]
            stored = (stored.reshape(*scales.shape[:-1], -1) * scales).reshape(stored.shape)
        found = stored[..., : self.inputs]
        if self.repeated is not None:
            found = found.at[..., self.repeated].add(stored[..., -GROUP:])
        return jnp.where(ids[..., None] < self.outputs, found, jnp.nan)

    def spread(self, x: jax.Array) -> jax.Array:
        """Rows [..., inputs] with a feature for each input that is stored."""
        if self.repeated is None:
            return x
        padding = jnp.zeros((*x.shape[:-1], -self.inputs % GROUP), x.dtype)
        return jnp.concatenate([x, padding, x[..., self.repeated]], axis=-1)


def pack(
    matrix: np.ndarray,
    weight_format: str,
    layout: Layout | None = None,
    *,
    repeated: np.ndarray | None = None,
    empty: Callable[..., Any] = np.empty,
) -> Packed:
    """Pack [inputs, outputs] on the host, in a native kernel's `layout` or else for XLA."""
    inputs, outputs = matrix.shape
    panel, step = outputs, 1
    if layout:
        together = {"f32": 1, "bf16": 2, "int8": layout.int8_step, "int4": 4}
        panel, step = layout.panel, together[weight_format]
    panels = math.ceil(outputs / panel)
    padded = GROUP * math.ceil(inputs / GROUP) + (0 if repeated is None else GROUP)
    dtype = _DTYPES[weight_format]
    in_a_byte = 2 if weight_format == "int4" else 1
    values = empty((panels, padded // step // in_a_byte, panel, step), dtype)
    group = {"int8": GROUP, "int4": int4.GROUP}.get(weight_format)
    scales = empty((panels, padded // group, panel), np.uint16) if group else None

    count = math.ceil(_AT_ONCE / (panel * inputs))
    for first in range(0, panels, count):
        these = slice(first, first + count)
        part = np.zeros((padded, len(values[these]) * panel), np.float32)
        real = matrix[:, first * panel : (first + count) * panel]
        part[:inputs, : real.shape[1]] = real
        if repeated is not None:
            kept, steps = _round(part, weight_format)
            part[-GROUP:] = part[repeated] - kept[repeated] * steps[repeated // GROUP].astype("f4")
        kept, steps = _round(part, weight_format)
        if scales is not None:
            scales[these] = steps.view(np.uint16).reshape(len(steps), -1, panel).swapaxes(0, 1)
        kept = kept.view(dtype).reshape(padded // step, step, -1, panel)
        if weight_format == "int4":
            kept = kept[::2] | kept[1::2] << 4
        for n in range(step):
            values[these, ..., n] = kept[:, n].swapaxes(0, 1)
    return Packed(values, scales, repeated, inputs, outputs)


def _round(part: np.ndarray, weight_format: str) -> tuple[np.ndarray, np.ndarray]:
    """The stored numbers, and each group's scale. int8 maps a group's largest magnitude to 127."""
    if weight_format == "int4":
        with np.errstate(invalid="ignore"):
            whole, scales = int4.round_groups(part.reshape(-1, int4.GROUP, part.shape[1]))
        return whole.reshape(part.shape), scales[:, 0]
    groups = part.reshape(-1, GROUP, part.shape[1])
    if weight_format != "int8":
        stored = part.astype(np.float32 if weight_format == "f32" else jnp.bfloat16)
        return stored, np.ones((len(groups), 1))
    exact = np.maximum(np.abs(groups).max(axis=1) / 127, np.float32(1e-30))
    with np.errstate(invalid="ignore"):  # a weight that is not finite spoils its scale
        scales = (exact * np.float32(1 + 2**-8)).astype(jnp.bfloat16)  # never rounded down
        whole = np.rint(groups / scales.astype(np.float32)[:, None]).astype(np.int8)
    return whole.reshape(part.shape), scales


def _numbers(values: jax.Array) -> jax.Array:
    """In float32, before their scales, with the inputs of a step in order on the last axis."""
    if values.dtype == jnp.uint8:
        return jnp.concatenate([values & 15, values >> 4], axis=-1).astype(jnp.float32) - 8
    return _widen(values)


def _widen(stored: jax.Array) -> jax.Array:
    if stored.dtype == jnp.uint16:
        return jax.lax.bitcast_convert_type(stored.astype(jnp.uint32) << 16, jnp.float32)
    return jnp.asarray(stored, jnp.float32)
