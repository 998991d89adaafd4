import jax
import numpy as np
import pytest

import nnjax
from nnjax.errors import InputError, NnjaxError
from nnjax.telemetry import Counts

pytestmark = pytest.mark.core
double = jax.jit(lambda x: 2 * x)


def test_many_transfers_share_one_synchronization(backend, monkeypatch):
    waits, wait = [], jax.block_until_ready
    monkeypatch.setattr(jax, "block_until_ready", lambda x: waits.append(wait(x)))
    with jax.transfer_guard("disallow"), nnjax.batch(backend) as boundary:
        x = boundary.put({"a": np.ones(3, np.float32), "b": np.arange(2)})
        first, second = boundary.fetch(double(x["a"])), boundary.fetch({"b": double(x["b"])})
        boundary.wait(boundary.put(x))  # already there, so no upload
        assert not waits
        with pytest.raises(NnjaxError, match="has not been fetched"):
            _ = first.value
    assert len(waits) == 1
    assert (first.value.tolist(), second.value["b"].tolist()) == ([2, 2, 2], [0, 2])
    assert boundary.counts == Counts(2, 20, 2, 20, 1)


def test_a_loader_may_refill_its_buffer(backend):
    memory = np.zeros(4096 + 16, np.float32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][:4096]  # aligned, so that JAX would alias it
    with nnjax.batch(backend) as boundary:
        x = boundary.put(buffer)
        buffer[:] = 1
        fetched = boundary.fetch(x)
    assert not fetched.value.any()


def test_split_gives_each_device_its_rows():
    with nnjax.batch("cpu", devices=2) as boundary:
        rows, scalar = boundary.put((np.arange(4), 7), split=True)
        with pytest.raises(InputError, match="'x' has 3 rows, which 2 devices"):
            boundary.put({"x": np.arange(3)}, split=True)
    assert [shard.data.tolist() for shard in rows.addressable_shards] == [[0, 1], [2, 3]]
    assert [shard.data.tolist() for shard in scalar.addressable_shards] == [7, 7]


def test_an_error_passes_through_and_closes_the_boundary():
    boundary = nnjax.batch("cpu")
    with pytest.raises(ZeroDivisionError), boundary:
        _ = boundary.fetch(boundary.put(1.0)), 1 / 0
    assert boundary.counts.syncs == 0
    with pytest.raises(NnjaxError, match="closed"):
        boundary.put(1.0)


def test_fetching_what_is_then_donated_is_explained():
    def donate_too_early():
        with nnjax.batch("cpu") as boundary:
            x = double(boundary.put(np.ones(4)))
            boundary.fetch({"x": x})
            jax.jit(lambda x: x + 1, donate_argnums=0)(x)

    with pytest.raises(NnjaxError, match="'x' was donated"):
        donate_too_early()


@pytest.mark.parametrize(("leaf", "message"), [("text", "only numbers"), (2**40, "1099511627776")])
def test_what_a_device_cannot_hold_is_refused(leaf, message):
    with nnjax.batch("cpu") as boundary, pytest.raises(InputError, match=message):
        boundary.put({"x": leaf})
