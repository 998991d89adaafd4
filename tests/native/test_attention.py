"""Attention through `auto`: the fused kernel where it can run, and XLA everywhere else."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from nnjax import ops
from nnjax._conformance import CASES, TOLERANCES, error
from nnjax.errors import BackendError
from nnjax.ops.cpu import fitness
from tests.helpers import assert_close, need_compiler, needs_kernels, normal
from tests.native import training_checks as checks

pytestmark = needs_kernels
X = normal(2, 130, 2, 8)


def chosen(tokens=4096, **options):
    x = jax.ShapeDtypeStruct((1, tokens, 2, 64), np.float32)
    return ops.explain(partial(ops.attention, **options), x, x, x)[0].implementation


def loss(x, form="auto"):
    y = ops.attention(x, x[:, :, :1], x[:, :, 1:], True, x[:, :, 0, 0] > -1, form, window=70)
    return jnp.sin(y).sum()


def test_auto_takes_it_only_for_what_is_long_and_fits(monkeypatch):
    need_compiler()
    masks = ops.WindowWithSinks(9), ops.PrefixMask(9), ops.Neighbourhood2D(64, 2)
    assert {chosen(mask_fn=mask) for mask in (None, *masks)} == {"native_tiled"}
    table = jnp.ones((9, 9), bool)
    others = [
        {"score_fn": ops.SoftCap(3)},
        {"mask_fn": lambda b, h, i, j: (i - j) % 2 == 0},
        {"mask_fn": lambda b, h, i, j: 0.5 * i > j},
        {"mask_fn": lambda b, h, i, j: table[i % 9, j % 9]},
    ]
    assert [chosen(**options) for options in others] == ["xla"] * len(others)
    assert [chosen(tokens) for tokens in (4095, 100)] == ["native_training", "xla"]

    def no_compiler():
        raise BackendError("The native kernels are off.")

    monkeypatch.setattr(fitness, "library", no_compiler)
    assert chosen() != "native_tiled"


def test_narrow_inputs_are_widened(at_any_size):
    [case] = [case for case in CASES if str(case) == "attention: packed"]
    assert error(case, "auto", "bfloat16") < TOLERANCES["bfloat16"]


@settings(max_examples=8)
@given(st.integers(1, 200), st.integers(1, 200), st.integers(1, 70), st.sampled_from(checks.MASKS))
def test_any_shape_under_any_mask(training_kernels, queries, keys, dim, mask):
    checks.check_flash(training_kernels, queries, keys, dim, mask)


@pytest.mark.core
def test_transformations_that_the_kernel_lacks_go_through_xla(at_any_size):
    def each(form):
        slope = jax.grad(partial(loss, form=form))
        return {
            "eager": slope(X),
            "vmap": jax.jit(jax.vmap(slope))(np.stack([X, X / 2])),
            "curvature": jax.jit(lambda x: jax.jvp(slope, (x,), (x,))[1])(X),
            "export": jax.export.export(jax.jit(slope))(X).call(X),
        }

    assert_close(each("auto"), each("plain"))
    traced = jax.jit(jax.grad(loss)).trace(X)
    assert "flash_backward" in traced.lower().as_text()
    assert "flash" not in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
def test_a_sharded_batch_stays_where_it_is(at_any_size, kind):
    types = (getattr(jax.sharding.AxisType, kind.replace("shard_map", "Auto")),)
    mesh, rows = Mesh(np.array(jax.devices("cpu")[:2]), ("rows",), types), PartitionSpec("rows")
    slope = jax.grad(loss)
    if kind == "shard_map":
        slope = jax.shard_map(slope, mesh=mesh, in_specs=rows, out_specs=rows)
    x = jax.device_put(X, NamedSharding(mesh, rows))
    compiled = jax.jit(slope).lower(x).compile()
    assert_close(compiled(x), jax.grad(loss)(X, "plain"))
    assert "all-gather" not in compiled.as_text()
    assert ("flash_backward" in compiled.as_text()) == (kind != "shard_map")
