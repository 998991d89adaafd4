import jax
import numpy as np
import pytest

from nnjax.errors import InputError, NonFiniteError
from nnjax.reference import Network
from tests import oracles
from tests.helpers import NETWORKS, assert_close, network_and_data, normal

XOR = [[0, 0], [0, 1], [1, 0], [1, 1]], [[0], [1], [1], [0]]


@pytest.mark.parametrize("kind", NETWORKS)
def test_backpropagation_matches_finite_differences(kind):
    network, x, y = network_and_data(kind)
    params, (_, grads) = network.params, network.gradients(x, y)

    def loss(moved):
        network.params = moved
        return network.gradients(x, y)[0]

    leaves, structure = jax.tree.flatten(grads)
    for chosen, grad in enumerate(leaves):
        parts = [normal(*g.shape) * (i == chosen) for i, g in enumerate(leaves)]
        slope = oracles.slope(loss, params, jax.tree.unflatten(structure, parts))
        assert_close(np.sum(grad * parts[chosen]), slope, 1e-7)


def test_momentum_is_that_of_pytorch():
    torch = pytest.importorskip("torch")
    network, x, y = Network([3, 2]), normal(5, 3).astype(float), normal(5, 2).astype(float)
    theirs = {k: torch.tensor(v, requires_grad=True) for k, v in network.params["layer_0"].items()}
    optimizer = torch.optim.SGD(theirs.values(), 0.1, momentum=0.9)
    for _ in range(5):
        optimizer.zero_grad()
        (torch.tensor(x) @ theirs["kernel"] + theirs["bias"] - torch.tensor(y)).pow(
            2
        ).mean().backward()
        optimizer.step()
    network.train(x, y, steps=5, learning_rate=0.1, momentum=0.9)
    assert_close(
        network.params["layer_0"], {k: v.detach().numpy() for k, v in theirs.items()}, 1e-12
    )


@pytest.mark.parametrize("activation", ["tanh", "glu", "swiglu"])
def test_a_hidden_layer_learns_xor(activation):
    network = Network([2, 8, 1], activation, loss="binary_cross_entropy")
    network.train(*XOR, steps=400, learning_rate=0.2, momentum=0.8, batch=8)
    assert (network.predict(XOR[0]) > 0).tolist() == XOR[1]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_divergence_stops_training():
    with pytest.raises(NonFiniteError, match="Lower learning_rate"):
        Network([2, 1]).train(*XOR, steps=1000, learning_rate=1e3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Network([2]), "at least one layer"),
        (lambda: Network([2, 0, 1]), "each size"),
        (lambda: Network([2, 1], "swish"), "silu"),
        (lambda: Network([2, 3, 1], ["relu"]), "2 layers need"),
        (lambda: Network([3, 1]).predict([[1, 2]]), "3 numbers"),
        (
            lambda: Network([2, 1]).train(XOR[0], [[0]], steps=1, learning_rate=1),
            "a target for each",
        ),
        (lambda: Network([2, 1]).step(*XOR, learning_rate=1, momentum=1), "momentum"),
        (
            lambda: Network([2, 2], ["softmax"], loss="cross_entropy").step(*XOR, learning_rate=1),
            "logits",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
