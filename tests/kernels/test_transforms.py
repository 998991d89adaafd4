"""The kernels under vmap and sharding, and inside whole models."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import nnjax
from nnjax import ops
from nnjax.losses import next_token_loss
from nnjax.ops import _blockwise
from tests import oracles
from tests.helpers import (
    GPT2,
    LLAMA,
    assert_close,
    needs_kernels,
    normal,
    random_params,
    random_tokens,
    skip_unless_it_can_run,
)

pytestmark = needs_kernels

# Each takes a batch x [4, 9, 8] and a weight [8, 8] that the batch shares.
CALLS = {
    "attention": lambda x, w, **o: ops.attention(
        *[(x * w[0])[:, :, None]] * 3, True, x[..., 0] > -1, **o
    ),
    "attention with functions": lambda x, w, **o: ops.attention(
        *[x[:, :, None]] * 3,
        mask_fn=lambda b, h, i, j: (j != b) & (i - j < 3 + b),
        score_fn=lambda s, b, h, i, j: s * w[0, 0] + w[1, jnp.abs(i - j) // 2],
        **o,
    ),
    "cross_entropy": lambda x, w, **o: ops.cross_entropy(x @ w, x.argmin(-1), **o),
    "decode_attention": lambda x, w, **o: ops.decode_attention(
        (x @ w)[:, :1, None], x[:, :, None], x[:, :, None], x[:, 0].argmin(-1), **o
    ),
    "embed": lambda x, w, **o: ops.embed(w, x.argmin(-1), **o),
    "layer_norm": lambda x, w, **o: ops.layer_norm(x, w[0], w[1], **o),
    "linear_gelu": lambda x, w, **o: ops.linear_gelu(x, w, w[0], **o),
    "linear": lambda x, w, **o: ops.linear(x, w, activation="relu_squared", gate=x, **o),
    "residual": lambda x, w, **o: jnp.multiply(*ops.rms_norm(x, w[0], residual=x @ w, **o)),
    "top_k": lambda x, w, **o: ops.top_k(x @ w, 3, **o)[0],
}
X, W = normal(4, 9, 8), normal(8, 8) / 3


@pytest.fixture
def form(backend):
    return "triton" if backend in ("cuda", "rocm") else "pallas_interpret"


@pytest.fixture
def devices(backend):
    if len(found := nnjax.runtime.backend.find_backend(backend).devices) < 2:
        pytest.skip("Needs two devices")
    return np.array(found[:2])


def gradients(call):
    return jax.value_and_grad(lambda x, w: jnp.sin(call(x, w)).sum(), (0, 1))


@pytest.mark.parametrize("op", CALLS)
def test_an_ensemble_under_vmap(form, op):
    def run(form):
        ensemble = jax.vmap(partial(CALLS[op], implementation=form), (None, 0))
        return jax.jit(gradients(ensemble))(X, np.stack([W, W.T]))

    assert_close(run(form), run("plain"))


@pytest.mark.parametrize(
    "op", [pytest.param(op, marks=[pytest.mark.core] * (op == "layer_norm")) for op in CALLS]
)
def test_a_sharded_batch_stays_where_it_is(form, devices, op):
    def program(form):
        return jax.jit(jax.vmap(gradients(partial(CALLS[op], implementation=form)), (0, None)))

    x = np.stack([X, X / 2])
    split = jax.device_put(x, NamedSharding(Mesh(devices, ("rows",)), PartitionSpec(None, "rows")))
    compiled = program(form).lower(split, W).compile()
    assert_close(compiled(split, W), program("plain")(x, W))
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("mode", ["explicit", "shard_map"])
@pytest.mark.parametrize("blockwise", [False, True])
def test_other_kinds_of_mesh(form, devices, mode, blockwise, monkeypatch):
    monkeypatch.setattr(_blockwise, "tile_size", lambda *_: 4)
    call = partial(CALLS["attention"], implementation="xla" if blockwise else form)
    kind = jax.sharding.AxisType.Explicit if mode == "explicit" else jax.sharding.AxisType.Auto
    mesh, rows = Mesh(devices, ("rows",), (kind,)), PartitionSpec("rows")
    if mode == "shard_map":
        specs = {"in_specs": (rows, PartitionSpec()), "out_specs": rows}
        call = jax.shard_map(call, mesh=mesh, check_vma=blockwise, **specs)
    x = jax.device_put(X, NamedSharding(mesh, rows))
    expected = jax.jit(gradients(partial(CALLS["attention"], implementation="plain")))(X, W)
    assert_close(jax.jit(gradients(call))(x, W), expected)


def test_kernels_ignore_64_bit_mode(form):
    with jax.enable_x64():
        for call in map(CALLS.get, ("attention", "embed", "top_k")):
            ours, plain = (gradients(partial(call, implementation=f)) for f in (form, "plain"))
            assert_close(jax.jit(ours)(X, W), jax.jit(plain)(X, W))


@pytest.mark.core
@pytest.mark.parametrize(
    "op", ["attention", "cross_entropy", "decode_attention", "linear", "residual"]
)
def test_mosaic_under_vmap(backend, op):
    def run(form, dtype):
        def call(x, w):
            return CALLS[op](x.astype(dtype), w.astype(dtype), implementation=form)

        return jax.jit(jax.vmap(gradients(call), (0, None)))(X[:2, None] / 2, W)

    form = "mosaic_interpret" if backend == "cpu" else "mosaic"
    skip_unless_it_can_run(form, backend)
    assert_close(run(form, jnp.float16), run("plain", jnp.float32), 3e-2)


def test_forward_mode_through_a_kernel_with_two_results(form):
    def slope(form):
        return jax.jvp(partial(CALLS["residual"], implementation=form), (X, W), (X[::-1], W.T))

    assert_close(slope(form), slope("plain"))


@pytest.mark.parametrize("model", [GPT2, LLAMA], ids=["gpt2", "llama"])
def test_training_through_the_kernels_follows_xla(backend, form, model):
    params, windows = random_params(model), random_tokens(4, 13)

    def train(implementation):
        loss_fn = next_token_loss(replace(model, implementation=implementation))
        made = {
            choice.work: choice.implementation for choice in ops.explain(loss_fn, params, windows)
        }
        options = {"steps": 3, "log_every": 1, "devices": 2 if backend == "cpu" else 1}
        run = nnjax.fit(
            loss_fn, params, optax.sgd(0.1), lambda _: windows, backend=backend, **options
        )
        return made, [row["loss"] for row in run.history], run.params

    made, *ours = train(form)
    assert_close(ours, list(train("xla")[1:]))
    assert ours[0][-1] < ours[0][0] - 0.1
    by_xla = {(work.op, work.variant) for work, name in made.items() if not name.startswith(form)}
    assert by_xla == {("linear", "identity"), ("split_heads", "")}
    fused = {(work.op, work.variant) for work in made}
    assert fused >= (
        {("layer_norm", "residual"), ("linear_gelu", "tanh")}
        if model is GPT2
        else {("rms_norm", "residual"), ("linear", "silu"), ("linear", "identity, gated")}
    )
    assert {op for op, _ in fused} >= {"attention", "cross_entropy", "embed"}


def test_prefill_and_decoding_through_the_kernels_equal_one_pass(form):
    model, params, tokens = (
        replace(LLAMA, implementation=form),
        random_params(LLAMA),
        random_tokens(2, 8),
    )
    apply, cache, pieces = jax.jit(model.apply), model.init_cache(2), []
    for piece in np.split(tokens, [3, 4, 5, 6, 7], axis=1):
        logits, cache = apply(params, piece, cache=cache)
        pieces.append(logits)
    assert_close(np.concatenate(pieces, axis=1), oracles.decoder(model, params, tokens))
    made = ops.explain(lambda cache: model.apply(params, tokens[:, :1], cache=cache), cache)
    assert any(c.work.op == "decode_attention" and c.implementation.startswith(form) for c in made)
