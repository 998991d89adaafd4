"""The whole of `nnjax train`: text in; a checkpoint, a held-out loss and a sample out."""

import json
import math
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from typing import Any

import jax
import numpy as np

from nnjax import runtime
from nnjax._process import deferred_signals
from nnjax._tree import Params, Tree
from nnjax.data.chat import PLAIN_STOP, has_template, reply_ends
from nnjax.decoding import generate
from nnjax.decoding.text import TextStream, encode_prompt
from nnjax.errors import InputError, NonFiniteError, RewardError
from nnjax.formats import folders
from nnjax.models import LoRA
from nnjax.models.lora import merged
from nnjax.ops.cpu import fitness
from nnjax.recipes import sizing
from nnjax.recipes._before_and_after import BeforeAndAfter
from nnjax.recipes._describe import describe
from nnjax.recipes._divergence import DivergedError, Divergence
from nnjax.recipes._objectives import own_weights
from nnjax.recipes._plan import RunPlan, Start, decoder_of, make_plan
from nnjax.recipes._plot import drawable
from nnjax.recipes._run_folder import RunFolder, holding_the_folder
from nnjax.recipes.checkpoints import SCORES, Checkpoints
from nnjax.recipes.job import Outcome, TrainingJob, Watcher
from nnjax.runtime import Backend
from nnjax.runtime.cluster import largest
from nnjax.runtime.compiling import hasty_compilation
from nnjax.runtime.memory import memory_explained
from nnjax.telemetry import Counts
from nnjax.training import JsonLines, Profile, Run, TensorBoard, fit
from nnjax.training.loss_scale import LossScale
from nnjax.training.speed import Speed

_SAVE_SECONDS = 60
_PROBES = 10  # held-out samples on the plot
_SAMPLE_TOKENS, _TUNED_SAMPLE_TOKENS = 240, 60
_SMALL_PARAMETERS = 2_000_000  # up to here, compiling is much of a short run
MEMORY_REMEDY = (
    "Lower --batch and raise --accumulate, add --remat or --loss-chunk 128, or lower --context. "
    "If the weights are too much, use --placement fsdp on more devices, --lora, or a smaller model."
)


@memory_explained(MEMORY_REMEDY)
def run_job(
    job: TrainingJob,
    backend: Backend,
    watcher: Watcher,
    *,
    overwrite: bool = False,
    stop_at: int | None = None,
    save_every: int | None = None,
    tensorboard: bool = False,
    profile: bool = False,
) -> Outcome:
    """Run a job on some of `backend`'s devices, to its last step or to `stop_at`.

    Whatever can be refused is refused before a step compiles.
    """
    with ExitStack() as stack:
        folder = stack.enter_context(holding_the_folder(job, backend, overwrite))
        logs: list[Callable[[Run], object]] = [JsonLines(folder.local / folders.METRICS)]
        if tensorboard:
            logs.append(stack.enter_context(TensorBoard(folder.local / folders.TENSORBOARD)))
        if profile:
            logs.append(stack.enter_context(Profile(folder.local / folders.PROFILE)))
        trainer = _Trainer(*make_plan(job, backend, watcher), folder, watcher, save_every)
        params, report = trainer.train(min(stop_at or job.recipe.steps, job.recipe.steps), logs)
        if report.signal is None:
            trainer.assess(params, report)
        return report


