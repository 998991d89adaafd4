import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnjax
from nnjax.errors import BackendError, InputError
from nnjax.planning import CARDS, _absent, absent_gpus, compile_for, plan_step
from nnjax.runtime import select_backend
from tests.helpers import (
    LLAMA,
    needs_plugin,
    needs_telemetry,
    random_params,
    random_tokens,
    run_nnjax,
)

MB = 2**20
SQUARE = jax.ShapeDtypeStruct((512, 512), jnp.float32)  # 1 MB


def offline(test):
    return needs_plugin(pytest.mark.offline(test))


@offline
@pytest.mark.parametrize("gpu", CARDS)
def test_every_card_compiles_a_product(gpu):
    report = compile_for(gpu.upper(), jnp.matmul, SQUARE, np.ones((512, 512)))
    assert (report.gemms, report.argument_bytes, report.fits) == (1, 2 * MB, True)
    assert report.vendor_gemms == (gpu == "t4")  # which XLA's own products do not support
    assert CARDS[gpu].kind in str(report)


@offline
@pytest.mark.parametrize(
    ("function", "megabytes"),
    [
        (lambda x, n: jnp.sin(x) * 2 + 1, 128),  # fused, so one read and one write
        (lambda x, n: x.sum(), 64),
        (lambda x, n: x[n] + 1, 2),
        (
            jax.jit(lambda x, n: x.at[n].set(1.0), donate_argnums=0),
            2,
        ),  # the old row stays if n is no index
        (lambda x, n: jax.lax.scan(lambda total, row: (total * row, None), x[0], x)[0], 64 * 3 + 2),
    ],
)
def test_the_bytes_that_move_are_those_counted_by_hand(function, megabytes):
    stack, index = jax.ShapeDtypeStruct((64, 512, 512), jnp.float32), np.int32(3)
    assert compile_for("h100", function, stack, index).moved_bytes / MB == pytest.approx(
        megabytes, rel=0.02
    )


@offline
def test_shardings_decide_the_memory_and_the_collectives():
    gpus = absent_gpus("h100", 8)
    report = compile_for(gpus, lambda x: x.sum(axis=0), SQUARE, shardings=[gpus.split])
    assert report.argument_bytes == MB // 8
    assert [(each.kind, each.bytes) for each in report.collectives] == [("all-reduce", 4 * 512)]
    assert not compile_for(gpus, lambda x: x.sum(axis=0), SQUARE).collectives


@offline
def test_fitting_goes_by_the_share_that_jax_takes(monkeypatch):
    large = jax.ShapeDtypeStruct((35, 2**28), jnp.float32)
    report = compile_for("h100", jnp.negative, large)
    assert (report.total_bytes, report.fits) == (70 * 2**30, False)
    assert "XLA_CLIENT_MEM_FRACTION=0.95" in str(report)
    assert compile_for("h100", jax.jit(jnp.negative, donate_argnums=0), large).fits
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.95")
    assert report.fits


@offline
def test_what_would_be_compiled_for_the_cpu_is_refused():
    with pytest.raises(InputError, match="Pass an array"):
        compile_for("h100", lambda: jnp.ones(3))


@offline
def test_the_self_test_notices_a_private_name_that_no_longer_acts(monkeypatch):
    from jax.experimental.mosaic.gpu import utils

    monkeypatch.setattr(utils, "get_arch", lambda: utils.Arch(9, 0))
    with pytest.raises(BackendError, match=r"Mosaic's capability is \(9, 0\)"):
        _absent._self_test.__wrapped__(CARDS["a100"])


@offline
def test_train_plans_for_absent_gpus_and_writes_nothing(tmp_path):
    shape = "--style", "llama", "--width", 4096, "--depth", 32, "--heads", 32, "--remat"
    command = "train", "--plan", "--for", "H100", "--devices", 8, *shape, "--optimizer", "adamw"
    whole = run_nnjax(*command, cwd=tmp_path, status=1)
    assert all(words in whole.stdout for words in ("does not fit", "--placement fsdp"))
    assert "Traceback" not in whole.stderr
    split = json.loads(run_nnjax(*command, "--placement", "fsdp", "--json", cwd=tmp_path).stdout)
    assert (split["fits"], split["devices"]) == (True, 8)
    assert split["argument_bytes"] == pytest.approx(12 * 6.44e9 / 8, rel=0.01)
    assert not [*tmp_path.iterdir()]


@needs_telemetry
@pytest.mark.parametrize("placement", ["data", "fsdp", "model=2"])
def test_the_plan_is_the_step_that_fit_runs(placement):
    loss_fn, params, batch = (
        nnjax.losses.next_token_loss(LLAMA),
        random_params(LLAMA),
        random_tokens(4, 9),
    )
    arguments, backend = (loss_fn, params, optax.adam(0.1)), select_backend("cpu", 2)
    options = {"placement": placement, "accumulate": 2, "frozen": ["tokens"]}
    report = plan_step(*arguments, batch, gpu=backend, **options)
    with nnjax.telemetry.record() as seen:
        nnjax.fit(*arguments, [batch], steps=1, backend=backend, **options)
    [ran] = {e.program for e in seen.events if e.program and "step" in e.program.name}
    assert (report.kernels, report.temporary_bytes) == (ran.kernels, ran.temporary_bytes)


def test_mistakes_are_named(tmp_path):
    with pytest.raises(InputError, match=r"t4, .*h100.*got 'h1000'"):
        absent_gpus("h1000")
    with pytest.raises(InputError, match="devices"):
        absent_gpus("h100", 10**6)
    train = partial(run_nnjax, "train", cwd=tmp_path, status=1)
    assert "Add --plan" in train("--for", "h100").stderr
