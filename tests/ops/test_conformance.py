"""Every form of every operation against the reference layer: values and gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnjax import ops, reference
from nnjax.errors import BackendError, InputError
from tests import oracles
from tests.helpers import assert_close, normal, random_tokens

forms = pytest.mark.parametrize("form", ["plain", "xla"])
LABELS = random_tokens(3, 5, vocab=8)


def conform(function, oracle, *inputs):
    expected, backward = oracle(*inputs)
    dy = normal(*expected.shape, seed=9)

    @jax.jit
    def value_and_grads(*inputs):
        value, pull_back = jax.vjp(function, *inputs)
        return value, pull_back(dy)

    assert_close(value_and_grads(*inputs), (expected, backward(dy)))


CASES = {
    "linear": (ops.linear, reference.dense, [(3, 5, 8), (8, 6), (6,)]),
    "gelu": (ops.gelu, reference.gelu, [(3, 8)]),
    "gelu_tanh": (
        partial(ops.gelu, approximate=True),
        partial(reference.gelu, approximate=True),
        [(3, 8)],
    ),
    "layer_norm": (ops.layer_norm, reference.layer_norm, [(3, 5, 8), (8,), (8,)]),
    "rms_norm": (ops.rms_norm, reference.rms_norm, [(3, 5, 8), (8,)]),
    "softmax": (ops.softmax, reference.softmax, [(3, 8)]),
    "cross_entropy": (
        lambda logits, **options: ops.cross_entropy(logits, LABELS, **options).mean(),
        partial(reference.cross_entropy, labels=LABELS),
        [(3, 5, 8)],
    ),
}


def case(name):
    function, oracle, shapes = CASES[name]
    return function, oracle, [2 * normal(*shape, seed=i) for i, shape in enumerate(shapes)]


@pytest.mark.core
@forms
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(backend, name, form):
    function, oracle, inputs = case(name)
    conform(partial(function, implementation=form), oracle, *inputs)


@pytest.mark.core
@pytest.mark.parametrize("name", CASES)
def test_fast_forms_compose_with_vmap_and_second_derivatives(backend, name):
    function, _, inputs = case(name)

    def curvature(form):
        def loss(inputs):
            return jnp.sum(jnp.sin(function(*inputs, implementation=form)))

        product = jax.vmap(lambda x: jax.jvp(jax.grad(loss), (x,), (x,))[1])
        return jax.jit(product)([np.stack([x, x / 2]) for x in inputs])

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


@forms
@pytest.mark.parametrize(
    ("queries", "keys", "dim", "kv_heads", "causal"),
    [
        (1, 1, 8, 2, True),
        (127, 127, 24, 1, True),
        (129, 129, 80, 2, False),
        (192, 192, 8, 2, True),
        (1, 130, 24, 1, True),
        (5, 3, 8, 2, True),
    ],
)
def test_attention_at_awkward_sizes(backend, form, queries, keys, dim, kv_heads, causal):
    k, v = (normal(1, keys, kv_heads, dim, seed=seed) for seed in (1, 2))
    attention = partial(ops.attention, causal=causal, implementation=form)
    conform(
        attention, partial(reference.attention, causal=causal), normal(1, queries, 2, dim), k, v
    )


@forms
@settings(max_examples=8)
@given(st.integers(1, 7), st.integers(1, 7), st.integers(1, 3), st.booleans(), st.integers(0, 99))
def test_attention_under_any_mask(backend, form, queries, keys, group, causal, seed):
    options = {"causal": causal, "key_mask": normal(2, keys, seed=seed) > -0.3}
    k, v = (normal(2, keys, 2, 4, seed=seed + i) for i in (1, 2))
    attention = partial(ops.attention, implementation=form, **options)
    conform(
        attention, partial(reference.attention, **options), normal(2, queries, 2 * group, 4), k, v
    )


@forms
def test_a_row_of_length_zero_gives_zeros_and_finite_gradients(backend, form):
    x, mask = normal(2, 3, 2, 4), np.array([[True] * 3, [False] * 3])
    out, pull_back = jax.vjp(lambda x: ops.attention(x, x, x, False, mask, form), x)
    (grad,) = pull_back(jnp.ones_like(out))
    assert not out[1].any()
    assert not grad[1].any()
    assert out[0].all()
    assert np.isfinite(grad).all()


@forms
def test_a_certain_label_beside_minus_infinity_costs_nothing(backend, form):
    loss = partial(ops.cross_entropy, labels=1, implementation=form)
    value, grad = jax.value_and_grad(loss)(jnp.array([-jnp.inf, 0.0]))
    assert value == 0
    assert grad.tolist() == [0, 0]


@forms
@pytest.mark.parametrize("norm", ["layer_norm", "rms_norm"])
def test_norm_statistics_do_not_overflow_fp16(backend, form, norm):
    x = np.array([300, 300, -300, 300], np.float16)
    y = getattr(ops, norm)(jnp.asarray(x), implementation=form)
    assert y.dtype == np.float16
    assert_close(y, oracles.NORMS[norm.removesuffix("_norm")](x), 1e-3)


def test_rotary(backend):
    positions = np.array([[0, 1, 5], [7, 8, 9]])

    def oracle(x):  # the gradient of a rotation is the rotation back
        return oracles.rotary(x, positions), lambda dy: (oracles.rotary(dy, -positions),)

    conform(partial(ops.rotary, positions=positions), oracle, normal(2, 3, 2, 8))


def test_rotary_angles_keep_their_precision_in_bf16(backend):
    x, positions = jnp.asarray(normal(1, 3, 2, 8), jnp.bfloat16), np.array([[256, 257, 4095]])
    y = ops.rotary(x, jnp.asarray(positions))
    assert y.dtype == jnp.bfloat16
    assert_close(y, oracles.rotary(oracles.wide(x), positions), 1e-2)


def test_embedding_gradients_add_up_over_repeats(backend):
    ids = np.array([[1, 1, 3], [1, 0, 3]])

    def oracle(table):  # a lookup is a dense layer on one-hot rows
        y, backward = reference.dense(np.eye(5)[ids], table, np.zeros(4))
        return y, lambda dy: backward(dy)[1:2]

    conform(partial(ops.embed, ids=ids), oracle, normal(5, 4))


@pytest.mark.parametrize("bad", [8, -1, -100])
def test_an_id_out_of_range_is_named_on_the_host_and_nan_on_a_device(backend, bad):
    table, ids = jnp.ones((8, 8)), np.array([3, bad] * 4, np.int32)
    losses = [partial(ops.cross_entropy, implementation=form) for form in ("plain", "xla")]
    for function in (ops.embed, *losses):
        with pytest.raises(InputError, match=f"{bad} is outside the range 0 to 7"):
            function(table, ids)
        result = np.asarray(jax.jit(function)(table, ids))
        assert np.isnan(result[1]).all()
        assert np.isfinite(result[0]).all()


def test_dropout_keeps_the_mean(backend):
    y = np.asarray(ops.dropout(jnp.ones(20_000), 0.25, jax.random.key(0)))
    assert_close(np.unique(y), np.array([0, 4 / 3]))
    assert abs(y.mean() - 1) < 0.02


def test_a_named_implementation_is_never_replaced():
    x = normal(1, 2, 2, 4)
    with pytest.raises(BackendError, match=r"no implementation 'triton'.*auto, plain, xla"):
        ops.attention(x, x, x, implementation="triton")


def test_attention_names_the_shapes_that_do_not_fit():
    q, k = normal(1, 2, 3, 4), normal(1, 2, 2, 4)
    with pytest.raises(InputError, match="multiple of kv_heads"):
        ops.attention(q, k, k)
    with pytest.raises(InputError, match=r"key_mask must be bool\[1, 2\]"):
        ops.attention(k, k, k, key_mask=np.zeros((1, 2)))
