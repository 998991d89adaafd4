"""Training on a CPU: native kernels where they can run, and the same results where they cannot."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from nnjax import ops, telemetry
from nnjax.losses import next_token_loss
from nnjax.models import Decoder, LoRA
from nnjax.native.loading import ACTIVATIONS
from nnjax.ops.cached_attention import split_and_rotate
from nnjax.ops.rope import rotary_angles
from nnjax.recipes import sizing
from nnjax.recipes.recipe import PRESETS
from nnjax.runtime import select_backend
from nnjax.runtime.placement import Placement
from nnjax.training import fit
from nnjax.training.speed import peak_flops
from tests.helpers import assert_close, assert_identical, needs_kernels, normal, random_params
from tests.native import training_checks as checks

pytestmark = needs_kernels
few, size, either = settings(max_examples=10), partial(st.integers, 1), st.booleans()
SHAPE = {"vocab": 37, "width": 24, "depth": 2, "heads": 4, "context": 20}
MODELS = {
    "gpt2": Decoder.gpt2(**SHAPE),
    "llama": Decoder.llama(**SHAPE, kv_heads=2, qk_norm=True, remat=True),
    "lora": LoRA(Decoder.llama(**SHAPE | {"depth": 5}), 2),
}
TOKENS = np.random.default_rng(0).integers(37, size=(4, 21), dtype=np.int32)


def test_each_form_agrees_with_float64_on_any_number_of_threads(each_training_build):
    checks.check_all(each_training_build)
    checks.check_conformance(each_training_build)


@few
@given(size(120), size(600), size(300), st.sampled_from(ACTIVATIONS[2:]), st.integers(0, 2), either)
def test_products_of_any_shape(training_kernels, rows, inputs, outputs, name, extras, transposed):
    checks.check_linear(training_kernels, rows, inputs, outputs, name, extras, transposed)


@few
@given(size(100), size(100), either, either)
def test_norms_and_losses_of_any_shape(training_kernels, rows, width, center, extras):
    checks.check_norm(training_kernels, rows, width, center, extras)
    checks.check_cross_entropy(training_kernels, rows, width)


@few
@given(size(3), size(40), size(3), size(20), either)
def test_heads_of_any_shape(training_kernels, batch, time, kv_heads, half, shared):
    checks.check_heads(
        training_kernels, batch, time, 2 * kv_heads, kv_heads, 2 * half, 1 if shared else batch
    )


def test_a_label_out_of_range_gives_nan_and_no_gradient(at_any_size):
    call = partial(ops.cross_entropy, labels=jnp.array([9, -1, 2]))
    loss, pull_back = jax.vjp(call, normal(3, 9))
    assert np.isnan(loss).tolist() == [True, True, False]
    assert np.any(pull_back(np.ones(3, np.float32))[0], axis=1).tolist() == [False, False, True]


def plain(model):
    if isinstance(model, LoRA):
        return replace(model, base=plain(model.base))
    return replace(model, implementation="plain")


def slope(model):
    return jax.grad(lambda params, tokens: next_token_loss(model)(params, tokens)[0])


@pytest.mark.parametrize("name", [pytest.param("gpt2", marks=pytest.mark.core), "llama", "lora"])
def test_a_models_gradient_has_no_product_of_xlas(at_any_size, name):
    model, params = MODELS[name], random_params(MODELS[name])
    lowered = jax.jit(slope(model)).lower(params, TOKENS)
    assert "dot_general" not in lowered.as_text()
    assert_close(lowered.compile()(params, TOKENS), jax.jit(slope(plain(model)))(params, TOKENS))


def split_over(kind, function):
    types = (getattr(jax.sharding.AxisType, kind),)
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("rows",), types)
    rows = NamedSharding(mesh, PartitionSpec("rows"))
    whole = NamedSharding(mesh, PartitionSpec())
    return lambda x, p: jax.jit(function)(jax.device_put(x, rows), jax.device_put(p, whole))


TRANSFORMS = {
    "eager": jax.grad,
    "vmap": lambda f: jax.jit(lambda x, p: jax.vmap(jax.grad(f), (0, None))(x[:, None], p)),
    "jvp": lambda f: jax.jit(lambda x, p: jax.jvp(f, (x, p), (x, p))),
    "curvature": lambda f: jax.jit(lambda x, p: jax.jvp(jax.grad(f), (x, p), (x, p))),
    "grad of grad": lambda f: jax.jit(jax.grad(lambda x, p: (jax.grad(f)(x, p) ** 2).sum(), 1)),
    "export": lambda f: lambda *a: jax.export.export(jax.jit(jax.grad(f)))(*a).call(*a),
    "sharded": lambda f: split_over("Auto", jax.grad(f, (0, 1))),
    "explicit": lambda f: split_over("Explicit", jax.grad(f, (0, 1))),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_what_the_kernels_lack_goes_through_xla(at_any_size, name):
    """Attention's own are in test_attention.py."""

    def loss(form, x, params):
        (kernel, vector), chosen = params, {"implementation": form}
        y, x = ops.layer_norm(x, vector, vector, residual=jnp.sin(x), **chosen)
        y = ops.linear(y, kernel, vector, activation="silu", gate=x, transposed=True, **chosen)
        y = ops.rms_norm(ops.linear_gelu(y, kernel, **chosen), **chosen)
        qkv, positions = y.reshape(-1, 5, 3, 4), np.arange(5, dtype=np.int32)[None]
        q, k, v = split_and_rotate(qkv, 1, rotary_angles(qkv, positions, 9.0, None), form)
        labels = (x[..., 0] > 0).astype(np.int32)
        return ops.cross_entropy((q * k + v)[:, :, 0], labels, **chosen).sum()

    arrays = normal(2, 5, 12), (normal(12, 12, seed=1) / 3, normal(12, seed=2))
    ours, expected = (TRANSFORMS[name](partial(loss, form))(*arrays) for form in ("auto", "plain"))
    assert_close(ours, expected, 5e-4)