class _Trainer:
    """A plan being carried out, with the record of what has been logged and saved."""

    def __init__(
        self,
        plan: RunPlan,
        weights: Start,
        folder: RunFolder,
        watcher: Watcher,
        save_every: int | None,
    ) -> None:
        describe(plan, weights.fixed, watcher)
        start = weights.loaded
        self.start = start
        self.fixed = weights.fixed
        self.plan = plan
        self.watcher = watcher
        self.save_every = save_every
        self.job = plan.job
        self.recipe = plan.recipe
        self.backend = plan.backend
        self.sharded, self.objective = plan.job.mesh.shards, plan.objective
        self.small = self.backend.name == "cpu" and plan.cost.parameters < _SMALL_PARAMETERS
        self.counts = Counts()
        self.reached: Run | None = None  # which `fit` goes on updating
        stored = start.metadata["training"] if start and plan.job.resumes else {}
        self.history = drawable(stored.get("history"))
        first_loss = stored.get("first_val_loss")
        self.first_loss = first_loss if isinstance(first_loss, float) else None
        step = int(start.state["step"]) if start and plan.job.resumes else 0
        self.saved = Checkpoints(plan, folder, step, watcher, self.counts)
        # What was scored before the run stays with it, unless this is the start of more steps.
        self.before = None if plan.job.extends else stored.get("task_before")
        self.task = BeforeAndAfter(plan, watcher, self.before) if plan.job.task else None
        self.divergence = Divergence(self.objective.guessing, self.history)
        self.next_save = time.monotonic() + _SAVE_SECONDS

    def train(self, last_step: int, logs: list[Callable[[Run], object]]) -> tuple[Params, Outcome]:
        """Train and save. A signal ends the run after the step in progress."""
        job = self.job
        recipe = self.recipe
        cost = self.plan.cost
        precision = str(job.precision)
        saved = self.saved
        if last_step < saved.latest_step:
            raise InputError(f"The run is already at step {saved.latest_step}; raise --stop-at.")
        saved.require_room()
        speed = Speed(self.plan.data.step_tokens, cost.token_flops, precision=precision)
        rehearsed = Counts()
        self.watcher.stage("compiling")
        alone = len(self.backend.devices) == 1
        decoder = decoder_of(self.plan.model)
        with ThreadPoolExecutor(1) as background, ThreadPoolExecutor(1) as builder:
            if alone and sizing.trains_natively(recipe, decoder, self.backend, precision):
                builder.submit(fitness.unbuilt)  # which builds the kernels, on a first run
            scored, sampled = (background.submit(task) for task in self._rehearsals(rehearsed))
            params, key, state = self._initialize()
            params |= self._fixed_weights()
            scored.result()  # two threads must not run programs that span the devices at once
            if self.task:
                self.before = self.task.start(params, saved.latest_step)
            if job.extends or (job.source and not job.resumes):
                self._score_the_source(params)
            with (
                deferred_signals(signal.SIGINT, signal.SIGTERM) as signals,
                self._saying_what_is_kept(),
            ):
                run = fit(
                    self.objective.loss(precision),
                    params,
                    recipe.make_optimizer(job.first_step),
                    self.objective.batches,
                    steps=last_step,
                    key=key,
                    backend=self.backend,
                    placement=job.placement,
                    accumulate=recipe.accumulate,
                    clip_norm=recipe.clip_norm or None,
                    frozen=self.plan.frozen,
                    loss_scaling=precision == "fp16",
                    resume=state,
                    donate=True,
                    log_every=sizing.choose_log_every(cost, self.backend, self.save_every),
                    callback=[
                        speed,
                        lambda run: self._log(run, last_step),
                        *logs,
                        self._save_if_due,
                    ],
                    should_stop=lambda: bool(signals),
                    counts=self.counts,
                )
                if run.step > saved.latest_step:
                    self._save(run)
                    self.divergence.check(run.step, last=True)
        sampled.result()
        self.counts += rehearsed
        rates: dict[str, Any] = speed._at(run.step_seconds) if run.step_seconds else {}
        return run.params, Outcome(
            steps=run.step,
            planned_steps=recipe.steps,
            parameters=cost.parameters,
            trained_parameters=cost.trained,
            vocab=decoder.vocab,
            context=recipe.context,
            backend=self.backend.name,
            devices=len(self.backend.devices),
            processes=self.backend.process_count,
            placement=job.placement,
            precision=precision,
            step_seconds=run.step_seconds,
            telemetry=self.counts,
            objective=recipe.objective,
            chats=self.plan.data.question is not None,
            signal=largest(signals[0] if signals else 0, self.backend) or None,
            first_val_loss=self.first_loss,
            best_step=saved.best_record.get("step"),
            peak_flops=speed.peak,
            **rates,
        )

    @contextmanager
    def _saying_what_is_kept(self) -> Iterator[None]:
        try:
            yield
        except (DivergedError, NonFiniteError) as error:
            raise type(error)(f"The run has diverged. {error}\n{self.saved.describe()}") from None
        except RewardError as error:
            # The reward that failed cannot score held-out prompts either, so this saves unasked.
            if self.reached and self.reached.step > self.saved.latest_step:
                self._save_latest(self.reached)
            raise RewardError(f"{error}\n{self.saved.describe()}") from error.__cause__

    def assess(self, params: Params, report: Outcome) -> None:
        """Fill in the loss over the whole held-out end, and a sample."""
        data = self.plan.data
        held_out = self._held_out_loss(params)
        report.val_loss = float(held_out)
        report.val_metrics = {
            k: v for k, v in held_out.metrics.items() if k not in ("loss", "weight")
        }
        if data.held_out_characters:
            tokens_per_character = data.held_out_tokens / data.held_out_characters
            nats = report.val_metrics.get("cross_entropy", report.val_loss)
            report.val_bits_per_character = nats * tokens_per_character / math.log(2)
        if self.plan.whole:  # a sample is drawn on one device
            self.watcher.stage("sampling")
            tokens = _TUNED_SAMPLE_TOKENS if self.job.source else _SAMPLE_TOKENS
            report.sample = self._sample(own_weights(params), tokens, self.counts)
        if self.task:
            report.evaluation, rows = self.task.finish(params)
            self.saved.write(SCORES, "".join(f"{json.dumps(row, default=str)}\n" for row in rows))

    def _sample(self, params: Params, tokens: int, counts: Counts) -> str:
        tokenizer, question = self.plan.data.tokenizer, self.plan.data.question
        prompt = question or encode_prompt(tokenizer, "")
        ends = reply_ends(tokenizer) if question else getattr(tokenizer, "end_ids", ())
        options: dict[str, Any] = {
            "max_tokens": tokens,
            "temperature": 0.8,
            "top_p": 0.95,
            "seed": self.recipe.seed,
            "vocab": tokenizer.vocab_size,
        }
        model = self.plan.model
        if self.recipe.weights == "f32":  # merging would widen any others
            model, params = merged(model, params)
        ids = generate(model, params, prompt, backend=self.backend, counts=counts, **options)
        text = TextStream(
            tokenizer, prompt, [PLAIN_STOP] if question and not has_template(tokenizer) else []
        )
        answer = text.add([*takewhile(lambda token: token not in ends, ids)], last=True)
        return tokenizer.decode(prompt) + answer if question else answer

    def _rehearsals(self, counts: Counts) -> tuple[Callable[[], object], ...]:
        """Scoring and sampling with blank weights, to compile both while a core is idle."""
        if not (self.small and self.plan.whole) or self.job.source or self.plan.fixed:
            return (lambda: None,) * 2
        blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self.plan.cost.shapes)
        return (
            lambda: self._evaluate(blank, [self.plan.data.probe], counts),
            lambda: self._sample(blank, min(self.recipe.context + 2, _SAMPLE_TOKENS), counts),
        )

    def _initialize(self) -> tuple[Params, jax.Array | None, Tree]:
        """Parameters on the devices, a key and a state. The host's copy is let go."""
        model = self.plan.model
        start = self.start
        self.start = None
        is_new = not (start and isinstance(start.model, LoRA))  # of an adapter
        # One device can make whole weights alone, and its program compiles sooner.
        where = self.backend if self.sharded or start else runtime.select_backend(self.backend, 1)
        with runtime.batch(where, counts=self.counts) as boundary:
            if start and self.job.resumes:
                scale = start.state.get("loss_scale") or LossScale.start()
                state = start.state | {
                    "loss_scale": scale if self.job.precision == "fp16" else None
                }
                params, state = boundary.put((start.params, state), sharded=self.sharded)
                return params, None, state
            base = start and boundary.put(start.params, sharded=self.sharded)
            seed = boundary.put(np.uint32(self.recipe.seed))

        def initialize(base: Params | None, seed: jax.Array) -> tuple[Params, jax.Array]:
            # A program that calls model.init(jax.random.key(seed)) starts from the same weights.
            key = jax.random.key(seed)
            if not base:
                params = model.init(key)
            elif isinstance(model, LoRA) and is_new:
                params = model.adapt(base, key)
            else:
                params = base
            return params, jax.random.key(~seed)

        layout = where.sharded(self.plan.cost.shapes) if self.sharded else where.replicated
        params, key = jax.jit(
            initialize,
            donate_argnums=(0,) if where.donates else (),
            out_shardings=(layout, where.replicated),
            compiler_options=hasty_compilation() if self.small else None,
        )(base, seed)
        return params, key, None

    def _fixed_weights(self) -> Params:
        fixed = self.fixed
        self.fixed = {}
        with runtime.batch(self.backend, counts=self.counts) as boundary:
            return dict(boundary.put(fixed, sharded=self.sharded))

    def _score_the_source(self, params: Params) -> None:
        self.first_loss = float(self._held_out_loss(params))
        probed = float(self._evaluate(params, [self.plan.data.probe]))
        self.history.append({"step": self.saved.latest_step, "val_loss": probed})
        self.watcher.say(f"{self.objective.describe(self.first_loss)} before training")
        self.watcher.stage("compiling")
        self.next_save = time.monotonic() + _SAVE_SECONDS

    def _log(self, run: Run, last_step: int) -> None:
        self.reached = run
        row = run.history[-1]
        first = self.job.first_step
        steps = self.recipe.steps - first
        previous = self.history[-1]["step"] if self.history else 0
        self.history.append({"step": run.step, "loss": row["loss"]})
        if (run.step - first) * _PROBES // steps > (previous - first) * _PROBES // steps:
            row["val_loss"] = self._probe(run)
        elif self.divergence.since or row["loss"] > self.divergence.limit or run.step == 1:
            self._probe(run)
        self.divergence.check(run.step)
        if len(run.history) == 1:  # its time is mostly compilation
            self.watcher.stage("training", last_step, run.step)
        else:
            speed = f"{row['tokens_per_second']:,.0f} tokens/s, {row['flops_share']:.0%} of peak"
            shown = (
                f"{name} {row[name]:.3f}" for name in ("loss", "reward", "accuracy") if name in row
            )
            self.watcher.advance(run.step, "  ".join([*shown, speed]))

    def _probe(self, run: Run) -> float:
        """Score a fixed sample of held-out rows, and keep the weights if they are the best yet."""
        if "val_loss" not in self.history[-1]:
            data = self.plan.data
            loss = float(self._evaluate(run.params, [data.probe]))
            if not math.isfinite(loss):
                raise NonFiniteError(
                    f"The held-out loss was not finite after step {run.step}. "
                    "Lower the learning rate."
                )
            self.history[-1]["val_loss"] = loss
            self.divergence.observe(
                run.step, loss, lambda: self._evaluate(run.params, [data.train_probe])
            )
            if not self.divergence.since:
                self.saved.offer_best(run, loss)
        return float(self.history[-1]["val_loss"])

    def _held_out_loss(self, params: Params) -> Any:
        data = self.plan.data
        self.watcher.stage("evaluating", data.held_out_batches)
        return self._evaluate(params, data.held_out(), progress=self.watcher.advance)

    def _evaluate(
        self, params: Params, batches: Any, counts: Counts | None = None, **options: Any
    ) -> Any:
        return self.objective.score(params, batches, counts=counts or self.counts, **options)

    def _save_if_due(self, run: Run) -> None:
        if self.save_every:
            due = run.step % self.save_every == 0
        else:
            due = bool(largest(time.monotonic() > self.next_save, self.backend, self.counts))
        if due:
            self._save(run)

    def _save(self, run: Run) -> None:
        """Weights that may have diverged are not saved."""
        self._probe(run)
        if not self.divergence.since:
            self._save_latest(run)

    def _save_latest(self, run: Run) -> None:
        started = time.monotonic()
        record = {"first_val_loss": self.first_loss, "history": self.history}
        self.saved.save_latest(run, record | ({"task_before": self.before} if self.before else {}))
        # However large the model, saving takes at most a twentieth of the run.
        self.next_save = time.monotonic() + max(_SAVE_SECONDS, 20 * (time.monotonic() - started))
