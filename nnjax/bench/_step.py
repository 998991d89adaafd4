"""A training step beside PyTorch's, and what telemetry adds to one."""

import itertools
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from nnjax import runtime, telemetry
from nnjax.bench import _errors
from nnjax.bench._harness import (
    QUICK,
    TORCH_DEVICES,
    Contestant,
    Pace,
    Timing,
    attempt,
    contest,
    race,
)
from nnjax.bench.row_format import Row, skip
from nnjax.data import CharTokenizer, random_windows
from nnjax.errors import TelemetryError
from nnjax.losses import next_token_loss
from nnjax.recipes import sizing
from nnjax.recipes.recipe import PRESETS, Recipe
from nnjax.runtime import Backend
from nnjax.runtime.placement import Placement
from nnjax.training import init_state, make_step

RECIPE = PRESETS["nanogpt-cpu"]
_PEER_MODES = ("eager", "fused", "fused+bf16", "fused+compiled", "fused+compiled+bf16")
_TOLERANCE = 2e-2  # nats, which bf16 products stay well within
Windows = Callable[[int], Any]
_SCOPE_ROUNDS = 15


def run(text: str, backend: Backend, quick: bool) -> list[Row]:
    """nanoGPT's step in each of our precisions and each of PyTorch's modes, taking turns."""
    tokenizer = CharTokenizer.train(text)
    windows = random_windows(
        tokenizer.encode_array(text), batch=RECIPE.batch, context=RECIPE.context
    )
    task = RECIPE, tokenizer.vocab_size, windows, backend
    chosen = sizing.choose_precision(backend)  # what `nnjax train` uses here comes first
    precisions = [chosen] if quick else dict.fromkeys([chosen, "f32", "bf16"])
    ours = {f"nnjax {precision}": our_step(*task, precision) for precision in precisions}
    peers = {
        f"torch {mode}": peer_step(*task, mode) for mode in _PEER_MODES[: 2 if quick else None]
    }
    return contest(
        "step", backend.name, ours, peers, replace(QUICK, rounds=5) if quick else Pace(30)
    )


def telemetry_cost(backend: Backend) -> list[Row]:
    """The counters are too cheap to time alone, so the whole boundary that keeps them is timed."""
    recipe = PRESETS["quick"]
    counts = telemetry.Counts()
    batch = np.zeros((recipe.batch, recipe.context + 1), np.int32)
    step = our_step(recipe, 65, lambda _: batch, backend, sizing.choose_precision(backend))
    one = runtime.select_backend(backend, 1)

    def counted() -> None:
        with runtime.batch(one, counts=counts) as boundary:
            boundary.put(batch, split=True)

    ours = {
        "quick step": step,
        "put": Contestant(counted, "us"),
        "device_put": Contestant(lambda: jax.device_put(batch, one.split), "us"),
    }
    plain, light, bare = rows = contest("telemetry", backend.name, ours, {}, Pace())
    if not (plain.seconds and light.seconds and bare.seconds):
        return rows
    light.note = (
        f"beyond device_put, {(light.seconds - bare.seconds) / plain.seconds:.2%} of a step"
    )

    def under(scope: Callable[[], Any]) -> Callable[[], float]:
        def timed() -> float:
            with scope():
                return race({"": step.call}, Pace(1))[""].median

        return timed

    # A scope is process-wide, so the turns are whole scopes.
    turns = {
        "plain": under(nullcontext),
        "check": under(telemetry.check),
        "record": under(telemetry.record),
    }
    try:
        rounds = [{name: turn() for name, turn in turns.items()} for _ in range(_SCOPE_ROUNDS)]
    except TelemetryError as error:
        return [*rows, skip("telemetry", "under a scope", backend.name, error)]
    for name in ("check", "record"):
        more = statistics.median(each[name] / each["plain"] for each in rounds) - 1
        timing = Timing.of([each[name] for each in rounds]).fields("ms")
        note = f"{more:.0%} more than the quick step"
        rows.append(Row("telemetry", f"under {name}()", backend.name, note=note, **timing))
    return rows


def our_step(
    recipe: Recipe,
    vocab: int,
    windows: Windows,
    backend: Backend,
    precision: str,
    kernels: str = "auto",
) -> Contestant:
    """The step that `nnjax train` runs, from drawing the batch to reading the loss."""
    model = recipe.model(vocab)
    optimizer = recipe.make_optimizer()
    model = replace(model, precision=precision, implementation=kernels)
    cost = sizing.estimate(recipe, model)
    natively = sizing.trains_natively(recipe, model, backend, precision)
    devices = sizing.choose_devices(recipe, cost, backend, Placement(), natively)
    backend = runtime.select_backend(backend, devices)
    step = make_step(
        next_token_loss(model),
        optimizer,
        accumulate=recipe.accumulate,
        clip_norm=recipe.clip_norm,
        donate=backend.donates,
        sharding=backend.replicated,
    )
    placed = partial(jax.jit, out_shardings=backend.replicated)
    params = placed(lambda: model.init(jax.random.key(0)))()
    start = partial(init_state, loss_scaling=precision == "fp16")
    state = placed(lambda params: start(params, optimizer, jax.random.key(0)))(params)
    numbers = itertools.count()

    def take(batch: Any) -> float:
        nonlocal params, state
        with runtime.batch(backend) as boundary:
            params, state, metrics = step(params, state, boundary.put(batch, split=True))
            loss = boundary.fetch(metrics["loss"])
            boundary.wait(params)
        return float(loss.value)

    def error() -> float:
        """Of the step's own loss, on a batch whose rows are all alike."""
        before = jax.tree.map(np.array, params)
        batch = windows(0)
        return _errors.of_loss(model, before, batch[0], take(batch[[0] * len(batch)]))

    return Contestant(lambda: take(windows(next(numbers))), error=error, tolerance=_TOLERANCE)


def peer_step(
    recipe: Recipe, vocab: int, windows: Windows, backend: Backend, mode: str
) -> Contestant | str:
    def make() -> Contestant:
        from nnjax.bench._torch_gpt import GPT, Setup, make_step

        device = TORCH_DEVICES[backend.name]
        numbers = itertools.count()
        setup = Setup(**{each.name: getattr(recipe, each.name) for each in fields(Setup)})
        step = make_step(GPT(vocab, setup).to(device), device, mode)
        return Contestant(lambda: step(number := next(numbers), windows(number)))

    return attempt(make, "torch")
