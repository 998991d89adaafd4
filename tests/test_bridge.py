import copy

import jax
import numpy as np
import pytest

import nnjax
from nnjax import bridge, telemetry
from nnjax.errors import CheckpointError, InputError, NonFiniteError
from nnjax.models import MLP
from tests.helpers import (
    NETWORKS,
    assert_close,
    assert_identical,
    needs_telemetry,
    network_and_data,
)

SETTINGS = {"learning_rate": 0.2, "momentum": 0.8}


@pytest.mark.core
@pytest.mark.parametrize("kind", NETWORKS)
def test_ten_steps_agree_all_three_ways(backend, kind):
    by_hand, x, y = network_and_data(kind)
    stepped, resident = copy.deepcopy(by_hand), copy.deepcopy(by_hand)
    losses = by_hand.train(x, y, steps=10, **SETTINGS)
    assert losses[-1] < 0.99 * losses[0]
    one_by_one = [bridge.step(stepped, x, y, backend=backend, **SETTINGS) for _ in range(10)]
    run = bridge.fit(resident, x, y, steps=10, backend=backend, log_every=1, **SETTINGS)
    assert_close((one_by_one, [row["loss"] for row in run.history]), (losses, losses), 1e-5)
    for network in (stepped, resident):
        assert_close((network.params, network.velocity), (by_hand.params, by_hand.velocity), 1e-5)
        assert {leaf.dtype for leaf in jax.tree.leaves(network.params)} == {np.dtype(float)}


def test_the_three_ways_can_take_turns_and_draw_the_same_batches(backend):
    by_hand, x, y = network_and_data("cross_entropy")
    mixed = copy.deepcopy(by_hand)
    for network, train in ((by_hand, type(by_hand).train), (mixed, bridge.fit)):
        network.step(x, y, **SETTINGS)
        where = {"backend": backend} if network is mixed else {}
        train(network, x, y, steps=4, batch=3, seed=5, **SETTINGS, **where)
    by_hand.step(x, y, **SETTINGS)
    bridge.step(mixed, x, y, backend=backend, **SETTINGS)
    assert_close(mixed.params, by_hand.params, 1e-5)


@needs_telemetry
@pytest.mark.parametrize("steps", [10, 20])
def test_telemetry_shows_what_each_way_costs(backend, steps):
    network, x, y = network_and_data("cross_entropy")

    def crossings(train):
        with telemetry.record(strict=True) as seen:
            train()
        return seen.uploads, seen.readbacks, seen.syncs

    options, state = SETTINGS | {"backend": backend}, 2 * 6  # six arrays, and their momentum
    assert crossings(lambda: network.train(x, y, steps=steps, **SETTINGS)) == (0, 0, 0)
    assert crossings(lambda: [bridge.step(network, x, y, **options) for _ in range(steps)]) == (
        steps * (state + 4),  # with x, y, the rate and the momentum
        steps * (state + 1),  # with the loss
        steps,
    )
    resident = crossings(lambda: bridge.fit(network, x, y, steps=steps, log_every=99, **options))
    assert resident == (state + 2, state + 7, 4)  # with the step, and two logging points of three


def test_a_model_trained_in_jax_returns_to_numpy_also_by_way_of_a_checkpoint(backend, tmp_path):
    model, x = MLP([4, 5, 2], "glu"), network_and_data("squared_error")[1]
    params = model.init(jax.random.key(0))
    network = bridge.from_jax(model, params)
    assert_close(network.predict(x), model.apply(params, x), 1e-5)
    nnjax.save(tmp_path, *bridge.to_jax(network))
    loaded = nnjax.load(tmp_path)
    assert (loaded.model, hash(loaded.model)) == (model, hash(model))
    assert_identical(loaded.params, params)
    with pytest.raises(CheckpointError, match="layer_0/bias' is missing"):
        bridge.from_jax(MLP([4, 5, 2], "relu"), params)


@pytest.mark.parametrize("way", [bridge.step, lambda *a, **k: bridge.fit(*a, steps=3, **k)])
def test_a_failure_leaves_the_network_as_it_was(backend, way):
    network, x, y = network_and_data("cross_entropy")
    before = copy.deepcopy(network.params)
    with pytest.raises(NonFiniteError):
        way(network, x * np.nan, y, backend=backend, **SETTINGS)
    with pytest.raises(InputError, match="Label 3 is outside"):
        way(network, x, y * 0 + 3, backend=backend, **SETTINGS)
    assert_identical(network.params, before)