def test_a_resumed_run_is_the_same_bits_on_other_threads(training_kernels):
    model = MODELS["gpt2"]

    def train(tiles, params, steps, **options):
        with checks.using(training_kernels, tiles):
            arguments = next_token_loss(model), params, optax.adamw(0.01), lambda _: TOKENS
            return fit(*arguments, steps=steps, backend="cpu", **options)

    half, whole = train(1, random_params(model), 3), train(2, random_params(model), 6)
    assert_identical(train(3, half.params, 6, resume=half.state).params, whole.params)


@pytest.mark.parametrize(
    ("changes", "precision", "form", "devices"),
    [({}, "f32", "", 1), ({}, "f32", "off", 2), ({}, "fp16", "", 2), ({"width": 16}, "f32", "", 2)],
)
def test_a_recipe_takes_host_devices_only_where_xla_has_the_products(
    training_kernels, monkeypatch, changes, precision, form, devices
):
    monkeypatch.setenv("NNJAX_NATIVE", form or training_kernels.instruction_set)
    recipe, backend = replace(PRESETS["quick"], **changes), select_backend("cpu", 2)
    natively = sizing.trains_natively(recipe, model := recipe.model(65), backend, precision)
    cost = sizing.estimate(recipe, model)
    assert sizing.choose_devices(recipe, cost, backend, Placement(), natively) == devices


def test_programs_that_run_at_once_share_the_threads(at_any_size):
    x = normal(300, 300) / 10
    program = jax.jit(jax.grad(lambda x: ops.linear(ops.rms_norm(x), x, activation="tanh").sum()))
    with ThreadPoolExecutor(12) as threads:
        results = list(threads.map(lambda _: np.asarray(program(x)), range(120)))
    assert_identical(results, [np.asarray(program(x))] * 120)


REFUSALS = {
    "product": ([normal(2, 3), normal(4, 5), None, None], [(2, 5), None, None], "shaped\\(b"),
    "norm_forward": ([normal(2, 3), None, normal(4), None], [(2, 3), None], "shaped\\(scale"),
    "norm_backward": (
        [normal(40, 3), None, normal(40, 3), None],
        [(40, 3), (3,), (3,), (6,)],
        "shares",
    ),
    "split_heads": ([normal(1, 2, 2, 4), None, None], [(1, 2, 1, 4)] * 3, "shaped\\(qkv"),
    "cross_entropy_forward": ([normal(2, 3), np.zeros(3, np.int32)], [(3,), (3, 2)], "logits"),
    "cross_entropy_backward": ([normal(2, 3), normal(2)], [(2, 3)], "dtype"),
    "flash_forward": ([normal(1, 1, 1, 4)], [(1,)], "operands_"),
}


@pytest.mark.parametrize("kernel", REFUSALS)
def test_the_edge_refuses_what_does_not_fit(training_kernels, kernel):
    operands, shapes, cause = REFUSALS[kernel]
    options = {"a_transposed": False, "b_transposed": False, "activation": 0}
    options |= {"epsilon": 1.0, "center": False}
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"{kernel} needs .*{cause}"):
        jax.block_until_ready(training_kernels.run(kernel, operands, shapes, **options))


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_the_peak_of_mfu_is_timed_in_the_kernel_that_a_step_takes(training_kernels, precision):
    x = jnp.ones((1024, 1024))
    step = jax.jit(jax.grad(lambda x: ops.linear(x, x, precision=precision).sum())).lower(x)
    with telemetry.record() as seen:
        peak_flops(select_backend("cpu", 1), precision)
    kernel = f"{training_kernels.name}-product"
    assert any(kernel in program.hlo for program in seen.programs) == (kernel in step.as_text())
