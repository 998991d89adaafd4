"""A kernel's operations on Mosaic GPU, with one warpgroup and the `mma` instruction.

Mosaic masks no load, so arrays are padded to whole tiles, and it wants to be told how a tile is
spread over the warpgroup's 128 threads.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.launch import Launch, Tiles
from pallas_kernels.mosaic._below_pallas import as_left_factor, finish_loads
from pallas_kernels.mosaic.tilings import HOPPER_WARPS
from pallas_kernels.program import ROWS, Factor, Fold, Named, Program, Ref, View, tile
from pallas_kernels.scores import ELEMENTWISE
from pallas_kernels.spmd import Arrays
from pallas_kernels.visibility import Walk

PRIMITIVES = ELEMENTWISE  # that a mask or score function may apply
PRODUCT_ROWS = 64  # 16 for each warp
SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))


def program_for(tiles: Tiles) -> type[Program]:
    """Hopper's own pipeline is asked for by its number of warps."""
    from pallas_kernels.mosaic.hopper import HopperProgram

    return HopperProgram if tiles.warps == HOPPER_WARPS else MosaicProgram


@dataclass(frozen=True)
class MosaicProgram(Program):
    """`row_length` is that of the first input, which decides how wide an aligned load can be."""

    row_length: int
    SIMULATED_ON_THE_HOST = True
    THREADS: ClassVar[dict[str, Any]] = {}  # a single warpgroup needs no name

    @classmethod
    def call(
        cls,
        kernel: Callable[..., None],
        launch: Launch,
        grid: tuple[int, ...],
        *outputs: Any,
        **static: Any,
    ) -> Callable[..., Arrays]:
        names = [f"axis{n}" for n in range(len(grid))]

        def body(*refs: Ref) -> None:
            index = tuple(map(jax.lax.axis_index, names))
            kernel(cls(launch, index, jax.tree.leaves(refs)[0].shape[-1]), *refs, **static)

        return plgpu.kernel(
            body,
            out_type=tuple(jax.ShapeDtypeStruct(out.shape, out.dtype) for out in outputs),
            grid=grid[::-1],
            grid_names=tuple(names[::-1]),
            **cls.THREADS,
            kernel_name=kernel.__name__.lstrip("_"),
            compiler_params=plgpu.CompilerParams(approx_math=True),
            interpret=plgpu.InterpretGPUParams(detect_races=True) if launch.interpret else None,
        )

    @staticmethod
    def fit(x: jax.Array, *sizes: int) -> jax.Array:
        missing = [(0, -extent % size) for extent, size in zip(x.shape, sizes, strict=True)]
        return jnp.pad(x, missing) if any(after for _, after in missing) else x

    @staticmethod
    def by_heads(x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-2], -1)  # `cp.async` wants a tile's two axes to be the last

    def head(self, number: jax.Array, dim: int) -> tuple[Any, ...]:
        return (tile(number, dim),)

    @staticmethod
    def whole(extent: int) -> pl.Slice:
        return pl.Slice(0, extent)

    def ragged(self, index: Any, size: int, extent: int) -> pl.Slice:
        return pl.Slice(jnp.minimum(tile(index, size).start, extent - size), size)

    def load(self, view: View) -> jax.Array:
        return plgpu.load(view.ref.at[view.index], layout=self._layout(), optimized=False)

    def vector(self, view: Any, along: int) -> jax.Array:
        layout = self._layout(along)
        if isinstance(view, View):
            return plgpu.load(view.ref.at[view.index], layout=layout, optimized=False)
        return plgpu.load(view, layout=layout)  # from shared memory

    def store(self, view: View, value: jax.Array) -> None:
        value = value.astype(view.ref.dtype)
        if view.shape == value.shape:
            _write(view.ref.at[view.index], value)
            return

        def first_rows(staged: Ref) -> None:
            _write(staged, value)  # a tile's rows are spread over the warps, and cannot be sliced
            _write(view.ref.at[view.index], staged[: view.shape[0]])

        pl.run_scoped(first_rows, plgpu.SMEM(value.shape, value.dtype))

    def full(self, shape: tuple[int, ...], value: float) -> jax.Array:
        layout = self._layout(None if shape[1:] else ROWS)
        return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)

    def iota(self, shape: tuple[int, ...], along: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, shape, 2 + along, layout=self._layout())

    def first_rows(self, matrix: Factor, count: jax.Array) -> Factor:
        layout = plgpu.Layout.MMA_RHS(matrix.dtype)
        rows = plgpu.broadcasted_iota(jnp.int32, matrix.shape, 0, layout=layout)
        return jnp.where(rows < count, plgpu.load(matrix, layout=layout), 0)

    def multiply(self, *terms: tuple[jax.Array, Factor, Factor]) -> Arrays:
        return tuple(self._mma(*term) for term in terms)

    def pipeline(
        self,
        compute: Callable[[Named, Fold], Sequence[jax.Array]],
        walk: Walk,
        held: dict[str, View],
        walked: Callable[[jax.Array], dict[str, View]],
        outputs: Sequence[View],
    ) -> None:
        def fold(visit: Callable[..., Any], carry: Any) -> Any:
            for start, stop, masked in walk.stretches:
                carry = self._stream(walked, start, stop, partial(visit, masked=masked), carry)
            return carry

        def run(buffers: Named) -> None:
            for name, buffer in buffers.items():
                buffer[...] = self.load(held[name])
            for view, result in zip(outputs, compute(held | buffers, fold), strict=True):
                self.store(view, result)

        # Held matrices wait in shared memory, which leaves the registers to the sums.
        pl.run_scoped(run, {name: shared(x) for name, x in held.items() if x.is_matrix})

    def _stream(
        self, walked: Callable[..., Named], start: Any, stop: Any, visit: Any, carry: Any
    ) -> Any:
        """Pallas fetches the matrices with `cp.async` before Hopper, and from there with TMA."""
        matrices = {name: x for name, x in walked(jnp.int32(0)).items() if x.is_matrix}

        def spec(name: str) -> Any:
            def place(step: jax.Array) -> tuple[Any, ...]:
                return tuple(getattr(i, "start", i) for i in walked(start + step)[name].index)

            index = matrices[name].index
            shape = [pl.Element(int(i.size)) if isinstance(i, pl.Slice) else None for i in index]
            in_bounds = plgpu.OOBFillMode.PROMISE_IN_BOUNDS
            return plgpu.BlockSpec(shape, place, transforms=SWIZZLED, oob_fill_mode=in_bounds)

        def take(index: Arrays, *arguments: Any) -> Any:
            *slots, carry = arguments
            step = start + index[0]
            carry = visit(walked(step) | dict(zip(matrices, slots, strict=True)), step, carry)
            if self.launch.interpret:
                plgpu.commit_smem()
            else:
                finish_loads()
            return carry

        with _no_card() if self.launch.interpret else nullcontext():
            run = plgpu.emit_pipeline(
                take,
                grid=(stop - start,),
                in_specs=list(map(spec, matrices)),
                max_concurrent_steps=self.tiles.stages,
                init_carry=carry,
            )
        return run(*(view.ref for view in matrices.values()))

    def _mma(self, total: jax.Array, a: Factor, b: Factor) -> jax.Array:
        if not isinstance(a, jax.Array) and a.shape[1] > 64:  # in parts, to spare the registers
            for part in (pl.Slice(start, 64) for start in range(0, a.shape[1], 64)):
                total = self._mma(total, a.at[:, part], b.at[part])
            return total

        def loaded(x: Factor, layout: Any) -> jax.Array:
            return x if isinstance(x, jax.Array) else plgpu.load(x, layout=layout(x.dtype))

        left, right = loaded(a, plgpu.Layout.MMA_LHS), loaded(b, plgpu.Layout.MMA_RHS)
        if self.launch.interpret:  # the interpreter lacks `mma`, so a plain product stands in
            return total + left.astype(b.dtype).astype(jnp.float32) @ right.astype(jnp.float32)
        left = as_left_factor(a, b.dtype) if isinstance(a, jax.Array) else left
        return plgpu.mma(total, left, right)

    def _layout(self, along: int | None = None) -> Any:
        """Of a tile, or of a vector along its rows or columns."""
        multiplies = self.tiles.stages > 1 or self.tiles.rows >= PRODUCT_ROWS
        layout = plgpu.Layout.WGMMA if multiplies else self._by_rows()
        return layout if along is None else layout.reduce(int(along == ROWS))

    def _by_rows(self) -> Any:
        """Each thread has neighbouring entries, and a row has one warp or all four."""
        rows = self.tiles.rows
        threads = 128 // rows
        run = math.gcd(4, self.tiles.columns // threads, self.row_length)
        by_warp = [(32 * run,)] if rows == 1 else []
        tiling = plgpu.Tiling(((rows, threads * run), *by_warp, (run,)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def _no_card() -> Any:
    """Hides an older GPU from Pallas, which would choose the copies that it cannot interpret."""
    device = jax.sharding.AbstractDevice("interpreter", 1, "gpu")
    mesh = jax.sharding.get_abstract_mesh().update(abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


def _write(ref: Ref, value: jax.Array) -> None:
    if hasattr(plgpu, "store"):  # from jax 0.12, an assignment refuses all but the best pattern
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def shared(view: View, *leading: int) -> Any:
    """Shared memory for a view. A matrix is swizzled, so that its loads meet in no bank."""
    transforms = SWIZZLED if view.is_matrix else ()
    return plgpu.SMEM((*leading, *view.shape), view.ref.dtype, transforms=transforms)
