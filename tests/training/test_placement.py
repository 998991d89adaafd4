import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnjax
from nnjax.errors import CheckpointError, InputError
from nnjax.formats import sharded_leaves
from nnjax.runtime import select_backend
from tests.helpers import (
    LLAMA,
    ROOT,
    assert_close,
    assert_identical,
    needs_telemetry,
    normal,
    random_params,
    random_tokens,
    run_python,
)


@needs_telemetry
def test_eight_devices_train_as_one_does_and_fsdp_moves_only_weights():
    runs = json.loads(run_python("-m", "tests.training.eight_devices", cwd=ROOT).stdout)
    one, data, fsdp = runs["one"], runs["data"], runs["fsdp"]
    assert one["losses"][-1] < one["losses"][0] - 0.2
    for run in (data, fsdp, runs["data=4,model=2"]):
        np.testing.assert_allclose(run["losses"], one["losses"], rtol=0, atol=1e-4)
        assert run["compiles"] == 1
    assert data["bytes"] == one["bytes"]
    assert fsdp["bytes"] == pytest.approx(one["bytes"] / 8, rel=0.01)

    assert {op for op, _ in data["collectives"]} == {"all-reduce"}
    assert {op for op, _ in fsdp["collectives"]} <= {"all-reduce", "all-gather", "reduce-scatter"}
    gathered = [
        shape for op, shapes in fsdp["collectives"] if op == "all-gather" for shape in shapes
    ]
    layers = {(32,), (96,), (128,), (32, 96), (32, 32), (32, 128), (128, 32)}
    assert {tuple(n for n in shape if n > 1) for shape in gathered} == layers | {(17, 32), (7, 32)}


@pytest.mark.core
def test_any_loss_trains_and_scores_fully_sharded():
    def loss_fn(params, seen, batch, key):
        hidden = jnp.tanh(batch @ params["w"]) @ params["odd"]
        return jnp.mean(hidden**2), ({}, seen + batch.mean(0))

    params, batches = {"w": normal(4, 6), "odd": normal(6, 3)}, [normal(8, 4)] * 3
    options = {"backend": "cpu", "model_state": np.zeros(4, np.float32)}
    one = nnjax.fit(loss_fn, params, optax.adam(0.1), batches, steps=3, **options)
    options |= {"placement": "fsdp"}
    two = nnjax.fit(loss_fn, params, optax.adam(0.1), batches, steps=3, **options)
    assert_close((two.params, two.state.model_state), (one.params, one.state.model_state))
    shares = jax.tree.map(lambda x: x.addressable_shards[0].data.shape, two.state.optimizer[0].mu)
    assert shares == {"w": (4, 3), "odd": (3, 3)}
    score = nnjax.training.evaluate(loss_fn, params, batches, **options)
    assert_close(score, one.history[0]["loss"])


def test_donated_parameters_are_not_copied(backend):
    params = jax.device_put({"w": jnp.ones(4)}, select_backend(backend).replicated)
    options = {"steps": 1, "backend": backend, "donate": True}
    nnjax.fit(lambda p, b, k: p["w"].sum(), params, optax.sgd(1), [0], **options)
    assert params["w"].is_deleted() == (backend != "metal")


@pytest.fixture
def sharded():
    with nnjax.batch("cpu", devices=2) as boundary:
        state = {"half": normal(4).astype(jnp.bfloat16), "whole": random_tokens(3)}
        return boundary.put((random_params(LLAMA), state), sharded=True)


def test_a_sharded_checkpoint_opens_on_the_host_or_on_other_devices(tmp_path, sharded):
    pytest.importorskip("orbax.checkpoint")
    params, state = sharded
    for _ in range(2):
        nnjax.save(tmp_path, LLAMA, params, state=state)
    [shards] = tmp_path.glob("shards-*")
    assert "sharded" in nnjax.formats.inspect(tmp_path)["format"]
    for devices in (None, 1, 2):
        loaded = nnjax.load(tmp_path, onto=devices and select_backend("cpu", devices))
        assert_identical((loaded.params, loaded.state), sharded)
        table = loaded.params["tokens"]["embedding"]
        assert (
            table.addressable_shards[0].data.shape == (17, 16 // devices)
            if devices
            else isinstance(table, np.ndarray)
        )

    with pytest.raises(CheckpointError, match="holds NaN"):
        nnjax.save(tmp_path, LLAMA, jax.tree.map(lambda x: x / 0, params))
    manifest = (tmp_path / "nnjax.json").read_text()
    (tmp_path / "nnjax.json").write_text(manifest.replace('"sum32": ', '"sum32": 1', 1))
    with pytest.raises(CheckpointError, match=r"'blocks/attention/out/kernel' has changed"):
        nnjax.load(tmp_path)
    for file in filter(os.path.isfile, shards.rglob("d/*")):
        file.write_bytes(b"")
    with pytest.raises(CheckpointError, match="is damaged"):
        nnjax.load(tmp_path)


def test_a_failed_sharded_save_keeps_the_earlier_checkpoint(tmp_path, sharded, monkeypatch):
    pytest.importorskip("orbax.checkpoint")
    nnjax.save(tmp_path, LLAMA, sharded[0])
    before, write = sorted(os.listdir(tmp_path)), sharded_leaves.Shards.write

    def fill_the_disk(self, path):
        write(self, path)
        raise OSError("No space left")

    monkeypatch.setattr(sharded_leaves.Shards, "write", fill_the_disk)
    with pytest.raises(CheckpointError, match="is intact"):
        nnjax.save(tmp_path, LLAMA, jax.tree.map(jnp.negative, sharded[0]))
    assert sorted(os.listdir(tmp_path)) == before
    assert_identical(nnjax.load(tmp_path).params, sharded[0])


def test_without_orbax_one_process_saves_whole_leaves(tmp_path, sharded, monkeypatch):
    monkeypatch.setattr(sharded_leaves.importlib.util, "find_spec", lambda name: None)
    nnjax.save(tmp_path, LLAMA, sharded[0])
    assert not [*tmp_path.glob("shards-*")]
    assert_identical(nnjax.load(tmp_path).params, sharded[0])


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.1:0", "127.0.0.1:99999", "a b:1"])
def test_a_coordinator_needs_a_host_and_a_port(address):
    with pytest.raises(InputError, match="HOST:PORT"):
        nnjax.runtime.join(address, processes=2, process=0)
