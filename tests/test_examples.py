"""Other libraries' models under `fit`, the boundary and telemetry."""

import runpy
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest

import nnjax
from nnjax.training import decay_mask, evaluate
from tests.helpers import ROOT, assert_close, named_leaves, need_nnx, needs_telemetry

pytestmark = needs_telemetry


@pytest.fixture(scope="module", params=["linen", "nnx", "equinox"])
def example(request):
    if request.param == "equinox":
        pytest.importorskip("equinox")
    if request.param == "nnx":
        need_nnx()
    path = ROOT / f"examples/with_{request.param}.py"
    return SimpleNamespace(**runpy.run_path(str(path), run_name="__main__"))


def fit(example, **options):
    given = {"params": example.params, "optimizer": example.optimizer, "batches": example.batches}
    return nnjax.fit(example.loss_fn, model_state=example.model_state, **given | options)


def test_it_learns_and_tracks_the_datas_statistics(example):
    run, x = example.run, example.x
    everything = [{"x": x, "y": (x[:, 0] > x[:, 1]).astype(int)}]
    assert (
        evaluate(example.loss_fn, run.params, everything, model_state=run.state.model_state) < 0.1
    )
    with nnjax.batch() as boundary:
        state = boundary.fetch(run.state.model_state)
    vectors = [leaf for leaf in jax.tree.leaves(state.value) if leaf.shape == (4,)]
    assert_close(sorted(vectors, key=np.sum), [x.mean(0), x.var(0)], 0.1)


def test_dropout_differs_at_each_step_and_no_step_moves_data_or_compiles(example):
    same = [example.batches(0)] * 4
    with nnjax.telemetry.record(strict=True) as seen:
        run = fit(example, optimizer=optax.sgd(0), batches=same, steps=4, log_every=1)
    assert len({row["loss"] for row in run.history}) == 4
    assert sum("jit(step)" in event.detail for event in seen.events if event.kind == "compile") == 1
    assert seen.readbacks == run.telemetry.readbacks


def test_a_run_resumed_fully_sharded_equals_an_unbroken_one(example):
    with nnjax.batch("cpu") as boundary:
        half = boundary.fetch(vars(fit(example, steps=50, backend="cpu")) | {"backend": None})
    resume = {"params": half.value["params"], "resume": half.value["state"]}
    run = fit(example, steps=100, backend="cpu", placement="fsdp", **resume)
    assert len(run.backend.devices) == 2

    def numbers(run):
        leaves = jax.tree.leaves((run.params, run.state.model_state))
        return [x for x in leaves if not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)]

    assert_close(numbers(run), numbers(example.run), 2e-3)


def test_decay_finds_an_nnx_models_kernels():
    nnx = need_nnx()
    mask = named_leaves(decay_mask(nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))))
    assert mask == {"bias/value": False, "kernel/value": True}
