"""The training loop."""

import inspect
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nnjax import runtime
from nnjax._checks import check_int
from nnjax._tree import Tree, named_leaves, restore
from nnjax.errors import CheckpointError, InputError, RewardError
from nnjax.runtime import Backend
from nnjax.runtime.cluster import largest
from nnjax.runtime.memory import memory_explained, planned_bytes, require_room
from nnjax.telemetry import Counts
from nnjax.training._post_mortem import RecentBatches, diverged
from nnjax.training._state import TrainState, init_state
from nnjax.training._step import LossFn, Metrics, make_step
from nnjax.training.layout import state_layout, take_devices

Batches = Iterable[Tree] | Callable[..., Tree]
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
    steps: int = 0  # at which it is to end

    @property
    def step_seconds(self) -> float | None:
        """The median time of a step between synchronizations, the compiling step left out."""
        times = [row["step_seconds"] for row in self.history[1:]]
        return statistics.median(times) if times else None


Callback = Callable[[Run], object]


class OutOfBatchesError(InputError):
    """The batches ended before the last step. `run` holds the training up to there."""

    def __init__(self, run: Run, steps: int) -> None:
        super().__init__(
            f"The batches ended after {run.step} of {steps} steps. Repeat them with "
            "itertools.cycle, or lower steps. This error's `run` holds the training so far."
        )
        self.run = run


