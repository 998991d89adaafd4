"""Every form of every operation against the reference layer: values and gradients."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnjax import ops, reference
from nnjax._conformance import CASES, TOLERANCES, Case, decoder, error, ordinary_cases
from nnjax._conformance.cases import attention_case, decode_case, fan_in
from nnjax.errors import InputError
from nnjax.ops import _blockwise
from nnjax.ops.catalog import OPERATIONS
from tests import oracles
from tests.helpers import assert_close, normal, on_hopper, random_tokens, skip_unless_it_can_run

forms = pytest.mark.parametrize("form", ["plain", "xla"])
ORDINARY = ordinary_cases()
SIMULATED = pytest.param("mosaic_interpret", marks=pytest.mark.core)


def conform(case, form, dtype="float32"):
    assert error(case, form, dtype) < TOLERANCES[dtype]


def combinations():
    """Every form meets every case. `nnjax bench kernels` also tries every case in every dtype."""
    for number, case in enumerate(CASES):
        half = ("bfloat16", "float16")[number % 2]
        for form in set(OPERATIONS[case.op].names) - {"auto", "pallas"}:
            if form == "cudnn" and "score_fn" in case.options:  # it takes no soft cap
                dtypes = []
            elif form in ("cudnn", "mosaic", "mosaic_interpret"):
                multiplies = case.op.endswith("attention") or case.op.startswith("linear")
                dtypes = [half] if multiplies or case not in ORDINARY else [half, "float32"]
            elif form == "triton" or case.label == "300s" or (case in ORDINARY and form != "plain"):
                dtypes = list(TOLERANCES)
            else:
                dtypes = ["float32"]
            for dtype in dtypes:
                core = form == "mosaic_interpret" or (case in ORDINARY and dtype == "float32")
                marks = [pytest.mark.core] if core and form != "plain" else []
                yield pytest.param(case, form, dtype, id=f"{case}-{form}-{dtype}", marks=marks)


@pytest.mark.parametrize(("case", "form", "dtype"), sorted(combinations(), key=lambda p: p.id))
def test_values_and_gradients(backend, case, form, dtype):
    skip_unless_it_can_run(form, backend)
    conform(case, form, dtype)


@pytest.mark.core
@pytest.mark.parametrize("case", [case for case in CASES if case.op == "attention"], ids=str)
def test_hoppers_attention_pipeline(case):
    skip_unless_it_can_run("mosaic_interpret", "cpu")
    conform(case, on_hopper(case.shapes[0][3]), "bfloat16")


def test_every_operation_with_a_choice_has_cases():
    chosen = {
        name for name in ops.__all__ if "implementation" in getattr(ops, name).__annotations__
    }
    assert {case.op for case in CASES} == chosen - {"search"}  # whose choice is top_k's


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.label, marks=[pytest.mark.core] * (case in ORDINARY))
        for case in CASES
        if case.op == "attention" and case.shapes[1][1] > 64
    ],
)
def test_blockwise_attention(backend, case, monkeypatch):
    monkeypatch.setattr(_blockwise, "tile_size", lambda *_: 48)
    conform(case, "xla", "bfloat16" if case.label == "head 256" else "float32")


@pytest.mark.parametrize("form", ["auto", "xla"])
def test_long_attention_takes_memory_in_proportion(form):
    def temporary_bytes(tokens):
        x = jax.ShapeDtypeStruct((1, tokens, 8, 64), np.float32)
        attend = partial(ops.attention, causal=True, implementation=form)
        gradients = jax.grad(lambda *inputs: attend(*inputs).sum(), (0, 1, 2))
        with jax.default_device(jax.devices("cpu")[0]):
            return jax.jit(gradients).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16384) < min(4.2 * temporary_bytes(4096), 0.5e9)


@st.composite
def attention_cases(draw):
    sizes, seed = st.integers(1, 150), draw(st.integers(0, 99))
    queries, keys, options = draw(sizes), draw(sizes), {"causal": draw(st.booleans())}
    if draw(st.booleans()):
        options["key_mask"] = normal(2, keys, seed=seed) > -0.3
    if draw(st.booleans()):
        ids = (np.sort(random_tokens(2, size, vocab=3, seed=seed)) for size in (queries, keys))
        options["segment_ids"] = tuple(ids)
    heads, dim = (2 * draw(st.integers(1, 3)), 2), draw(st.integers(2, 40))
    return attention_case("any", queries, keys, dim, heads=heads, batch=2, **options)


@st.composite
def other_cases(draw):
    rows, width = draw(st.integers(1, 140)), draw(st.integers(3, 300))
    x, ids = (rows, width), random_tokens(rows, vocab=width)
    gated = {"activation": draw(st.sampled_from(["relu", "sigmoid", "tanh", "silu"]))}
    return [
        Case("cross_entropy", "any", [x], {"labels": ids}),
        decode_case("any", width, (2, 1), rows, *ids[:3]),
        Case("embed", "any", [(width, rows)], {"ids": ids}),
        Case("layer_norm", "any", [x, (width,), (width,)]),
        Case("linear_gelu", "any", [x, (width, rows), (rows,)], {}, fan_in),
        Case("linear", "any", [x, (width, rows), (rows,), (rows, rows)], gated, fan_in, ("gate",)),
        Case("rms_norm", "any", [x, (width,), x], named=("residual",)),
        Case("top_k", "any", [x], {"k": min(rows, width)}),
    ]


@pytest.mark.parametrize("form", ["xla", "pallas_interpret", "triton"])
@settings(max_examples=6)
@given(attention_cases())
def test_attention_of_any_shape_under_any_mask(backend, form, case):
    skip_unless_it_can_run(form, backend)
    conform(case, form)


@pytest.mark.parametrize("form", ["pallas_interpret", "triton", SIMULATED, "mosaic"])
@settings(max_examples=3)
@given(other_cases())
def test_kernels_of_any_shape(backend, form, cases):
    skip_unless_it_can_run(form, backend)
    for case in cases:
        if form in OPERATIONS[case.op].names:
            conform(case, form, "float16" if "mosaic" in form else "float32")


@pytest.mark.core
@pytest.mark.parametrize(
    "case",
    [case for case in ORDINARY if not case.op.endswith(("attention", "top_k", "_gelu"))],
    ids=str,
)
def test_fast_forms_compose_with_vmap_and_second_derivatives(backend, case):
    def curvature(form):
        def loss(inputs):
            return jnp.mean(jnp.sin(case.forward(form, {}, *inputs)).sum(-1))

        along_itself = jax.vmap(lambda x: jax.jvp(jax.grad(loss), (x,), (x,))[1])
        return jax.jit(along_itself)([np.stack([x, x / 2]) for x in case.inputs("float32")])

    assert_close(curvature("xla"), curvature("plain"), 2e-3)


@pytest.mark.core
@forms
@pytest.mark.parametrize("turned", ["nothing", "kernel", "gradients"])
def test_bf16_products_round_their_factors_and_sum_in_f32(backend, form, turned):
    """A transpose next to a product is what leads XLA off its one CPU kernel for them."""
    x, kernel, dy = normal(64, 48), normal(48, 40), normal(64, 40)

    @jax.jit
    def value_and_grads(x, kernel):
        def product(x, kernel):
            kernel = kernel.T if turned == "kernel" else kernel
            return ops.linear(x, kernel, precision="bf16", implementation=form)

        y, pull_back = jax.vjp(product, x, kernel)
        return y, *(grad.T if turned == "gradients" else grad for grad in pull_back(dy))

    y, dx, dkernel = value_and_grads(x, kernel.T if turned == "kernel" else kernel)
    assert {y.dtype, dx.dtype, dkernel.dtype} == {np.dtype(np.float32)}
    x, kernel, dy = (a.astype(jnp.bfloat16).astype(np.float64) for a in (x, kernel, dy))
    assert_close(y, x @ kernel)
    tolerance = 1e-4 if form == "xla" else 0.05  # autodiff rounds the gradients, not their factor
    assert_close(dx.T if turned == "gradients" else dx, dy @ kernel.T, tolerance)
    assert_close(dkernel if turned == "nothing" else dkernel.T, x.T @ dy, tolerance)


exact_forms = pytest.mark.parametrize("form", ["plain", "xla", "pallas_interpret"])


@exact_forms
def test_a_row_of_length_zero_gives_zeros_and_finite_gradients(backend, form):
    x, mask = normal(2, 3, 2, 4), np.array([[True] * 3, [False] * 3])
    case = Case("attention", "", [], {"key_mask": mask})
    out, *grads = jax.jit(partial(case.both_ways, form, {}))(np.ones_like(x), x, x, x)
    assert not any(array[1].any() for array in (out, *grads))
    assert out[0].all()
    assert np.isfinite(grads).all()


@exact_forms
def test_a_certain_label_beside_minus_infinity_costs_nothing(backend, form):
    loss = partial(ops.cross_entropy, labels=1, implementation=form)
    value, grad = jax.jit(jax.value_and_grad(loss))(jnp.array([-jnp.inf, 0.0]))
    assert value == 0
    assert grad.tolist() == [0, 0]


@exact_forms
def test_a_half_precision_norm_keeps_its_dtype(backend, form):
    x = jnp.array([300, 300, -300, 300], jnp.float16)
    y = jax.jit(partial(ops.rms_norm, implementation=form))(x, np.ones(4, np.float32))
    assert (y.dtype, y.tolist()) == (np.float16, [1, 1, -1, 1])


@exact_forms
def test_top_k_ranks_nan_first_and_both_zeros_alike(backend, form):
    x = np.float32([-0.0, -np.inf, 0.0, -np.nan, np.inf, -1, np.nan, -0.0])
    _, indices = jax.jit(partial(ops.top_k, k=8, implementation=form))(x)
    assert indices.tolist() == [3, 6, 4, 0, 2, 7, 5, 1]


@exact_forms
def test_queries_line_up_with_their_own_positions(backend, form):
    q, k, v = normal(2, 3, 2, 8), normal(2, 140, 1, 8), normal(2, 140, 1, 8, seed=1)
    positions = np.array([[0, 1, 1], [127, 128, 999]])
    out = jax.jit(partial(ops.attention, causal=True, implementation=form))(
        q, k, v, query_positions=positions
    )
    for i in range(3):
        seen = np.arange(140) <= positions[:, i, None]
        assert_close(out[:, i, None], reference.attention(q[:, i, None], k, v, key_mask=seen)[0])


@pytest.mark.parametrize("form", ["pallas_interpret", SIMULATED])
@pytest.mark.parametrize(("capacity", "dim"), [(300, 8), (320, 64)])
def test_the_decode_kernel_uses_one_layer_and_nothing_past_a_length(backend, form, capacity, dim):
    skip_unless_it_can_run(form, backend)
    q, k, v = (
        normal(*shape, seed=n).astype(np.float16)
        for n, shape in enumerate([(2, 1, 2, dim), *[(3, 2, capacity, 1, dim)] * 2])
    )
    lengths = np.array([5, 200])
    filled = np.arange(capacity) < lengths[:, None]
    expected, _ = reference.attention(q, k[1], v[1], key_mask=filled)
    for cache in (k, v):
        cache[[0, 2]] = cache[1][~filled] = np.nan
    decode = jax.jit(partial(ops.decode_attention, implementation=form))
    assert_close(decode(q, k, v, lengths, layer=1), expected, 3e-3)


def test_rotary(backend):
    x, dy, positions = (
        normal(2, 3, 2, 8),
        normal(2, 3, 2, 8, seed=1),
        np.array([[0, 1, 5], [7, 8, 9]]),
    )
    y, pull_back = jax.vjp(partial(ops.rotary, positions=positions), x)
    assert_close(y, decoder.rotary(x, positions))
    assert_close(pull_back(dy), (decoder.rotary(dy, -positions),))  # the rotation back


def test_rotary_angles_keep_their_precision_in_bf16(backend):
    x, positions = jnp.asarray(normal(1, 3, 2, 8), jnp.bfloat16), np.array([[256, 257, 4095]])
    y = ops.rotary(x, jnp.asarray(positions))
    assert y.dtype == jnp.bfloat16
    assert_close(y, decoder.rotary(oracles.wide(x), positions), 1e-2)


@pytest.mark.parametrize("bad", [8, -1, -100])
def test_an_id_out_of_range_is_named_on_the_host_and_nan_on_a_device(backend, bad):
    table, ids = jnp.ones((8, 8)), np.array([3, bad] * 4, np.int32)
    for op, form in product((ops.embed, ops.cross_entropy), ("plain", "xla", "pallas_interpret")):
        function = partial(op, implementation=form)
        with pytest.raises(InputError, match=f"{bad} is outside the range 0 to 7"):
            function(table, ids)
        result = np.asarray(jax.jit(function)(table, ids))
        assert np.isnan(result[1]).all()
        assert np.isfinite(result[0]).all()


def test_dropout_keeps_the_mean(backend):
    y = np.asarray(ops.dropout(jnp.ones(20_000), 0.25, jax.random.key(0)))
    assert_close(np.unique(y), np.array([0, 4 / 3]))
    assert abs(y.mean() - 1) < 0.02


def test_attention_names_the_shapes_that_do_not_fit():
    q, k = normal(1, 2, 3, 4), normal(1, 2, 2, 4)
    with pytest.raises(InputError, match="multiple of kv_heads"):
        ops.attention(q, k, k)
    with pytest.raises(InputError, match=r"key_mask must be bool\[1, 2\]"):
        ops.attention(k, k, k, key_mask=np.zeros((1, 2)))
    with pytest.raises(InputError, match=r"segment_ids must be integers of shape \[1, 2\]"):
        ops.attention(k, k, k, segment_ids=np.zeros((1, 2)))
    with pytest.raises(InputError, match="one query a row, got 2"):
        ops.decode_attention(k, k, k, [1])
    with pytest.raises(InputError, match=r"residual in the shape of x, \[1, 2, 2, 4\]"):
        ops.rms_norm(k, residual=q)
    with pytest.raises(InputError, match="k must be a whole number from 1 to 4"):
        ops.top_k(k, 5)
