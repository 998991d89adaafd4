"""The skeleton of every attention kernel here: one warpgroup copies while two compute.

A block of the grid holds 128 positions of some arrays in shared memory, 64 for each computing
warpgroup, and walks over tiles of the others. The copying warpgroup has the copy engine (TMA) fill
a ring of slots ahead of the walk. Each slot has two barriers: `filled`, at which the copies
arrive, and `drained`, at which both computing warpgroups arrive when they are done with it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.launch import Launch, Tiles
from pallas_kernels.spmd import Arrays
from pallas_kernels.visibility import Carry, Walk

Ref = Any
Refs = dict[str, Ref]

ROWS = 64  # of one `wgmma`
COMPUTING = 2
TILE = plgpu.Layout.WGMMA
BY_ROW, BY_COLUMN = TILE.reduce(1), TILE.reduce(0)
# A block has 65,536 registers: 128 threads in each warpgroup, and 240 + 240 + 24 for a thread.
_COMPUTING_REGISTERS, _COPYING_REGISTERS = 240, 24
_SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))


class _Scratch(NamedTuple):
    buffers: Refs  # for the held matrices, [COMPUTING, ROWS, dim]
    arrived: Ref
    slots: Refs  # for the walked arrays, [stages, columns, ...]
    filled: Ref
    drained: Ref


@dataclass(frozen=True)
class Warpgroup:
    """One warpgroup's view of its block."""

    tiles: Tiles
    held: Refs
    walked: Refs
    scratch: _Scratch
    row: jax.Array
    head: jax.Array
    number: jax.Array  # in the block
    start: jax.Array  # the first position that it holds
    walk: Walk
    first_head: jax.Array  # of the `group` of walked heads
    group: int

    def own(self, ref: Ref) -> Ref:
        """Its positions of an array in global memory."""
        return _view(ref, self.row, self.head, pl.Slice(self.start, ROWS))

    def fold(self, visit: Callable[[Refs, jax.Array, Any, bool], Carry], carry: Any) -> Carry:
        """Apply `visit(tiles, start, carry, masked)` to each walked tile.

        `tiles` has that tile of each walked array, and this warpgroup's held matrices.
        """
        scratch, walk = self.scratch, self.walk

        def take(member: Any, step: jax.Array, carry: Carry, masked: bool) -> Carry:
            slot = self._slot(member * walk.steps + step)
            # Hoisted out of the loop, the products' addresses would fill the registers.
            number, slot = jax.lax.optimization_barrier((self.number, slot))
            plgpu.barrier_wait(scratch.filled.at[slot])
            tiles = {name: ref.at[slot] for name, ref in scratch.slots.items()}
            tiles |= {name: ref.at[number] for name, ref in scratch.buffers.items()}
            carry = visit(tiles, walk.tile(step) * self.tiles.columns, carry, masked)
            if any(len(ref.shape) == 1 for ref in tiles.values()):
                plgpu.commit_smem()  # or the next copy could overtake a vector's loads
            plgpu.barrier_arrive(scratch.drained.at[slot])
            return carry

        def add_head(member: Any, carry: Carry) -> Carry:
            return walk.fold(partial(take, member), carry)

        if self.group == 1:
            return add_head(0, carry)
        return jax.lax.fori_loop(0, self.group, add_head, carry)

    def _copy(self) -> None:
        plgpu.set_max_registers(_COPYING_REGISTERS, action="decrease")
        scratch, walk, columns = self.scratch, self.walk, self.tiles.columns
        turns = self.group * walk.steps

        def await_drained(slot: jax.Array) -> None:
            plgpu.barrier_wait(scratch.drained.at[slot])

        @pl.loop(0, turns)
        def _(turn: jax.Array) -> None:
            member, step = jax.lax.div(turn, walk.steps), jax.lax.rem(turn, walk.steps)
            slot, span = self._slot(turn), pl.Slice(walk.tile(step) * columns, columns)
            pl.when(turn >= self.tiles.stages)(partial(await_drained, slot))
            for name, ref in self.walked.items():
                source = _view(ref, self.row, self.first_head + member, span)
                plgpu.copy_gmem_to_smem(
                    source, scratch.slots[name].at[slot], scratch.filled.at[slot]
                )

        # Every phase of a barrier must be awaited before the block ends.
        pl.loop(0, jnp.minimum(turns, self.tiles.stages))(await_drained)

    def _compute(self, compute: Callable[["Warpgroup"], Arrays], outputs: Sequence[Ref]) -> None:
        plgpu.set_max_registers(_COMPUTING_REGISTERS, action="increase")
        arrived = self.scratch.arrived.at[self.number]
        buffers = {name: ref.at[self.number] for name, ref in self.scratch.buffers.items()}
        for name, buffer in buffers.items():
            plgpu.copy_gmem_to_smem(self.own(self.held[name]), buffer, arrived)
        plgpu.barrier_wait(arrived)

        spare = list(buffers.values())  # the results leave through the held matrices' memory
        for result, ref in zip(compute(self), outputs, strict=True):
            if result.ndim == 1:
                self.own(ref)[...] = result
            else:
                buffer = spare.pop()
                buffer[...] = result.astype(ref.dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(buffer, self.own(ref))
        plgpu.wait_smem_to_gmem(0)

    def _slot(self, turn: jax.Array) -> jax.Array:
        return jax.lax.rem(turn, jnp.int32(self.tiles.stages))


def run(
    compute: Callable[..., Arrays],
    launch: Launch,
    walks: jax.Array,
    held: dict[str, jax.Array],
    walked: dict[str, jax.Array],
    outputs: Sequence[Any],
    *,
    reverse: bool = False,
    **static: Any,
) -> Arrays:
    """Store `compute(warpgroup, **static)` for each 64 positions of each head of `held`.

    An array is a matrix [batch, positions, heads, dim] or a vector [batch, heads or 1, positions].
    If `walked` has more heads, each held head walks over all of its group. With `reverse`, the last
    positions start first.
    """
    tiles = launch.tiles
    matrices = {name: array for name, array in held.items() if array.ndim == 4}
    heads, walked_heads = (
        max(array.shape[2] for array in side.values() if array.ndim == 4) for side in (held, walked)
    )

    def kernel(walks: Ref, held: Refs, walked: Refs, *refs: Any) -> None:
        *outputs, scratch = refs
        row, head, index, number = map(jax.lax.axis_index, ("row", "head", "tile", "warpgroup"))
        index = walks.shape[1] - 1 - index if reverse else index
        warpgroup = Warpgroup(
            *(tiles, held, walked, scratch, row, head, number),
            start=(index * COMPUTING + number) * ROWS,
            walk=Walk.read(walks, row, index),
            first_head=jax.lax.div(head * walked_heads, jnp.int32(heads)),
            group=max(walked_heads // heads, 1),
        )
        pl.when(number < COMPUTING)(lambda: warpgroup._compute(partial(compute, **static), outputs))
        pl.when(number == COMPUTING)(warpgroup._copy)

    scratch = _Scratch(
        buffers={name: _buffers(array, COMPUTING, ROWS) for name, array in matrices.items()},
        arrived=plgpu.Barrier(num_arrivals=len(matrices), num_barriers=COMPUTING),
        slots={
            name: _buffers(array, tiles.stages, tiles.columns) for name, array in walked.items()
        },
        filled=plgpu.Barrier(num_arrivals=len(walked), num_barriers=tiles.stages),
        drained=plgpu.Barrier(num_arrivals=COMPUTING, num_barriers=tiles.stages),
    )
    return plgpu.kernel(
        kernel,
        out_type=tuple(jax.ShapeDtypeStruct(out.shape, out.dtype) for out in outputs),
        scratch_types=[scratch],
        grid=(len(walks), heads, walks.shape[1]),
        grid_names=("row", "head", "tile"),
        num_threads=COMPUTING + 1,
        thread_name="warpgroup",
        kernel_name=compute.__name__.lstrip("_"),
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if launch.interpret else None,
    )(walks, held, walked)


def multiply(*terms: tuple[jax.Array, Any, Ref]) -> Arrays:
    """`total + a @ b` for each `(total, a, b)`. All start before any is awaited.

    `b` is in shared memory; `a` is there too, or in registers.
    """
    factors = [(a.astype(b.dtype) if isinstance(a, jax.Array) else a, b) for _, a, b in terms]

    def start(totals: tuple[Ref, ...]) -> None:
        for total, (a, b) in zip(totals, factors, strict=True):
            plgpu.wgmma(total, a, b)

    return pl.run_state(start)(tuple(plgpu.ACC.init(total) for total, _, _ in terms))


def _view(ref: Ref, row: jax.Array, head: jax.Array, span: pl.Slice) -> Ref:
    if len(ref.shape) == 4:
        return ref.at[row, span, head]
    return ref.at[row, head if ref.shape[1] > 1 else 0, span]


def _buffers(array: jax.Array, count: int, positions: int) -> Any:
    if array.ndim == 4:
        return plgpu.SMEM((count, positions, array.shape[3]), array.dtype, transforms=_SWIZZLED)
    return plgpu.SMEM((count, positions), array.dtype)
