"""Budgets on nnjax's own loops. Each has twins that plant a fault and see it caught."""

import contextlib
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnjax
from nnjax import decoding, telemetry
from nnjax.data import random_windows
from nnjax.decoding import engine
from nnjax.errors import BudgetError, InputError
from nnjax.losses import next_token_loss
from nnjax.training import make_optimizer
from tests.helpers import LLAMA, needs_telemetry, random_params, random_tokens, run_python

pytestmark = needs_telemetry
MODEL = replace(LLAMA, depth=1, dropout=0.1)
STEADY = {"compiles": 0, "implicit": 0, "copies": 0, "live_buffers": 0, "live_bytes": 0}
negate = jax.jit(jnp.negative)


def train(budget, backend, steps, fault=lambda step, run: None, batches=None, devices=None):
    """`fit`, with a budget on the `steps` that follow the tenth."""
    with contextlib.ExitStack() as scope:
        seen = []

        def callback(run):
            if run.step == 10:
                seen.append(scope.enter_context(budget(**STEADY)))
            elif run.step == 10 + steps:
                scope.close()
            elif run.step > 10:
                fault(run.step, run)

        nnjax.fit(
            next_token_loss(MODEL),
            random_params(MODEL),
            make_optimizer("muon", 0.01),
            batches or random_windows(random_tokens(200), batch=4, context=8),
            steps=steps + 11,
            backend=backend,
            devices=devices,
            callback=callback,
        )
    return seen[0]


def test_training_is_steady_for_1000_steps(backend, budget):
    devices = 2 if backend == "cpu" else 1
    seen = train(budget, backend, 1000, devices=devices)
    assert (seen.executions, seen.uploads, seen.syncs) == (1000, 1000 * devices, 100)
    assert seen.readbacks == 100 * 4  # loss, weight, grad_norm and the divergence mark
    (runs,) = seen.programs.values()
    assert runs.reused == runs.donated > 0


def test_twin_a_hidden_read_in_training(backend, budget):
    with pytest.raises(
        BudgetError, match=r"(?s)implicit: 2,.*steady_state.py:\d+ .*run.state.step"
    ):
        train(budget, backend, 30, lambda step, run: int(run.state.step))


def test_twin_a_recompile_in_training(backend, budget):
    with pytest.raises(
        BudgetError, match=r"(?s)compiles: 1,.*batch went from \[4, 9\] to \[4, 8\]"
    ):
        train(budget, backend, 20, batches=lambda step: random_tokens(4, 9 - (step == 15)))


def test_twin_a_leak_in_training(backend, budget):
    kept = []
    negate(jax.device_put(np.int32(0), nnjax.runtime.select_backend(backend).replicated))
    with pytest.raises(BudgetError, match=r"(?s)^live_buffers: 2,.*kept.append.*live_bytes: 8,"):
        train(budget, backend, 30, lambda step, run: kept.append(negate(run.state.step)))


def generate(budget, backend, context, runs):
    """Generation, with a budget on the runs of 32 tokens that follow the first two."""
    model = replace(MODEL, context=context)
    prompt = [1] * 2049  # enough that the cache has its full size
    tokens = decoding.stream(model, random_params(model), prompt, max_tokens=10**6, backend=backend)
    next(tokens), next(tokens)
    with budget(**STEADY, uploads=0, readbacks=runs, syncs=runs):
        return sum(len(next(tokens)) for _ in range(runs))


@pytest.mark.parametrize("context", [32, 3200], ids=["past the context", "through the cache"])
def test_generation_is_steady_for_1000_tokens(backend, budget, context):
    assert generate(budget, backend, context, runs=32) == 1024


@pytest.mark.parametrize(
    ("fault", "failure"),
    [
        (lambda call, kept: int(call._report.steps), "implicit: 1,"),
        (lambda call, kept: jax.jit(lambda x: x + 1)(call._report.steps), "compiles: 1,"),
        (lambda call, kept: kept.append(call._report.steps), "live_buffers: 31,"),
    ],
    ids=["read", "recompile", "leak"],
)
def test_twins_faults_in_generation(backend, budget, monkeypatch, fault, failure):
    decode, kept = engine.Engine.decode, []

    def faulty(call, *arguments):
        with jax.transfer_guard("allow"):
            fault(call, kept)
        decode(call, *arguments)

    monkeypatch.setattr(engine.Engine, "decode", faulty)
    with pytest.raises(BudgetError, match=failure):
        generate(budget, backend, 32, runs=1)


@pytest.mark.core
def test_whole_runs_pass_a_strict_scope_and_the_light_counts_are_true(backend):
    params, windows = random_params(MODEL), random_windows(random_tokens(99), batch=2, context=8)
    with telemetry.record(strict=True) as seen:
        optimizer = make_optimizer("adamw", 0.01)
        run = nnjax.fit(
            next_token_loss(MODEL), params, optimizer, windows, steps=12, backend=backend
        )
        decoding.generate(
            MODEL, run.params, [1], max_tokens=20, backend=backend, counts=run.telemetry
        )
    assert vars(run.telemetry) == {name: getattr(seen, name) for name in vars(run.telemetry)}


def test_a_budget_needs_a_limit_and_does_not_hide_an_error(budget):
    with pytest.raises(InputError, match="cannot fail"), budget():
        pass
    with pytest.raises(KeyError), budget(uploads=0):
        raise KeyError(jax.device_put(1.0))


USERS_TEST = """
import jax.numpy as jnp

def test_loop(backend, budget):
    loss = jnp.ones(())
    with budget(readbacks=1):
        for _ in range(3):
            print(loss)
"""


def test_a_project_opts_in_to_the_plugin(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TEST)
    arguments = ("-m", "pytest", "--backend", "cpu")
    assert "unrecognized arguments" in run_python(*arguments, cwd=tmp_path, status=4).stderr
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["nnjax.testing"]')
    output = run_python(*arguments, cwd=tmp_path, status=1).stdout
    assert "readbacks: 3, and the budget is 1" in output
    assert "test_mine.py:8  print(loss)" in output