@memory_explained()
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
    placement: str = "data",
    model: Any = None,
    accumulate: int = 1,
    clip_norm: float | None = None,
    frozen: Sequence[str] = (),
    loss_scaling: bool = False,
    model_state: Tree = None,
    resume: Tree = None,
    donate: bool = False,
    log_every: int = 10,
    callback: Callback | Sequence[Callback] | None = None,
    should_stop: Callable[[], bool] | None = None,
    counts: Counts | None = None,
) -> Run:
    """Train until step `steps`, with the parameters and optimizer state resident on a backend.

    Args:
        loss_fn: `(params, batch, key)` to a loss or `(loss, metrics)`.
        params: any pytree. Its arrays are copied once, and stay usable.
        optimizer: any Optax optimizer.
        batches: an iterable of batches, or a function from the step (from 0) to its batch. With
            several processes, each gives its own share of the rows. A function that has an argument
            named `run` is given the run so far, to draw from the model as `Rollouts` does.
        steps: the last step, counted from the start of the run.
        key: the source of each step's key; by default `jax.random.key(0)`.
        backend: a name such as `cuda`, or a `Backend`.
        devices: split each batch's rows over this many devices. By default one, and all of them
            with `fsdp`, a model axis or several processes.
        placement: `data` keeps the whole model on each device. `fsdp` gives each a share of the
            parameters and of the optimizer's state. A mesh, such as `data=2,model=4`, adds tensor
            parallelism: groups of four devices share each layer, and two groups share the rows.
        model: for a mesh, whose parts say how the leaves split. By default `loss_fn.model`, which
            `next_token_loss` sets.
        accumulate, clip_norm, frozen: as in `make_step`.
        loss_scaling: for fp16; see `init_state`.
        model_state: state that is carried but not trained, such as running statistics. The loss
            function then takes and returns it, as `make_step` describes.
        resume: an earlier `run.state`, or the `state` of a loaded checkpoint, to go on from.
        donate: give up those of `params` and `resume` that are on the backend, to save the copy.
        log_every: metrics are read after the first step, the last, and each multiple of this.
        callback: a function of the run, or several, called at each logging point. The next step
            reuses the memory of `run.params` and `run.state`, so fetch what must outlive the call.
        should_stop: asked after each step and its callbacks; True makes that step the last.
            Several processes are asked only at logging points, and stop together if one says so.
        counts: counters to add to, instead of fresh ones.

    Returns:
        The `Run`, with the trained `params`, the `state` to resume from, and the `history`.

    Raises:
        NonFiniteError: at the first logging point after a loss or gradient that is not finite,
            before `callback` can save anything. It names the operation where that arose.
        RewardError: if the function for `batches` does. Its `run` holds the training so far.
        OutOfMemoryError: naming the arguments that help.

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
    backend, sharded = take_devices(backend, devices, placement, model, loss_fn)
    callbacks = [callback] if callable(callback) else callback or ()

    def begin(params: Tree, key: jax.Array | None, model_state: Tree) -> TrainState:
        key = jax.random.key(0) if key is None else key
        return init_state(
            params, optimizer, key, model_state, frozen=frozen, loss_scaling=loss_scaling
        )

    boundary = runtime.batch(backend, counts=counts)
    run = _start(begin, (params, key, model_state), resume, boundary, sharded, donate)
    run.steps = steps
    if run.step > steps:
        raise InputError(f"The run is at step {run.step}, past steps={steps}; raise steps.")
    step_fn: Any = make_step(
        loss_fn,
        optimizer,
        accumulate=accumulate,
        clip_norm=clip_norm,
        frozen=frozen,
        donate=backend.donates,
        sharding=state_layout(run.params, run.state, backend, sharded),
    )

    feed = _feed(batches, range(run.step, steps), run)
    batch = next(feed, _END)
    recent = RecentBatches()
    logged_step, logged_time = run.step, time.perf_counter()

    def log(metrics: Metrics) -> None:
        nonlocal logged_step, logged_time
        row, diverged_at = _read(run, metrics)
        if diverged_at:
            raise diverged(step_fn, run.params, run.state, diverged_at, recent)
        recent.clear()
        seconds = (time.perf_counter() - logged_time) / (run.step - logged_step)
        run.history.append(row | {"step": run.step, "step_seconds": seconds})
        for call in callbacks:
            call(run)
        logged_step, logged_time = run.step, time.perf_counter()

    def next_batch(metrics: Metrics) -> Tree:
        try:
            return next(feed, _END)
        except RewardError:
            if run.step > logged_step:
                log(metrics)
            raise

    def told_to_stop() -> bool:
        return should_stop is not None and bool(largest(should_stop(), run.backend, run.telemetry))

    if batch is not _END:
        # Lowering reads the arrays that loss_fn closes over, which on a GPU the guard would refuse.
        lowered = step_fn.lower(run.params, run.state, batch)
        if backend.name == "cpu":
            require_room(planned_bytes(lowered.compile()), backend)
    while batch is not _END:
        with jax.transfer_guard("disallow"):
            run.params, run.state, metrics = step_fn(run.params, run.state, batch)
        run.step += 1
        recent.add(run.step, batch)
        logging = run.step % log_every == 0 or not run.history
        # A callback may ask to stop, so at a logging point the question comes after them.
        asks_later = logging and should_stop is not None
        stopping = not logging and backend.process_count == 1 and told_to_stop()
        if not asks_later:  # the step runs asynchronously, so the next batch is made meanwhile
            batch = _END if stopping else next_batch(metrics)
        if logging or batch is _END:
            log(metrics)
        if asks_later:
            stopping = told_to_stop()
            if not stopping:
                batch = next_batch(metrics)
        if stopping:
            return run
    if run.step < steps:
        raise OutOfBatchesError(run, steps)
    return run


def _start(
    begin: Callable[..., TrainState],
    given: tuple[Tree, jax.Array | None, Tree],
    resume: Tree,
    boundary: runtime.Boundary,
    sharded: bool,
    donate: bool,
) -> Run:
    """Put the parameters and state on the backend, in buffers that the run may donate."""
    params, key, model_state = given
    backend, counts = boundary.backend, boundary.counts
    donated = (0, 1) if donate and backend.donates else ()

    def own(params: Tree, state: TrainState) -> tuple[Tree, TrainState]:
        # Dropping weak types here keeps the second step from compiling again.
        return jax.tree.map(lambda x: jnp.array(x, x.dtype), (params, state))

    def fresh(params: Tree, key: jax.Array | None, model_state: Tree) -> tuple[Tree, TrainState]:
        return own(params, begin(params, key, model_state))

    with boundary:
        params = boundary.put(params, sharded=sharded)
        key, model_state = boundary.put((key, model_state))
        _, template = jax.eval_shape(fresh, params, key, model_state)
        layout = state_layout(params, template, backend, sharded)
        if resume is None:
            start = jax.jit(fresh, out_shardings=layout, donate_argnums=donated[:1])
            params, state = start(params, key, model_state)
            return Run(params, state, 0, backend, counts)
        state = _resumed(template, resume)
        state = boundary.put(state, sharded=sharded)
        params, state = jax.jit(own, out_shardings=layout, donate_argnums=donated)(params, state)
        step = boundary.fetch(state.step)
    return Run(params, state, int(step.value), backend, counts)


def _resumed(template: TrainState, resume: Tree) -> TrainState:
    """`resume` in the structure of this run's state. An error names the argument at fault."""
    stored, wanted = (
        {name.partition("/")[0] for name in named_leaves(tree)} for tree in (resume, template)
    )
    for part, argument in (("model_state", "model_state="), ("loss_scale", "loss_scaling=True")):
        if part in stored - wanted:
            raise CheckpointError(f"The run to resume had a {part}. Pass {argument} as it did.")
        if part in wanted - stored and "step" in stored:
            raise CheckpointError(f"The run to resume had no {part}. Leave out {argument}.")
    if "model_state" in wanted & stored:
        own = resume["model_state"] if isinstance(resume, dict) else resume.model_state
        restore(template.model_state, own, "The run to resume had another model_state")
    what = "The state to resume does not fit this optimizer, these parameters and `frozen`"
    return restore(template, resume, what)


def _feed(batches: Batches, steps: range, run: Run) -> Iterator[Tree]:
    """The steps' batches, on the backend. No batch is drawn past the last step."""
    if callable(batches):
        with suppress(ValueError):  # a built-in function may have no signature
            if "run" in inspect.signature(batches).parameters:
                batches = partial(batches, run=run)
        batches = map(batches, steps)
    try:
        for _, batch in zip(steps, batches, strict=False):
            with runtime.batch(run.backend, counts=run.telemetry) as boundary:
                batch = boundary.put(batch, split=True)
            yield batch
    except RewardError as error:
        error.run = run
        raise


def _read(run: Run, metrics: Metrics) -> tuple[Metrics, int]:
    """Wait for the step. Fetch its metrics, and the step at which the run diverged, or 0."""
    with runtime.batch(run.backend, counts=run.telemetry) as boundary:
        fetched = boundary.fetch((metrics, run.state.diverged_at))
    metrics, diverged_at = fetched.value
    return jax.tree.map(lambda x: x.item() if x.ndim == 0 else x, metrics), int(diverged_at)
