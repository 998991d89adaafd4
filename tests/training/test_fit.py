import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnjax
from nnjax.data import consecutive_windows, random_windows
from nnjax.errors import CheckpointError, InputError, NonFiniteError
from nnjax.losses import next_token_loss
from nnjax.training import OutOfBatchesError, evaluate, make_optimizer, make_schedule
from tests import oracles
from tests.helpers import (
    GPT2,
    LLAMA,
    assert_close,
    assert_identical,
    compilations,
    random_params,
    random_tokens,
)

WINDOWS = random_windows(random_tokens(200), batch=4, context=8)


def pull(params, batch, key):
    return jnp.sum((params["w"] - batch) ** 2)


def fit(batches=lambda step: 1.0, steps=4, loss_fn=pull, params=None, **options):
    params = params or {"w": np.zeros(2, np.float32)}
    return nnjax.fit(loss_fn, params, optax.sgd(0.25), batches, steps=steps, **options)


@pytest.mark.core
def test_a_decoder_learns_a_cycle_and_continues_it(backend):
    run = nnjax.fit(
        next_token_loss(LLAMA),
        LLAMA.init(jax.random.key(0)),
        optax.adam(0.02),
        random_windows(np.arange(100) % 7, batch=4, context=LLAMA.context),
        steps=60,
        backend=backend,
    )
    assert run.history[0]["loss"] > 2.5 > 0.1 > run.history[-1]["loss"]
    devices = {
        device for leaf in jax.tree.leaves((run.params, run.state)) for device in leaf.devices()
    }
    assert devices == set(run.backend.devices)
    new = nnjax.decoding.generate(
        LLAMA, run.params, [5], max_tokens=20, temperature=0, backend=backend
    )
    assert new == [(6 + i) % 7 for i in range(20)]


@pytest.mark.core
@pytest.mark.parametrize(("name", "devices"), [("adamw", 1), ("muon", 2)])
def test_5_steps_a_checkpoint_and_5_more_equal_10(tmp_path, name, devices):
    model = replace(GPT2, dropout=0.2, depth=1)
    optimizer = make_optimizer(name, make_schedule("cosine", 0.01, 10, warmup=7), weight_decay=0.1)

    def train(params, steps, **options):
        options |= {"steps": steps, "backend": "cpu", "devices": devices}
        return nnjax.fit(next_token_loss(model), params, optimizer, WINDOWS, **options)

    whole, half = (train(random_params(model), n, key=jax.random.key(3)) for n in (10, 5))
    nnjax.save(tmp_path, model, half.params, state=half.state)
    loaded = nnjax.load(tmp_path)
    assert_identical(train(loaded.params, 10, resume=loaded.state).params, whole.params)


@pytest.mark.core
@pytest.mark.parametrize("accumulate", [1, 2])
def test_two_devices_train_as_one_does(accumulate):
    arguments = next_token_loss(LLAMA), random_params(LLAMA), optax.sgd(0.1), WINDOWS
    one = nnjax.fit(*arguments, steps=3, backend="cpu")
    two = nnjax.fit(*arguments, steps=3, backend="cpu", devices=2, accumulate=accumulate)
    assert_close(two.params, one.params)
    assert len(two.params["head"]["kernel"].devices()) == 2


@pytest.mark.core
def test_shared_buffers_and_a_second_call_leave_the_callers_arrays_usable(backend):
    shared = jnp.zeros(2)
    params, key = {"w": shared, "tied": shared}, jax.random.key(1)
    first, second = (fit(params=params, key=key, backend=backend) for _ in range(2))
    assert_identical(first.params, second.params)
    assert (shared.tolist(), key.is_deleted()) == ([0, 0], False)
    again = fit(params=first.params, resume=first.state, steps=6, backend=backend)
    assert_close((first.params["w"], again.params["w"]), (np.full(2, 15 / 16), np.full(2, 63 / 64)))
    assert int(first.state.step) == 4


def test_the_run_reuses_its_own_buffers(backend):
    seen = []
    fit(log_every=1, backend=backend, callback=lambda run: seen.append(run.params["w"]))
    assert [w.is_deleted() for w in seen] == [backend != "metal"] * 3 + [False]


@pytest.mark.core
def test_metrics_are_read_only_at_logging_points_and_nothing_compiles_again(backend):
    compiled = []
    with compilations() as count:
        run = fit(
            steps=25,
            params={"w": 0.0},
            backend=backend,
            callback=lambda _: compiled.append(count()),
        )
    assert [row["step"] for row in run.history] == [1, 10, 20, 25]
    assert compiled == [compiled[0]] * 4
    counts = run.telemetry
    # Up go the weight and each batch; back come loss, grad_norm and the divergence mark.
    assert (counts.uploads, counts.readbacks, counts.syncs) == (1 + 25, 4 * 3, 4)


def test_the_guard_covers_the_step_but_not_batches_or_callbacks(backend):
    def upload(_):
        return float(jnp.sin(np.float32(1)))

    assert fit(upload, callback=upload, backend=backend).step == 4

    def bring_home(run):
        run.params = jax.device_get(run.params)

    with pytest.raises(Exception, match="Disallowed host-to-device transfer"):
        fit(callback=bring_home, backend=backend)


def test_a_loss_may_close_over_device_arrays_and_is_traced_once(backend):
    target, guards = jnp.ones(2), []

    def loss_fn(params, batch, key):
        guards.append(jax.config.jax_transfer_guard_device_to_host)
        return pull(params, target, key)

    assert_close(fit(loss_fn=loss_fn, backend=backend).params["w"], np.full(2, 15 / 16))
    assert guards == [None]


