"""What is asked of cuDNN. It cannot run here: JAX's XLA form of the same call gives the numbers."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nnjax import ops
from nnjax._conformance import CASES, TOLERANCES, error
from nnjax.errors import BackendError
from nnjax.layers import SelfAttention
from nnjax.ops import _cudnn, cached_attention, choice
from pallas_kernels.target import Target
from tests.helpers import H100, MI300X, assert_close, needs_kernels, normal, pretend

pytestmark = needs_kernels
X = jax.ShapeDtypeStruct((2, 63, 4, 64), jnp.bfloat16)
IDS = np.repeat(np.arange(6), 21).reshape(2, 63)
PLACES = np.arange(63)[None]


def is_for_cudnn(case):
    refused = {"attention": {"score_fn"}, "decode_attention": {"score_fn", "mask_fn", "window"}}
    return case.op in refused and not refused[case.op] & case.options.keys()


@pytest.fixture
def stand_in(monkeypatch):
    real = jax.nn.dot_product_attention

    def in_xla(q, k, v, *, implementation, **options):
        if "mask" in options:
            assert options["mask"].shape[2:] == (q.shape[1], k.shape[1])
        assert q.shape[1] % 2 == k.shape[1] % 2 == 0
        wide = (x.astype(jnp.float32) for x in (q, k, v))
        return real(*wide, **options, implementation="xla").astype(q.dtype)

    monkeypatch.setattr(jax.nn, "dot_product_attention", in_xla)
    monkeypatch.setattr(_cudnn, "current_target", lambda: Target("cuda", H100))


@pytest.fixture
def library(monkeypatch):
    """JAX's own checks, rules and lowering, told that cuDNN is installed."""
    from jax._src.cudnn import fused_attention_stablehlo

    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    for module in (choice, _cudnn):
        monkeypatch.setattr(module, "current_target", lambda: Target("cuda", H100))


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if is_for_cudnn(case)],
    ids=str,
)
def test_every_mask_gives_the_reference(stand_in, case):
    assert error(case, "cudnn", "float16") < TOLERANCES["float16"]


@pytest.mark.parametrize(
    "options",
    [
        {"window": 5},
        {"window": 5, "positions": PLACES + 7},
        {"window": 5, "positions": PLACES * 2},
        {"window": 5, "positions": (PLACES, PLACES + 2)},
        {"score_fn": ops.ALiBi(4), "segment_ids": IDS},
        {"score_fn": lambda s, b, h, i, j: s + jnp.where((i > 3) & (j > 1), 0, -jnp.inf)},
        {"score_fn": "learned"},
    ],
)
def test_windows_and_biases_follow_the_definition_under_vmap(stand_in, options):
    def run(form, dtype):
        def loss(x, table):
            learned = {"score_fn": partial(ops.RelativeBias(4, 3), params={"bias": table})}
            given = learned if options == {"score_fn": "learned"} else options
            x = x.astype(dtype)
            y = ops.attention(x, x[:, :, :2], x[:, :, 2:], True, implementation=form, **given)
            return jnp.sin(y.astype(jnp.float32)).sum(), y

        gradients = jax.vmap(jax.grad(loss, (0, 1), has_aux=True), (0, None))
        return jax.jit(gradients)(normal(2, 2, 63, 4, 8), normal(4, 7))

    for ours, plain in zip(
        *map(jax.tree.leaves, (run("cudnn", jnp.float16), run("plain", jnp.float32))), strict=True
    ):
        assert_close(ours, plain, 1e-2 * max(1, np.abs(plain).max()))


@pytest.mark.core
@pytest.mark.parametrize(
    ("options", "mask_type", "window", "target"),
    [
        ({}, "PADDING", 0, "fmhaSoftmax"),  # of the odd length
        ({"causal": True, "window": 9}, "CAUSAL", 9, "fmhaSoftmax"),
        ({"key_mask": IDS > 0}, "PADDING", 0, "fmhaSoftmax"),
        ({"causal": True, "segment_ids": IDS}, "CAUSAL", 0, "fmhaScaleBiasSoftmax"),
        ({"score_fn": ops.ALiBi(4)}, "NO_MASK", 0, "fmhaScaleBiasSoftmax"),
    ],
)
def test_auto_lowers_to_it_under_vmap_of_grad(library, options, mask_type, window, target):
    def loss(q, k):
        return ops.attention(q, k, k, **options).sum()

    mapped = jax.jit(jax.vmap(jax.grad(loss), (0, None)))
    traced = mapped.trace(jax.ShapeDtypeStruct((3, *X.shape), X.dtype), X)
    text = traced.lower(lowering_platforms=("cuda",)).as_text().replace("\\22", "")
    assert set(re.findall(r"__cudnn\$(\w+)", text)) == {target, f"{target}Backward"}
    assert set(re.findall(r"mask_type: (\w+)", text)) == {mask_type}
    assert set(re.findall(r"sliding_window_length: (\d+)", text)) == {str(window)}


def test_a_session_with_a_16_bit_cache_lowers_to_it(library, monkeypatch):
    monkeypatch.setattr(cached_attention, "current_target", lambda: Target("cuda", H100))
    layer = SelfAttention(64, 4, kv_heads=2, causal=True)
    params, cache = (
        jax.eval_shape(layer.init, jax.random.key(0)),
        layer.init_cache(2, 64, jnp.bfloat16),
    )
    for time, target in ((1, "fmhaSoftmax"), (16, "fmhaScaleBiasSoftmax")):
        traced = jax.jit(layer.apply).trace(params, normal(2, time, 64), cache=cache)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert set(re.findall(r"__cudnn\$(\w+)", text)) == {target}


@pytest.mark.parametrize(
    ("x", "options", "reason"),
    [
        (X, {"score_fn": ops.SoftCap(3)}, "score_fn SoftCap does more than add a bias"),
        (X, {"score_fn": lambda s, *_: s + s}, "does more than add a bias"),
        (jax.ShapeDtypeStruct(X.shape, jnp.float32), {}, "bfloat16 or float16, not float32"),
        (jax.ShapeDtypeStruct((2, 63, 4, 12), X.dtype), {}, "multiple of 8, but got 12"),
        (
            jax.ShapeDtypeStruct((1, 40_000, 1, 8), X.dtype),
            {"window": 3},
            "a bias of 1,600,000,000 entries",
        ),
    ],
)
def test_what_it_cannot_take_is_named_and_left_to_xla(library, x, options, reason):
    with pytest.raises(BackendError, match=reason):
        ops.explain(partial(ops.attention, implementation="cudnn", **options), x, x, x)
    assert ops.explain(partial(ops.attention, **options), x, x, x)[0].implementation == "xla"


@pytest.mark.parametrize(("kind", "reason"), [(H100, "not detected"), (MI300X, "an NVIDIA GPU")])
def test_without_the_library_or_the_card_xla_runs(backend, kind, reason):
    if backend == "cuda":
        pytest.skip("cuDNN is installed")
    with pretend(kind):
        assert ops.explain(ops.attention, X, X, X)[0].implementation == "xla"
        with pytest.raises(BackendError, match=reason):
            ops.explain(partial(ops.attention, implementation="cudnn"), X, X, X)
