import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnjax
from nnjax import DenseSession, bridge
from nnjax.errors import InputError
from tests.helpers import GPT2, assert_close, needs_telemetry, network_and_data, normal

NETWORK = network_and_data("squared_error")[0]


@pytest.mark.core
def test_every_kind_of_source_predicts_as_numpy_does(backend, tmp_path):
    nnjax.save(tmp_path, *bridge.to_jax(NETWORK))
    for source in (NETWORK, bridge.to_jax(NETWORK), tmp_path, str(tmp_path), nnjax.load(tmp_path)):
        session = DenseSession(source, backend)
        assert_close(session.predict(normal(5, 4).tolist()), NETWORK.predict(normal(5, 4)), 1e-5)


@settings(max_examples=10)
@given(st.lists(st.integers(0, 5), max_size=2) | st.just([8200]))
def test_any_number_of_rows_in_any_arrangement(backend, shape):
    rows = normal(*shape, 4)
    assert_close(DenseSession(NETWORK, backend).predict(rows), NETWORK.predict(rows), 1e-5)


def test_the_session_keeps_its_own_weights(backend):
    model, params = bridge.to_jax(NETWORK)
    params = jax.device_put(params, nnjax.runtime.select_backend(backend).devices[0])
    session = DenseSession((model, params), backend)
    jax.jit(lambda p: jax.tree.map(lambda x: -x, p), donate_argnums=0)(params)
    assert_close(session.predict(normal(2, 4)), NETWORK.predict(normal(2, 4)), 1e-5)


@needs_telemetry
def test_a_prediction_moves_only_its_rows_and_results(backend, budget):
    session = DenseSession(NETWORK, backend)
    with budget(uploads=32, readbacks=32, syncs=32, implicit=0, copies=0, compiles=6) as seen:
        for rows in range(1, 33):
            session.predict(normal(rows, 4))
    assert {event.detail[-3:] for event in seen.of("upload")} == {" 4]"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1, 2, 3]], "4 numbers"),
        ([[1, 2, 3, 4], [1]], "equally many"),
        ([["a"] * 4], "must be numbers"),
        ([[1, 2, None, 4]], r"\[0, 2\] is missing"),
        ([[1e39, 2, 3, 4]], "not finite"),
    ],
)
def test_bad_rows_are_named(rows, message):
    with pytest.raises(InputError, match=message):
        DenseSession(NETWORK).predict(rows)


def test_a_language_model_is_refused():
    with pytest.raises(InputError, match="got a Decoder"):
        DenseSession(nnjax.formats.Loaded(GPT2, np.zeros(1)))