def test_the_next_batch_is_made_before_the_step_is_awaited_and_none_is_wasted():
    events = []
    batches = (events.append(f"batch {n}") or 1.0 for n in itertools.count(1))
    fit(batches, steps=2, log_every=1, callback=lambda run: events.append(f"read {run.step}"))
    assert events == ["batch 1", "batch 2", "read 1", "read 2"]


def test_a_loader_may_refill_its_buffer(backend):
    buffer = np.zeros(4096, np.float32)

    def refill(step):
        buffer[:] = step
        return buffer

    run = fit(refill, 6, lambda p, batch, key: -4 * p["w"].sum() * batch.mean(), backend=backend)
    assert_close(run.params["w"], np.full(2, 0 + 1 + 2 + 3 + 4 + 5))


@pytest.mark.core
def test_a_non_finite_loss_between_logging_points_stops_the_run_before_any_callback(backend):
    def loss_fn(params, batch, key):
        return pull(params, 1.0, key) + batch  # the gradient stays finite, so the loss recovers

    logged = []
    with pytest.raises(NonFiniteError, match=r"at step 13\. First, NaN came in with batch"):
        fit(
            lambda step: np.nan if step == 12 else 0.0,
            30,
            loss_fn,
            backend=backend,
            callback=lambda run: logged.append(run.step),
        )
    assert logged == [1, 10]


def test_model_state_is_carried_and_resumed(backend):
    def loss_fn(params, total, batch, key):
        return pull(params, batch, key), ({"before": total}, total + batch)

    options = {"loss_fn": loss_fn, "model_state": 0.0, "backend": backend}
    run = fit(float, 3, **options)
    run = fit(float, 5, params=run.params, resume=run.state, **options)
    assert (float(run.state.model_state), run.history[-1]["before"]) == (10, 6)


def test_should_stop_makes_the_step_the_last():
    answers = iter([False, False, True])
    run = fit(steps=100, should_stop=lambda: next(answers))
    assert (run.step, int(run.state.step), run.history[-1]["step"]) == (3, 3, 3)


@pytest.mark.parametrize("log_every", [1, 3])
def test_a_stop_that_a_callback_asks_for_ends_on_its_step(log_every):
    seen, drawn = [], []
    run = fit(
        lambda step: drawn.append(step) or 1.0,
        steps=100,
        log_every=log_every,
        callback=lambda run: seen.append(run.step),
        should_stop=lambda: 3 in seen,
    )
    assert (run.step, int(run.state.step), seen[-1], drawn) == (3, 3, 3, [0, 1, 2])


def test_a_forgotten_model_state_is_named():
    def loss_fn(params, total, batch, key):
        return pull(params, batch, key), ({}, total + batch)

    with pytest.raises(InputError, match="pass model_state="):
        fit(loss_fn=loss_fn)
    with pytest.raises(InputError, match="Add the state"):
        fit(model_state=0.0)
    run = fit(loss_fn=loss_fn, model_state=0.0)
    with pytest.raises(CheckpointError, match="had a model_state"):
        fit(steps=8, loss_fn=loss_fn, resume=run.state)
    with pytest.raises(CheckpointError, match="had another model_state"):
        fit(steps=8, loss_fn=loss_fn, resume=run.state, model_state=np.zeros(2, np.float32))


def test_evaluate_gives_the_weighted_mean_of_each_metric(backend):
    def loss_fn(params, batch, key):
        return batch[0], {"weight": batch[1], "pair": batch, "right": batch[0] > 2}

    batches = np.array([[1, 3], [np.nan, 0], [5, 1]], np.float32)
    result = evaluate(loss_fn, {}, batches, backend=backend)
    assert result == 2
    assert_close(result.metrics, {"loss": 2, "weight": 4, "pair": np.r_[2, 2.5], "right": 0.25})


def test_batches_that_run_out_lose_no_training():
    with pytest.raises(OutOfBatchesError, match="after 2 of 4") as caught:
        fit(iter([1.0, 1.0]))
    assert_close(caught.value.run.params["w"], np.full(2, 0.75))
    with pytest.raises(InputError, match="2 batches for 4 steps"):
        fit([1.0, 1.0])


def test_a_resume_that_cannot_be_exact_is_refused():
    run = fit()
    with pytest.raises(InputError, match="iterable"):
        fit(itertools.repeat(1.0), 8, resume=run.state)
    with pytest.raises(InputError, match="past steps=2"):
        fit(steps=2, resume=run.state)
    with pytest.raises(CheckpointError, match=r"does not fit this optimizer.*count"):
        nnjax.fit(pull, run.params, optax.adam(0.1), float, steps=8, resume=run.state)


@pytest.mark.core
def test_evaluate_is_the_mean_over_every_token_without_dropout(backend):
    model, params, ids = replace(GPT2, dropout=0.5), random_params(GPT2), random_tokens(101)
    losses = [
        oracles.cross_entropy(
            oracles.decoder(GPT2, oracles.wide(params), window[None, :-1]), window[None, 1:]
        )
        for window in (ids[start : start + 13] for start in range(0, 100, 12))
    ]
    batches = consecutive_windows(ids, batch=4, context=12)
    actual = evaluate(next_token_loss(model), params, batches, backend=backend)
    assert_close(actual, np.concatenate(losses, axis=1).mean())
    with pytest.raises(InputError, match="nothing to evaluate"):
        evaluate(pull, {"w": 0.0}, [], backend=backend)
