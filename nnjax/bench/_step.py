"""A training step beside PyTorch's, and what telemetry adds to one."""

import importlib.util
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from nnjax import runtime, telemetry
from nnjax.bench._harness import Row, Timing, race, seconds, skip
from nnjax.data import CharTokenizer, random_windows
from nnjax.errors import TelemetryError
from nnjax.losses import next_token_loss
from nnjax.runtime import Backend
from nnjax.training import _sizing, init_state, make_step
from nnjax.training._recipe import PRESETS, Recipe

RECIPE = PRESETS["nanogpt-cpu"]
PEER_MODES = ("eager", "fused", "fused+bf16", "fused+compiled", "fused+compiled+bf16")
PEER_DEVICES = {"cpu": "cpu", "cuda": "cuda", "rocm": "cuda", "metal": "mps"}
_Contestant = tuple[Callable[[], None], float]  # a step, and the seconds that its first call took


def run(text: str, backend: Backend, modes: Sequence[str], rounds: int) -> list[Row]:
    """nanoGPT's step in each of our precisions and each of PyTorch's `modes`, taking turns."""
    tokenizer = CharTokenizer.train(text)
    ids = tokenizer.encode_array(text)
    windows = random_windows(ids, batch=RECIPE.batch, context=RECIPE.context)
    chosen = _sizing.choose_precision(backend)  # what `nnjax train` uses here comes first
    contestants = {
        f"nnjax {precision}": our_step(RECIPE, tokenizer.vocab_size, windows, backend, precision)
        for precision in dict.fromkeys([chosen, "f32", "bf16"])
    }
    skipped = []
    for mode in modes:
        try:
            contestants[f"torch {mode}"] = peer_step(
                RECIPE, tokenizer.vocab_size, windows, backend, mode
            )
        except (ImportError, RuntimeError, AssertionError) as error:  # PyTorch raises all three
            skipped.append(skip("step", f"torch {mode}", backend.name, str(error)))
    timings = race({name: call for name, (call, _) in contestants.items()}, rounds)

    def row(name: str, timing: Timing) -> Row:
        return Row(
            "step",
            name,
            backend.name,
            value=1000 * timing.median,
            unit="ms",
            spread=1000 * timing.spread,
            compile_seconds=contestants[name][1],
            speedup=timing.median / timings[f"nnjax {chosen}"].median,
        )

    return [*itertools.starmap(row, timings.items()), *skipped]


def telemetry_cost(backend: Backend) -> Iterator[Row]:
    """The counters are too cheap to time alone, so the whole boundary that keeps them is timed."""
    recipe, counts = PRESETS["quick"], telemetry.Counts()
    batch = np.zeros((recipe.batch, recipe.context + 1), np.int32)
    step, _ = our_step(recipe, 65, lambda _: batch, backend, _sizing.choose_precision(backend))
    one = runtime.select_backend(backend, 1)

    def counted() -> None:
        with runtime.batch(one, counts=counts) as boundary:
            boundary.put(batch, split=True)

    calls = {"step": step, "counted": counted, "bare": lambda: jax.device_put(batch, one.split)}
    times = {name: timing.median for name, timing in race(calls, 5).items()}
    row = partial(Row, "telemetry", backend=backend.name)
    yield row("quick step", value=1e3 * times["step"], unit="ms", speedup=1.0)
    added = times["counted"] - times["bare"]
    note = f"put beyond device_put: {added / times['step']:.2%} of a step"
    yield row("light counters", value=1e6 * added, unit="us", note=note)
    try:
        with telemetry.record():
            recorded = race({"step": step}, 5)["step"].median
    except TelemetryError as error:
        yield skip("telemetry", "under record()", backend.name, str(error))
    else:
        yield row(
            "under record()", value=1e3 * recorded, unit="ms", speedup=recorded / times["step"]
        )


def our_step(
    recipe: Recipe,
    vocab: int,
    windows: Callable[[int], Any],
    backend: Backend,
    precision: str,
    kernels: str = "auto",
) -> _Contestant:
    """The step that `nnjax train` runs, from drawing the batch to reading the loss."""
    model, optimizer = recipe.model(vocab), recipe.make_optimizer()
    devices = _sizing.choose_devices(recipe, _sizing.estimate(recipe, model), backend)
    backend = runtime.select_backend(backend, devices)
    step = make_step(
        next_token_loss(replace(model, precision=precision, implementation=kernels)),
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

    def call() -> None:
        nonlocal params, state
        with runtime.batch(backend) as boundary:
            batch = boundary.put(windows(next(numbers)), split=True)
            params, state, metrics = step(params, state, batch)
            boundary.fetch(metrics["loss"])
            boundary.wait(params)

    return call, seconds(call)


def peer_step(
    recipe: Recipe, vocab: int, windows: Callable[[int], Any], backend: Backend, mode: str
) -> _Contestant:
    require_peer()
    from nnjax.bench import _torch_gpt

    device, numbers = PEER_DEVICES[backend.name], itertools.count()
    setup = _torch_gpt.Setup(**{f.name: getattr(recipe, f.name) for f in fields(_torch_gpt.Setup)})
    step = _torch_gpt.make_step(_torch_gpt.GPT(vocab, setup).to(device), device, mode)

    def call() -> None:
        number = next(numbers)
        step(number, windows(number))

    return call, seconds(call)


def require_peer() -> None:
    if importlib.util.find_spec("torch") is None:
        raise ImportError('PyTorch is not installed; in the nnjax checkout: pip install ".[peers]"')
