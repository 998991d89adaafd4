"""What the interpreter's stand-in for `mma` leaves unchecked, and that it would see a race."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nnjax import ops
from nnjax._conformance import CASES, TOLERANCES, error
from tests.helpers import A100, H100, pretend

pytestmark = [
    pytest.mark.core,
    pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="Mosaic's interpreter needs 0.12"),
]
(GATED,) = (case for case in CASES if str(case) == "linear: SwiGLU")


def in_threads(layout, x):
    """[warp, lane, register, entry]: what each thread holds of `x`, from the layout's tiling."""
    for tile in layout.tiling.tiles:
        outer, inner = x.shape[: -len(tile)], x.shape[-len(tile) :]
        halves = [n for size, each in zip(inner, tile, strict=True) for n in (size // each, each)]
        first, end = len(outer), len(outer) + len(halves)
        order = (*range(first), *range(first, end, 2), *range(first + 1, end, 2))
        x = x.reshape(*outer, *halves).transpose(order)
    threads = (*layout.partitioned_warp_dims, *layout.partitioned_lane_dims)
    x = np.moveaxis(x, threads, range(len(threads)))
    return x.reshape(4, 32, -1, layout.vector_length)


@pytest.mark.parametrize("shape", [(64, 16), (64, 64), (128, 32)])
def test_a_product_becomes_a_left_factor_without_moving_an_entry(shape):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from pallas_kernels.mosaic._below_pallas import paired

    x = np.arange(np.prod(shape)).reshape(shape)
    result, left = plgpu.Layout.WGMMA.to_mgpu(), plgpu.Layout.MMA_LHS(jnp.bfloat16).to_mgpu()
    registers = np.arange(x.size // 256).reshape(result.registers_shape(shape))
    order = paired(registers, left, shape).ravel()
    assert (in_threads(result, x)[:, :, order] == in_threads(left, x)).all()
    # NVIDIA's PTX manual: of a 16 by 16 left factor, lane 5 has these rows and columns.
    held = in_threads(left, x)[0, 5, :4].ravel()
    assert {divmod(n, shape[1]) for n in held} == {(r, c) for r in (1, 9) for c in (2, 3, 10, 11)}


def test_the_interpreter_sees_a_copy_overtake_a_load(monkeypatch):
    from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import reset_gpu_interpret_mode_state
    from jax.experimental.pallas import mosaic_gpu as plgpu

    monkeypatch.setattr(plgpu, "commit_smem", lambda: None)
    with pytest.raises(Exception, match=r"(?i)race|commit_smem"):
        error(GATED, "mosaic_interpret", "float16")
    reset_gpu_interpret_mode_state()


def test_the_interpreter_works_beside_an_older_card(monkeypatch):
    from jax.experimental.mosaic.gpu import utils

    card = SimpleNamespace(device_kind=A100, compute_capability="8.0")
    monkeypatch.setattr(utils, "jex_backend", SimpleNamespace(get_default_device=lambda: card))
    assert utils._infer_arch() == (8, 0)
    assert error(GATED, "mosaic_interpret", "float16") < TOLERANCES["float16"]


def test_only_hopper_gets_its_own_pipeline():
    x = jax.ShapeDtypeStruct((1, 256, 2, 64), jnp.bfloat16)
    warps = {}
    for kind in (A100, H100, "NVIDIA B200", "NVIDIA GeForce RTX 5090"):
        with pretend(kind):
            (choice,) = ops.explain(partial(ops.attention, implementation="mosaic"), x, x, x)
        warps[kind] = "w12" in choice.implementation
    assert [kind for kind, own in warps.items() if own] == [H100]
