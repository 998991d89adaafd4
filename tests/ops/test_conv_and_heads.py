from functools import partial

import jax
import numpy as np
import pytest

from nnjax import ops, reference
from nnjax.errors import InputError
from nnjax.layers import Conv2d
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.core
IMAGES = normal(2, 7, 6, 3)


def with_gradients(function, *arguments):
    @jax.jit
    def both(*arguments):
        y, backward = jax.vjp(function, *arguments)
        return y, backward(normal(*y.shape))

    with jax.default_matmul_precision("highest"):
        return both(*arguments)


@pytest.mark.parametrize(("stride", "padding"), [(1, 0), (2, 1), (3, 2)])
def test_convolution_equals_the_explicit_loops(backend, stride, padding):
    arguments, options = (
        (IMAGES, normal(3, 2, 3, 4), normal(4)),
        {"stride": stride, "padding": padding},
    )
    y, backward = reference.conv2d(*arguments, **options)
    expected = y, backward(normal(*y.shape))
    assert_close(with_gradients(partial(ops.conv2d, **options), *arguments), expected)


@pytest.mark.parametrize("options", [{}, {"size": 3, "stride": 2}])
def test_max_pooling_equals_the_explicit_loops(backend, options):
    y, backward = reference.max_pool(IMAGES - 9, **options)
    expected = y, backward(normal(*y.shape))
    assert_close(with_gradients(partial(ops.max_pool, **options), IMAGES - 9), expected)


def test_the_layer_and_average_pooling_equal_pytorch(backend):
    torch = pytest.importorskip("torch")
    layer, params = (
        Conv2d(3, 4, stride=2, padding=1),
        {"kernel": normal(3, 3, 3, 4), "bias": normal(4)},
    )
    assert jax.tree.map(np.shape, layer.init(jax.random.key(0))) == jax.tree.map(np.shape, params)
    x, kernel = torch.tensor(IMAGES).permute(0, 3, 1, 2), torch.tensor(params["kernel"])
    y = torch.conv2d(x, kernel.permute(3, 2, 0, 1), torch.tensor(params["bias"]), 2, 1)
    expected = torch.nn.functional.avg_pool2d(y, 2, 1).permute(0, 2, 3, 1).numpy()
    with jax.default_matmul_precision("highest"):
        assert_close(ops.average_pool(layer.apply(params, IMAGES), stride=1), expected)


def test_the_pieces_make_attention(backend):
    q, k, v = (normal(2, 5, 12, seed=seed) for seed in range(3))
    mask = np.arange(5) < np.array([[3], [5]])

    def by_hand(q, k, v):
        q, k, v = (ops.split_heads(x, 3) for x in (q, k, v))
        weights = ops.softmax(ops.batched_matmul(q, k.mT) / 2, mask[:, None, None])
        return ops.merge_heads(ops.batched_matmul(weights, v))

    expected, _ = reference.attention(*(x.reshape(2, 5, 3, 4) for x in (q, k, v)), key_mask=mask)
    assert_close(with_gradients(by_hand, q, k, v)[0], expected.reshape(2, 5, 12))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.conv2d(IMAGES, normal(3, 3, 2, 4)), "conv2d expects"),
        (lambda: ops.conv2d(IMAGES, normal(7, 7, 3, 4)), "does not fit"),
        (lambda: ops.max_pool(IMAGES.astype(int)), "expects floats"),
        (lambda: ops.average_pool(IMAGES, stride=0), "stride"),
        (lambda: ops.split_heads(IMAGES, 2), "a multiple of 2"),
        (lambda: ops.batched_matmul(normal(2, 3, 4), normal(1, 4, 5)), "equal leading axes"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
