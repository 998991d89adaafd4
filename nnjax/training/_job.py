"""The whole of `nnjax train`: text in; a checkpoint, a held-out loss and a sample out."""

import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from nnjax import formats, runtime
from nnjax._tree import Params
from nnjax.data import consecutive_windows, random_windows, read_corpus
from nnjax.decoding import stream_text
from nnjax.errors import CheckpointError, InputError, NonFiniteError
from nnjax.formats import _folder
from nnjax.formats._checkpoint import read_manifest
from nnjax.losses import next_token_loss
from nnjax.runtime import Backend
from nnjax.telemetry import Counts
from nnjax.training import _sizing
from nnjax.training._dataset import Dataset, make_dataset
from nnjax.training._evaluate import evaluate
from nnjax.training._fit import Run, fit
from nnjax.training._plot import loss_plot
from nnjax.training._recipe import Recipe
from nnjax.training._signals import deferred_signals

PLOT = "loss.svg"
_SAVE_SECONDS = 60
_PROBES = 10  # held-out samples on the plot
_EVALUATION_TOKENS = 4096  # in a batch, unless a training batch has more
_SAMPLE = {"max_tokens": 240, "temperature": 0.8, "top_p": 0.95}


class Watcher:
    """Told how a job is going. This one ignores it."""

    def say(self, message: str) -> None:
        """A line worth keeping."""

    def stage(self, name: str, total: int | None = None, done: int = 0) -> None:
        """The start of a piece of work of `total` units."""

    def advance(self, done: int, detail: str = "") -> None:
        """Progress within the stage."""


@dataclass(frozen=True)
class Job:
    """What to train, on what, and where to keep it."""

    recipe: Recipe
    texts: tuple[Path, ...]
    out: Path
    encoding: str | None = None
    devices: int | None = None  # None chooses
    saved: formats.Loaded | None = None  # the checkpoint to go on from

    @classmethod
    def stored_in(cls, folder: Path) -> Self:
        """The job that wrote a checkpoint, read from its manifest alone."""
        manifest = read_manifest(folder)
        try:
            stored = manifest["metadata"]["training"]
            texts, recipe = tuple(map(Path, stored["texts"])), Recipe(**stored["recipe"])
            return cls(recipe, texts, folder, stored["encoding"], stored["devices"])
        except (KeyError, TypeError):
            raise CheckpointError(
                f"{folder} holds no settings of `nnjax train`, so it cannot be resumed here. "
                "From Python, pass its state to fit(resume=...)."
            ) from None


@dataclass
class Report:
    """How a job ended. A signal leaves the loss and the sample unset."""

    steps: int
    planned_steps: int
    parameters: int
    vocab: int
    backend: str
    devices: int
    step_seconds: float | None
    telemetry: Counts
    signal: int | None = None
    val_loss: float | None = None
    val_bits_per_character: float | None = None
    sample: str | None = None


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
        f"text     {source}{more}: {len(data.train):,} tokens to train on, "
        f"{len(data.held_out):,} held out; {job.recipe.tokenizer}, vocabulary {size:,}"
    )
    if job.recipe.tokenizer == "bpe" and size < job.recipe.vocab:
        watcher.say(f"The text repeats too few pairs for a vocabulary of {job.recipe.vocab:,}.")
    return data


class _Trainer:
    """A job's model on its devices, with the record of what has been logged and saved."""

    def __init__(
        self, job: Job, data: Dataset, backend: Backend, watcher: Watcher, save_every: int | None
    ) -> None:
        self.job, self.data, self.watcher, self.save_every = job, data, watcher, save_every
        recipe = job.recipe
        self.model = job.saved.model if job.saved else recipe.model(data.tokenizer.vocab_size)
        self.loss_fn = next_token_loss(self.model)
        self.cost = _sizing.estimate(recipe, self.model)
        devices = job.devices or _sizing.choose_devices(recipe, self.cost, backend)
        self.backend = runtime.select_backend(backend, devices)
        _sizing.check_fits(recipe, self.model, self.cost, self.backend)

        self.counts = Counts()
        self.history = list(job.saved.metadata["training"]["history"]) if job.saved else []
        self.saved_step = int(job.saved.state["step"]) if job.saved else 0
        self.next_save = time.monotonic() + _SAVE_SECONDS
        self.rows = recipe.batch * max(1, _EVALUATION_TOKENS // (recipe.batch * recipe.context))
        windows = random_windows(data.held_out, batch=self.rows, context=recipe.context)(0)
        self.probe = {"tokens": windows, "mask": np.ones(windows.shape, bool)}

        watcher.say(f"backend  {self.backend}")
        watcher.say(
            f"model    {recipe.style}, depth {recipe.depth}, width {recipe.width}, "
            f"context {recipe.context}: {self.cost.parameters:,} parameters"
        )
        if self.backend.name == "cpu" and self.cost.step_flops > 1e13:
            watcher.say(
                f"One step is {self.cost.step_flops / 1e12:,.0f} TFLOP, which takes a CPU minutes "
                "or hours. Lower --accumulate or --batch, or use a GPU."
            )

    def train(self, last_step: int) -> tuple[Params, Report]:
        """Train and save. A signal ends the run after the step in progress."""
        recipe, saved = self.job.recipe, self.job.saved
        if last_step < self.saved_step:
            raise InputError(f"The run is already at step {self.saved_step}; raise --stop-at.")
        batch = recipe.batch * recipe.accumulate
        self.watcher.stage("compiling")
        with deferred_signals() as signals:
            params, key = (saved.params, None) if saved else self._initialize()
            try:
                run = fit(
                    self.loss_fn,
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
        return run.params, Report(
            steps=run.step,
            planned_steps=recipe.steps,
            parameters=self.cost.parameters,
            vocab=self.model.vocab,
            backend=self.backend.name,
            devices=len(self.backend.devices),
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
        options = {"seed": self.job.recipe.seed, "backend": self.backend, "counts": self.counts}
        pieces = stream_text(self.model, params, self.data.tokenizer, "", **_SAMPLE, **options)
        report.sample = "".join(pieces)

    def _initialize(self) -> tuple[Params, jax.Array]:
        def initialize(seed: jax.Array) -> tuple[Params, jax.Array]:
            weights, steps = jax.random.split(jax.random.key(seed))
            return self.model.init(weights), steps

        with runtime.batch(self.backend, devices=1, counts=self.counts) as boundary:
            return jax.jit(initialize)(boundary.put(np.uint32(self.job.recipe.seed)))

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
        training = {
            "recipe": asdict(job.recipe),
            "texts": [str(path.absolute()) for path in job.texts],
            "encoding": job.encoding,
            "text_sha256": self.data.digest,
            "devices": len(self.backend.devices),
            "history": self.history,
        }
        contents = {"tokenizer": self.data.tokenizer, "state": state.value}
        formats.save(job.out, self.model, params.value, metadata={"training": training}, **contents)
        self.saved_step = run.step
        _folder.write(job.out / PLOT, lambda path: path.write_text(loss_plot(self.history)))
        # However large the model, saving takes at most a twentieth of the run.
        self.next_save = time.monotonic() + max(_SAVE_SECONDS, 20 * (time.monotonic() - started))
