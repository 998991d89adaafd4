"""Gradients by hand against finite differences; values against PyTorch."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnjax import reference
from nnjax.errors import InputError
from tests import oracles
from tests.helpers import assert_close, normal, random_tokens, run_python

LABELS, CHANCES = random_tokens(3, vocab=4), np.abs(np.sin(normal(3, 4), dtype=float))
KEY_MASK = np.array([[True, False, True, True], [True, True, True, False]])


def their_attention(F, q, k, v):
    visible = q.new_tensor(np.tri(3, 4, 1) * KEY_MASK[:, None, None]).bool()
    heads = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads, visible, enable_gqa=True).transpose(1, 2)


def on_images(function):
    return lambda F, x, *rest: function(F, x.permute(0, 3, 1, 2), *rest).permute(0, 2, 3, 1)


ROWS = [(3, 4)]
CASES = {  # ours, PyTorch's, and the inputs' shapes
    "identity": (reference.identity, lambda F, x: x, ROWS),
    **{
        name: (getattr(reference, name), lambda F, x, name=name: getattr(F, name)(x), ROWS)
        for name in ("relu", "tanh", "sigmoid", "silu", "gelu")
    },
    "gelu_tanh": (
        partial(reference.gelu, approximate=True),
        lambda F, x: F.gelu(x, approximate="tanh"),
        ROWS,
    ),
    "softmax": (reference.softmax, lambda F, x: x.softmax(-1), ROWS),
    "dense": (reference.dense, lambda F, x, w, b: F.linear(x, w.T, b), [(2, 3, 4), (4, 5), (5,)]),
    "glu": (reference.glu, lambda F, a, b: a * b.sigmoid(), ROWS * 2),
    "swiglu": (reference.swiglu, lambda F, a, b: a * F.silu(b), ROWS * 2),
    "squared_error": (
        partial(reference.squared_error, targets=CHANCES),
        lambda F, x: F.mse_loss(x, x.new_tensor(CHANCES)),
        ROWS,
    ),
    "binary_cross_entropy": (
        partial(reference.binary_cross_entropy, targets=CHANCES),
        lambda F, x: F.binary_cross_entropy_with_logits(x, x.new_tensor(CHANCES)),
        ROWS,
    ),
    "cross_entropy": (
        partial(reference.cross_entropy, labels=LABELS),
        lambda F, x: F.cross_entropy(x, x.new_tensor(LABELS).long()),
        ROWS,
    ),
    "layer_norm": (
        reference.layer_norm,
        lambda F, x, scale, bias: F.layer_norm(x, [4], scale, bias),
        [(2, 3, 4), (4,), (4,)],
    ),
    "rms_norm": (
        reference.rms_norm,
        lambda F, x, scale: F.rms_norm(x, [4], scale, 1e-5),
        [(2, 3, 4), (4,)],
    ),
    "attention": (
        partial(reference.attention, causal=True, key_mask=KEY_MASK),
        their_attention,
        [(2, 3, 4, 5), (2, 4, 2, 5), (2, 4, 2, 5)],
    ),
    "conv2d": (
        partial(reference.conv2d, stride=2, padding=1),
        on_images(lambda F, x, w, b: F.conv2d(x, w.permute(3, 2, 0, 1), b, stride=2, padding=1)),
        [(2, 6, 5, 3), (3, 2, 3, 4), (4,)],
    ),
    "max_pool": (reference.max_pool, on_images(lambda F, x: F.max_pool2d(x, 2)), [(2, 5, 4, 3)]),
    "overlapping_pool": (
        partial(reference.max_pool, size=3, stride=1),
        on_images(lambda F, x: F.max_pool2d(x, 3, 1)),
        [(2, 5, 4, 3)],
    ),
}


def inputs_of(shapes):
    return [2.0 * normal(*shape, seed=i).astype(float) for i, shape in enumerate(shapes)]


def check_gradients(function, inputs):
    y, backward = function(*inputs)
    dy = normal(*y.shape, seed=7)
    grads = backward(dy)
    assert [grad.shape for grad in grads] == [x.shape for x in inputs]
    for i, grad in enumerate(grads):

        def loss(x, i=i):
            return np.sum(dy * function(*inputs[:i], x, *inputs[i + 1 :])[0])

        axes = np.eye(grad.size).reshape(-1, *grad.shape)
        assert_close(
            grad.ravel(), np.array([oracles.slope(loss, inputs[i], a) for a in axes]), 1e-6
        )


@pytest.mark.parametrize("name", CASES)
def test_every_entry_of_every_gradient_matches_finite_differences(name):
    function, _, shapes = CASES[name]
    check_gradients(function, inputs_of(shapes))


@pytest.mark.parametrize("name", CASES)
def test_values_match_pytorch(name):
    torch = pytest.importorskip("torch")
    ours, theirs, shapes = CASES[name]
    inputs = inputs_of(shapes)
    expected = theirs(torch.nn.functional, *map(torch.tensor, inputs)).numpy()
    assert_close(ours(*inputs)[0], expected, 1e-12)


@settings(max_examples=15)
@given(st.integers(1, 3), st.integers(0, 2), st.integers(1, 3), st.integers(3, 5))
def test_convolution_at_any_stride_and_padding(stride, padding, window, side):
    function = partial(reference.conv2d, stride=stride, padding=padding)
    check_gradients(function, inputs_of([(1, side, 3, 2), (window, 2, 2, 2), (2,)]))


def test_extreme_logits_and_empty_rows_stay_finite():
    x = np.array([[-1e4, 1e4]])
    results = [
        *(function(x) for function in (reference.sigmoid, reference.silu, reference.softmax)),
        reference.softmax(x, mask=False),
        reference.cross_entropy(x, [0]),
        reference.binary_cross_entropy(x, [[1, 0]]),
    ]
    with np.errstate(over="raise", invalid="raise"):
        assert all(np.isfinite(backward(np.ones_like(y))).all() for y, backward in results)
    assert [y.max() for y, _ in results] == [1, 1e4, 1, 0, 2e4, 1e4]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: reference.squared_error(np.ones((3, 1)), np.ones(3)), r"\[3, 1\], got \[3\]"),
        (lambda: reference.cross_entropy(np.ones((1, 8)), [-1]), "Label -1 is outside"),
        (lambda: reference.max_pool(np.ones((1, 1, 4, 1))), "does not fit"),
        (lambda: reference.conv2d(np.ones((1, 4, 4, 2)), np.ones((2, 2, 3, 1)), 0), "channels"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_the_reference_layer_needs_no_jax():
    program = "import sys, nnjax.reference; print({'jax', 'numpy'} & sys.modules.keys())"
    assert run_python("-c", program).stdout == "{'numpy'}\n"
