"""The whole of `nnjax train`: text in; a checkpoint, a held-out loss and a sample out."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from nnjax import formats, ops, runtime
from nnjax._tree import Params
from nnjax.data import consecutive_windows, random_windows, read_corpus
from nnjax.decoding import stream_text
from nnjax.errors import InputError, NonFiniteError
from nnjax.formats import _folder
from nnjax.losses import next_token_loss
from nnjax.runtime import Backend
from nnjax.runtime._compiling import hasty_compilation
from nnjax.telemetry import Counts
from nnjax.training import _sizing
from nnjax.training._dataset import Dataset, make_dataset
from nnjax.training._evaluate import evaluate
from nnjax.training._fit import Run, fit
from nnjax.training._job import Job, Report, Watcher
from nnjax.training._plot import loss_plot
from nnjax.training._signals import deferred_signals

PLOT = "loss.svg"
_SAVE_SECONDS = 60
_PROBES = 10  # held-out samples on the plot
_EVALUATION_TOKENS = 4096  # in a batch, unless a training batch has more
_SAMPLE_TOKENS = 240
_MANY_PASSES = 20
_SMALL_PARAMETERS = 2_000_000  # up to here, compiling is much of a short run


def run_job(
    job: Job,
    backend: Backend,
    watcher: Watcher,
    *,
    stop_at: int | None = None,
    save_every: int | None = None,
) -> Report:
    """Run a job on some of `backend`'s devices, to its last step or to `stop_at`.

    The caller holds the output folder, by `_folder.claim`. Whatever can be refused is refused
    before anything compiles.
    """
    trainer = _Trainer(job, _read_text(job, watcher), backend, watcher, save_every)
    params, report = trainer.train(min(stop_at or job.recipe.steps, job.recipe.steps))
    if report.signal is None:
        trainer.assess(params, report)
    return report


def _read_text(job: Job, watcher: Watcher) -> Dataset:
    # Scratch files go beside the checkpoint, because the system's temporary folder may be in RAM.
    watcher.stage("reading")
    try:
        corpus = read_corpus(job.texts, encoding=job.encoding, scratch=job.out, notify=watcher.say)
        if job.saved and corpus.digest != job.saved.metadata["training"].get("text_sha256"):
            raise InputError(
                f"The text is not the one that {job.out} was trained on, so the run cannot be "
                "resumed. Name the original files, or start a new run."
            )
        watcher.stage("tokenizing", len(corpus))
        tokenizer = job.saved.tokenizer if job.saved else None
        data = make_dataset(
            corpus, job.recipe, tokenizer, scratch=job.out, progress=watcher.advance
        )
    except OSError as error:
        raise InputError(
            f"Cannot keep the text's tokens in {job.out}: {error.strerror}. "
            "Choose a writable folder with room for three times the text."
        ) from None
    source = str(job.texts[0]) if job.texts else "Python's language reference"
    more = f" and {len(job.texts) - 1} more" if len(job.texts) > 1 else ""
    size = data.tokenizer.vocab_size
    watcher.say(
        f"text     {source}{more}\ntokens   {len(data.train):,} to train on, "
        f"{len(data.held_out):,} held out; {job.recipe.tokenizer}, vocabulary {size:,}"
    )
    if job.recipe.tokenizer == "bpe" and size < job.recipe.vocab:
        watcher.say(f"The text repeats too few pairs for a vocabulary of {job.recipe.vocab:,}.")
    passes = job.recipe.steps * job.recipe.tokens_per_step / len(data.train)
    if passes > _MANY_PASSES:
        watcher.say(
            f"The run reads the text {passes:,.0f} times over, so it may learn it by heart. "
            "If the held-out loss rises, add text or lower --steps."
        )
    return data


class _Trainer:
    """A job's model on its devices, with the record of what has been logged and saved."""

    def __init__(
        self, job: Job, data: Dataset, backend: Backend, watcher: Watcher, save_every: int | None
    ) -> None:
        self.data, self.watcher, self.save_every = data, watcher, save_every
        recipe = job.recipe
        model = job.saved.model if job.saved else recipe.model(data.tokenizer.vocab_size)
        self.model = replace(model, implementation=job.kernels)
        self.loss_fn = next_token_loss(self.model)  # the held-out loss is always in float32
        self.cost = _sizing.estimate(recipe, self.model)
        devices = job.devices or _sizing.choose_devices(recipe, self.cost, backend)
        precision = job.precision or _sizing.choose_precision(backend)
        self.job = replace(job, devices=devices, precision=precision)
        self.trained = replace(self.model, precision=precision)
        self.backend = runtime.select_backend(backend, devices)
        _sizing.check_fits(recipe, self.model, self.cost, self.backend)

        self.small = self.backend.name == "cpu" and self.cost.parameters < _SMALL_PARAMETERS
        self.counts = Counts()
        self.history = list(job.saved.metadata["training"]["history"]) if job.saved else []
        self.saved_step = int(job.saved.state["step"]) if job.saved else 0
        self.next_save = time.monotonic() + _SAVE_SECONDS
        self.rows = recipe.batch * max(1, _EVALUATION_TOKENS // (recipe.batch * recipe.context))
        windows = random_windows(data.held_out, batch=self.rows, context=recipe.context)(0)
        self.probe = {"tokens": windows, "mask": np.ones(windows.shape, bool)}

        watcher.say(f"backend  {self.backend}; {precision} products")
        if self.backend.name != "cpu" or job.kernels != "auto":
            watcher.say(f"kernels  {self._kernels()}")
        watcher.say(
            f"model    {recipe.style}, depth {recipe.depth}, width {recipe.width}, "
            f"context {recipe.context}: {self.cost.parameters:,} parameters"
        )
        if self.backend.name == "cpu" and self.cost.step_flops > 1e13:
            watcher.say(
                f"One step is {self.cost.step_flops / 1e12:,.0f} TFLOP, which takes a CPU minutes "
                "or hours. Lower --accumulate or --batch, or use a GPU."
            )

    def _kernels(self) -> str:
        """Each operation's form. A named one that cannot run raises here."""
        windows = jax.ShapeDtypeStruct((self.job.recipe.batch, self.model.context + 1), np.int32)
        with jax.default_device(self.backend.devices[0]):
            made = ops.explain(next_token_loss(self.trained), self.cost.shapes, windows)
        users: dict[str, set[str]] = {}
        for choice in made:
            users.setdefault(choice.implementation.partition(":")[0], set()).add(choice.work.op)
        return "; ".join(f"{form} for {', '.join(sorted(names))}" for form, names in users.items())

    def train(self, last_step: int) -> tuple[Params, Report]:
        """Train and save. A signal ends the run after the step in progress."""
        recipe, saved = self.job.recipe, self.job.saved
        if last_step < self.saved_step:
            raise InputError(f"The run is already at step {self.saved_step}; raise --stop-at.")
        batch = recipe.batch * recipe.accumulate
        self.watcher.stage("compiling")
        rehearsed = Counts()
        with deferred_signals() as signals, ThreadPoolExecutor(1) as background:
            scored, sampled = (background.submit(task) for task in self._rehearsals(rehearsed))
            params, key = (saved.params, None) if saved else self._initialize()
            scored.result()  # two threads must not run programs that span the devices at once
            try:
                run = fit(
                    next_token_loss(self.trained),
                    params,
                    recipe.make_optimizer(),
                    random_windows(
                        self.data.train, batch=batch, context=recipe.context, seed=recipe.seed
                    ),
                    steps=last_step,
                    key=key,
                    backend=self.backend,
                    accumulate=recipe.accumulate,
                    clip_norm=recipe.clip_norm or None,
                    resume=saved.state if saved else None,
                    log_every=_sizing.choose_log_every(self.cost, self.backend, self.save_every),
                    callback=lambda run: self._log(run, last_step),
                    should_stop=lambda: bool(signals),
                    counts=self.counts,
                )
                if run.step > self.saved_step:
                    self._save(run)
            except NonFiniteError as error:
                kept = f"{self.job.out} keeps the checkpoint of step {self.saved_step}."
                raise NonFiniteError(
                    f"{error}\n{kept if self.saved_step else 'No checkpoint was written.'}"
                ) from None
        sampled.result()
        self.counts += rehearsed
        return run.params, Report(
            steps=run.step,
            planned_steps=recipe.steps,
            parameters=self.cost.parameters,
            vocab=self.model.vocab,
            backend=self.backend.name,
            devices=len(self.backend.devices),
            precision=self.trained.precision,
            step_seconds=run.step_seconds,
            telemetry=self.counts,
            signal=signals[0] if signals else None,
        )

    def assess(self, params: Params, report: Report) -> None:
        """Fill in the loss over the whole held-out end, and a sample."""
        held_out, context = self.data.held_out, self.model.context
        self.watcher.stage("evaluating", math.ceil((len(held_out) - 1) / (self.rows * context)))
        batches = consecutive_windows(held_out, batch=self.rows, context=context)
        report.val_loss = self._evaluate(params, batches, progress=self.watcher.advance)
        tokens_per_character = len(held_out) / self.data.held_out_characters
        report.val_bits_per_character = report.val_loss * tokens_per_character / math.log(2)

        self.watcher.stage("sampling")
        report.sample = self._sample(params, _SAMPLE_TOKENS, self.counts)

    def _sample(self, params: Params, tokens: int, counts: Counts) -> str:
        pieces = stream_text(
            self.model,
            params,
            self.data.tokenizer,
            "",
            max_tokens=tokens,
            temperature=0.8,
            top_p=0.95,
            seed=self.job.recipe.seed,
            backend=self.backend,
            counts=counts,
        )
        return "".join(pieces)

    def _rehearsals(self, counts: Counts) -> tuple[Callable[[], object], ...]:
        """Scoring and sampling with blank weights, to compile both while a core is idle."""
        if not self.small:
            return (lambda: None,) * 2
        blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self.cost.shapes)
        return (
            lambda: evaluate(
                self.loss_fn, blank, [self.probe], backend=self.backend, counts=counts
            ),
            lambda: self._sample(blank, 2, counts),
        )

    def _initialize(self) -> tuple[Params, jax.Array]:
        def initialize(seed: jax.Array) -> tuple[Params, jax.Array]:
            # A program that calls model.init(jax.random.key(seed)) starts from the same weights.
            return self.model.init(jax.random.key(seed)), jax.random.key(~seed)

        options = hasty_compilation() if self.small else None
        with runtime.batch(self.backend, devices=1, counts=self.counts) as boundary:
            seed = boundary.put(np.uint32(self.job.recipe.seed))
            return jax.jit(initialize, compiler_options=options)(seed)

    def _log(self, run: Run, last_step: int) -> None:
        row, recipe = run.history[-1], self.job.recipe
        previous = self.history[-1]["step"] if self.history else 0
        self.history.append({"step": run.step, "loss": row["loss"]})
        if run.step * _PROBES // recipe.steps > previous * _PROBES // recipe.steps:
            self._probe(run)
        if len(run.history) == 1:  # its time is mostly compilation
            self.watcher.stage("training", last_step, run.step)
        else:
            speed = recipe.tokens_per_step / row["step_seconds"]
            self.watcher.advance(run.step, f"loss {row['loss']:.3f}  {speed:,.0f} tokens/s")
        if (
            run.step % self.save_every == 0
            if self.save_every
            else time.monotonic() > self.next_save
        ):
            self._save(run)

    def _probe(self, run: Run) -> None:
        """Score a fixed sample of held-out windows, which also shows that the weights work."""
        if "val_loss" not in self.history[-1]:
            loss = self._evaluate(run.params, [self.probe])
            if not math.isfinite(loss):
                raise NonFiniteError(
                    f"The held-out loss was not finite after step {run.step}. "
                    "Lower the learning rate."
                )
            self.history[-1]["val_loss"] = loss

    def _evaluate(self, params: Params, batches: Any, **options: Any) -> float:
        return evaluate(
            self.loss_fn, params, batches, backend=self.backend, counts=self.counts, **options
        )

    def _save(self, run: Run) -> None:
        self._probe(run)
        started, job = time.monotonic(), self.job
        with runtime.batch(self.backend, counts=self.counts) as boundary:
            params, state = boundary.fetch(run.params), boundary.fetch(run.state)
        training = job.settings() | {"text_sha256": self.data.digest, "history": self.history}
        contents = {"tokenizer": self.data.tokenizer, "state": state.value}
        formats.save(job.out, self.model, params.value, metadata={"training": training}, **contents)
        self.saved_step = run.step
        _folder.write(job.out / PLOT, lambda path: path.write_text(loss_plot(self.history)))
        # However large the model, saving takes at most a twentieth of the run.
        self.next_save = time.monotonic() + max(_SAVE_SECONDS, 20 * (time.monotonic() - started))
