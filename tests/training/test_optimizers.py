import math

import jax
import numpy as np
import pytest

from nnjax.errors import InputError
from nnjax.training import decay_mask, make_optimizer, make_schedule
from nnjax.training.optimizers import OPTIMIZERS, orthogonalize
from tests.helpers import GPT2, LLAMA, assert_close, named_leaves, normal, random_params


def first_update(optimizer, grads, params):
    return named_leaves(jax.jit(optimizer.update)(grads, optimizer.init(params), params)[0])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_decay_leaves_stacked_norms_and_biases_alone(backend, name):
    params = random_params(GPT2)
    zeros = jax.tree.map(np.zeros_like, params)
    updates = first_update(make_optimizer(name, 0.5, weight_decay=0.1), zeros, params)
    for leaf, value in named_leaves(params).items():
        decays = not leaf.endswith(("bias", "scale"))
        assert_close(updates[leaf], -0.05 * value * decays, 1e-6)


@pytest.mark.parametrize("name", ["sgd", "momentum", "adamw"])
def test_optimizers_follow_pytorch(backend, name):
    torch = pytest.importorskip("torch")
    theirs = torch.tensor(normal(3, 4), requires_grad=True)
    peer = {
        "sgd": torch.optim.SGD([theirs], 0.1, weight_decay=0.1),
        "momentum": torch.optim.SGD([theirs], 0.1, momentum=0.9),
        "adamw": torch.optim.AdamW([theirs], 0.1, betas=(0.9, 0.95), weight_decay=0.1),
    }[name]
    optimizer = make_optimizer(name, 0.1, weight_decay=peer.defaults["weight_decay"], beta2=0.95)
    ours = {"kernel": normal(3, 4)}
    state = optimizer.init(ours)
    for seed in range(1, 5):
        theirs.grad = torch.tensor(normal(3, 4, seed=seed))
        peer.step()
        updates, state = optimizer.update({"kernel": normal(3, 4, seed=seed)}, state, ours)
        ours = {"kernel": ours["kernel"] + updates["kernel"]}
    assert_close(ours["kernel"], theirs.detach().numpy())


@pytest.mark.core
@pytest.mark.parametrize("shape", [(3, 8, 32), (3, 32, 8), (8, 24)])
def test_muon_keeps_each_matrix_s_singular_vectors_and_levels_its_values(backend, shape):
    update = normal(*shape) * 10 ** normal(*shape[:-2], 1, 1)
    u, values, vt = np.linalg.svd(update.astype(np.float64), full_matrices=False)
    values /= np.linalg.norm(values, axis=-1, keepdims=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    assert 0.6 < values.min() <= values.max() < 1.3
    scale = max(1, shape[-1] / shape[-2]) ** 0.5
    assert_close(orthogonalize(update), scale * (u * values[..., None, :]) @ vt, 1e-3)


@pytest.mark.parametrize("model", [GPT2, LLAMA], ids=["gpt2", "llama"])
def test_muon_takes_the_blocks_kernels_and_adam_the_rest(backend, model):
    grads = random_params(model, 1)
    for name, update in first_update(make_optimizer("muon", 1.0), grads, grads).items():
        grad = named_leaves(grads)[name]
        if name.startswith("blocks") and name.endswith("kernel"):
            assert_close(update, -orthogonalize(grad), 1e-2)
        else:  # Adam's first step has one size everywhere
            assert_close(update / np.abs(update).max(), -np.sign(grad), 1e-2)


def test_an_equinox_model_is_known_by_its_modules():
    nn = pytest.importorskip("equinox").nn
    key = jax.random.key(0)
    layers = {
        "table": nn.Embedding(9, 4, key=key),
        "dense": nn.Linear(4, 8, key=key),
        "conv": nn.Conv2d(2, 4, 3, key=key),
        "stack": jax.vmap(lambda _: nn.LayerNorm(4))(np.arange(3)),
    }
    grads = jax.tree.map(lambda leaf: normal(*leaf.shape), layers)
    decayed = {name for name, on in named_leaves(decay_mask(grads)).items() if on}
    assert decayed == {"table/weight", "dense/weight", "conv/weight"}
    updates = first_update(make_optimizer("muon", 1.0), grads, grads)
    assert_close(updates["dense/weight"], -orthogonalize(grads["dense"].weight.T).T, 1e-2)
    filters = orthogonalize(grads["conv"].weight.reshape(4, 18).T).T
    assert_close(updates["conv/weight"], -filters.reshape(4, 2, 3, 3), 1e-2)
    assert_close(updates["table/weight"], -0.25 * np.sign(grads["table"].weight), 1e-2)


def test_without_known_names_rank_decides_and_choosing_nothing_is_an_error():
    assert decay_mask([(normal(2, 3), normal(3))]) == [(True, False)]
    assert decay_mask({"W1": normal(2, 3), "b1": normal(1, 3)}) == {"W1": True, "b1": False}
    vectors = {"w": normal(3)}
    with pytest.raises(InputError, match="would act on nothing"):
        make_optimizer("adamw", 1.0, weight_decay=0.1).init(vectors)
    with pytest.raises(InputError, match="would take nothing"):
        make_optimizer("muon", 1.0).init(vectors)
    assert first_update(make_optimizer("sgd", 1.0), vectors, vectors)["w"].any()


def test_cosine_is_the_schedule_of_nanogpt():
    def nanogpt(step):
        if step < 100:
            return 1e-3 * (step + 1) / 101
        return 1e-4 + 9e-4 * (1 + math.cos(math.pi * (step - 100) / 1900)) / 2

    steps = np.array([0, 1, 99, 100, 101, 1000, 1999])
    rates = make_schedule("cosine", 1e-3, 2000, warmup=100)(steps)
    np.testing.assert_allclose(rates, [nanogpt(step) for step in steps], rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("constant", [1, 1, 1, 1, 1]),
        ("linear", [1, 0.8, 0.6, 0.4, 0.2]),
        ("trapezoid", [1, 1, 1, 2 / 3, 1 / 3]),
    ],
)
def test_the_other_schedules(name, rates):
    assert_close([make_schedule(name, 1.0, 5)(step) for step in range(5)], rates)
    assert make_schedule(name, 1.0, 1)(0) == 1


def test_an_unknown_name_lists_the_known():
    with pytest.raises(InputError, match="sgd, momentum, adamw, muon"):
        make_optimizer("adam", 0.1)
