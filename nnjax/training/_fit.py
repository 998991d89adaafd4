"""The training loop."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nnjax import runtime
from nnjax._checks import check_int
from nnjax._tree import Tree, restore
from nnjax.errors import InputError, NonFiniteError
from nnjax.runtime import Backend
from nnjax.telemetry import Counts
from nnjax.training._state import TrainState, init_state
from nnjax.training._step import LossFn, Metrics, make_step

Batches = Iterable[Tree] | Callable[[int], Tree]
_END = object()


@dataclass
class Run:
    """A run so far. `params` and `state` are on the backend; everything else is on the host."""

    params: Tree
    state: TrainState
    step: int
    backend: Backend
    telemetry: Counts
    # A row for each logging point: `step`, `step_seconds` and the metrics of that step.
    history: list[dict[str, Any]] = field(default_factory=list)

    @property
    def step_seconds(self) -> float | None:
        """The median time of a step between synchronizations, the compiling step left out."""
        times = [row["step_seconds"] for row in self.history[1:]]
        return statistics.median(times) if times else None


class OutOfBatchesError(InputError):
    """The batches ended before the last step. `run` holds the training up to there."""

    def __init__(self, run: Run, steps: int) -> None:
        super().__init__(
            f"The batches ended after {run.step} of {steps} steps. Repeat them with "
            "itertools.cycle, or lower steps. This error's `run` holds the training so far."
        )
        self.run = run


def fit(
    loss_fn: LossFn,
    params: Tree,
    optimizer: optax.GradientTransformation,
    batches: Batches,
    *,
    steps: int,
    key: jax.Array | None = None,
    backend: str | Backend = "auto",
    devices: int | None = None,
    accumulate: int = 1,
    clip_norm: float | None = None,
    frozen: Sequence[str] = (),
    model_state: Tree = None,
    resume: Tree = None,
    log_every: int = 10,
    callback: Callable[[Run], None] | None = None,
    should_stop: Callable[[], bool] | None = None,
    counts: Counts | None = None,
) -> Run:
    """Train until step `steps`, with the parameters and optimizer state resident on a backend.

    `loss_fn`, `optimizer`, `accumulate`, `clip_norm` and `frozen` are as in `make_step`. The
    caller's arrays are copied once and stay usable.

    Args:
        batches: an iterable of batches, or a function from the step (from 0) to its batch.
        key: the source of each step's key; by default `jax.random.key(0)`.
        devices: split each batch's rows over this many local devices.
        model_state: state that is carried but not trained, such as running statistics.
        resume: an earlier `run.state`, or the `state` of a loaded checkpoint, to go on from.
        log_every: metrics are read after the first step, the last, and each multiple of this.
        callback: called at each logging point. The next step reuses the memory of
            `run.params` and `run.state`, so fetch or copy what must outlive the call.
        should_stop: asked after each step; True makes that step the last.
        counts: counters to add to, instead of fresh ones.

    Raises:
        NonFiniteError: at the first logging point after a loss or gradient that is not finite,
            before `callback` can save anything.

    >>> def loss_fn(params, batch, key):
    ...     return (params["w"] - batch) ** 2
    >>> run = fit(loss_fn, {"w": 0.0}, optax.sgd(0.5), lambda step: 3.0, steps=2, backend="cpu")
    >>> float(run.params["w"]), [row["loss"] for row in run.history]
    (3.0, [9.0, 0.0])
    """
    check_int("steps", steps, high=2**31 - 1)
    check_int("log_every", log_every)
    if resume is not None and not callable(batches):
        raise InputError(
            "An iterable of batches cannot be resumed exactly, since its position is unknown. "
            "Pass a function from the step to its batch."
        )
    if isinstance(batches, Sized) and not callable(batches) and len(batches) < steps:
        raise InputError(
            f"There are {len(batches)} batches for {steps} steps. "
            "Repeat them with itertools.cycle, or lower steps."
        )
    backend = runtime.select_backend(backend, devices)
    step_fn = make_step(
        loss_fn,
        optimizer,
        accumulate=accumulate,
        clip_norm=clip_norm,
        frozen=frozen,
        donate=backend.donates,
        sharding=backend.replicated,
    )
    run = _start(params, optimizer, key, model_state, resume, backend, counts or Counts())
    if run.step > steps:
        raise InputError(f"The run is at step {run.step}, past steps={steps}; raise steps.")

    feed = _feed(batches, range(run.step, steps), run)
    batch = next(feed, _END)
    logged_step, logged_time = run.step, time.perf_counter()
    if batch is not _END:
        # Lowering reads the arrays that loss_fn closes over, which on a GPU the guard would refuse.
        step_fn.lower(run.params, run.state, batch)  # type: ignore[attr-defined]
    while batch is not _END:
        with jax.transfer_guard("disallow"):
            run.params, run.state, metrics = step_fn(run.params, run.state, batch)
        run.step += 1
        stopping = should_stop is not None and should_stop()
        # The step runs asynchronously, so the next batch is made and uploaded meanwhile.
        batch = _END if stopping else next(feed, _END)

        if batch is _END or run.step % log_every == 0 or not run.history:
            row = _read(run, metrics)
            seconds = (time.perf_counter() - logged_time) / (run.step - logged_step)
            run.history.append(row | {"step": run.step, "step_seconds": seconds})
            if callback is not None:
                callback(run)
            logged_step, logged_time = run.step, time.perf_counter()
        if stopping:
            return run
    if run.step < steps:
        raise OutOfBatchesError(run, steps)
    return run


def _start(
    params: Tree,
    optimizer: optax.GradientTransformation,
    key: jax.Array | None,
    model_state: Tree,
    resume: Tree,
    backend: Backend,
    counts: Counts,
) -> Run:
    """Put the parameters and state on the backend, in buffers that the run may donate."""

    def own(params: Tree, state: TrainState) -> tuple[Tree, TrainState]:
        # Dropping weak types here keeps the second step from compiling again.
        return jax.tree.map(lambda x: jnp.array(x, x.dtype), (params, state))

    def fresh(params: Tree, key: jax.Array | None, model_state: Tree) -> tuple[Tree, TrainState]:
        key = jax.random.key(0) if key is None else key
        return own(params, init_state(params, optimizer, key, model_state))

    with runtime.batch(backend, counts=counts) as boundary:
        params, key, model_state = boundary.put((params, key, model_state))
        if resume is None:
            prepare = jax.jit(fresh, out_shardings=backend.replicated)
            params, state = prepare(params, key, model_state)
            return Run(params, state, 0, backend, counts)
        _, template = jax.eval_shape(fresh, params, key, model_state)
        state = restore(template, resume, "The state to resume does not fit this optimizer")
        params, state = jax.jit(own, out_shardings=backend.replicated)(params, boundary.put(state))
        step = boundary.fetch(state.step)
    return Run(params, state, int(step.value), backend, counts)


def _feed(batches: Batches, steps: range, run: Run) -> Iterator[Tree]:
    """The steps' batches, on the backend. No batch is drawn past the last step."""
    source = map(batches, steps) if callable(batches) else batches
    for _, batch in zip(steps, source, strict=False):
        with runtime.batch(run.backend, counts=run.telemetry) as boundary:
            batch = boundary.put(batch, split=True)
        yield batch


def _read(run: Run, metrics: Metrics) -> Metrics:
    """Wait for the step and fetch its metrics, unless the run has diverged."""
    with runtime.batch(run.backend, counts=run.telemetry) as boundary:
        fetched = boundary.fetch((metrics, run.state.diverged_at))
    metrics, diverged_at = fetched.value
    if diverged_at:
        raise NonFiniteError(
            f"The loss or its gradient was not finite at step {diverged_at}. Lower the learning "
            "rate, and check the batches for NaN and for ids outside the vocabulary."
        )
    return jax.tree.map(lambda x: x.item() if x.ndim == 0 else x, metrics)
