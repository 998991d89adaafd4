"""`nnjax train`."""

import itertools
import time
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from nnjax._checks import check_choice
from nnjax.cli._output import command, show, show_json
from nnjax.cli._runtime import MAX_DEVICES, BackendOption, JsonOption, start_backend
from nnjax.errors import CheckpointError, InputError

if TYPE_CHECKING:
    from nnjax.training._job import Job, Report

_RUNS = Path("runs")


def _name(help: str) -> Any:
    return Option(metavar="NAME", help=help)


def _count(help: str, **limits: Any) -> Any:
    return Option(metavar="N", help=help, **limits)


def _number(help: str, *names: str) -> Any:
    return Option(*names, metavar="X", help=help)


def train(
    texts: Annotated[
        list[Path] | None,
        Argument(metavar="[TEXT]...", help="Files or folders.  [default: Python's reference]"),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Checkpoint folder.  [default: a new one in runs/]")
    ] = None,
    preset: Annotated[str | None, _name("quick (default), nanogpt-cpu, small or gpt2.")] = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue the run in --out, or the latest in runs/.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
    stop_at: Annotated[int | None, _count("Pause after this step.", min=1)] = None,
    save_every: Annotated[int | None, _count("Steps between saves; else a minute.", min=1)] = None,
    encoding: Annotated[str | None, _name("For files that are not UTF-8, such as cp1252.")] = None,
    val_fraction: Annotated[float | None, _number("Share of the text's end to hold out.")] = None,
    tokenizer: Annotated[str | None, _name("chars, bytes or bpe.")] = None,
    vocab: Annotated[int | None, _count("Most tokens for bpe, counting the 256 bytes.")] = None,
    style: Annotated[str | None, _name("gpt2, nanogpt, llama or speedrun.")] = None,
    width: Annotated[int | None, _count("Size of a token's vector.")] = None,
    depth: Annotated[int | None, _count("Transformer blocks.")] = None,
    heads: Annotated[int | None, _count("Attention heads; must divide the width.")] = None,
    kv_heads: Annotated[int | None, _count("Key-value heads; must divide the heads.")] = None,
    context: Annotated[int | None, _count("Tokens that the model sees at once.")] = None,
    dropout: Annotated[float | None, _number("Share of activations to drop.")] = None,
    optimizer: Annotated[str | None, _name("sgd, momentum, adamw or muon.")] = None,
    learning_rate: Annotated[float | None, _number("Peak rate.", "--learning-rate", "--lr")] = None,
    schedule: Annotated[str | None, _name("constant, cosine, linear or trapezoid.")] = None,
    warmup: Annotated[int | None, _count("Steps over which the rate rises.")] = None,
    weight_decay: Annotated[float | None, _number("Decay of kernels and embeddings.")] = None,
    beta2: Annotated[float | None, _number("Adam's second-moment decay.")] = None,
    clip_norm: Annotated[float | None, _number("Largest gradient norm; 0 is no limit.")] = None,
    batch: Annotated[int | None, _count("Windows of text in memory at once.")] = None,
    accumulate: Annotated[int | None, _count("Batches to add up for each step.")] = None,
    steps: Annotated[int | None, _count("Steps in the whole run.")] = None,
    seed: Annotated[int | None, _count("Decides the weights, batches and dropout.")] = None,
    devices: Annotated[
        int | None, _count("Devices to split a batch over.", min=1, max=MAX_DEVICES)
    ] = None,
    precision: Annotated[
        str | None, _name("f32 or bf16, for matrix products.  [default: the faster here]")
    ] = None,
    kernels: Annotated[
        str, _name("auto, xla, pallas, triton, or pallas_interpret to simulate the GPU kernels.")
    ] = "auto",
    backend: BackendOption = "auto",
    json: JsonOption = False,
) -> None:
    """Train a GPT on text. The preset supplies each setting that is not given."""
    given, started = dict(locals()), time.perf_counter()
    from nnjax import formats
    from nnjax.cli._progress import ProgressDisplay
    from nnjax.formats._folder import MANIFEST, claim
    from nnjax.ops._choice import IMPLEMENTATIONS
    from nnjax.ops._linear import PRECISIONS
    from nnjax.training._job import Job
    from nnjax.training._recipe import PRESETS, Recipe
    from nnjax.training._trainer import PLOT, run_job

    check_choice("preset", preset or "quick", PRESETS)
    check_choice("precision", precision or "f32", PRECISIONS)
    check_choice("kernels", kernels, IMPLEMENTATIONS)
    changes = {f.name: given[f.name] for f in fields(Recipe) if given[f.name] is not None}
    if resume and overwrite:
        raise InputError("--resume continues a run and --overwrite replaces it; give only one.")
    if resume:
        job = Job.stored_in(out or _latest_run(MANIFEST))
        _require_same(job, asdict(PRESETS[preset].adjust(**changes)) if preset else changes)
    else:
        recipe = PRESETS[preset or "quick"].adjust(**changes)
        job = Job(recipe, (), out or _new_run(preset or "quick"))
    job = replace(job, texts=tuple(texts or job.texts), encoding=encoding or job.encoding)

    # The split decides the rounding, so a resumed run keeps it wherever the devices exist.
    where = start_backend(backend, host_devices=devices or job.devices)
    kept = job.devices if job.devices and job.devices <= len(where.devices) else None
    job = replace(
        job, devices=devices or kept, precision=precision or job.precision, kernels=kernels
    )

    with claim(job.out), ProgressDisplay() as display:
        if resume:
            job = replace(job, saved=formats.load(job.out))
        elif (job.out / MANIFEST).exists() and not overwrite:
            raise CheckpointError(
                f"{job.out} already holds a checkpoint. Continue it with --resume, "
                "replace it with --overwrite, or choose another --out."
            )
        report = run_job(job, where, display, stop_at=stop_at, save_every=save_every)

    seconds = time.perf_counter() - started
    if json:
        paths = {"checkpoint": str(job.out), "plot": str(job.out / PLOT)}
        show_json(asdict(report) | {"seconds": seconds} | paths)
    else:
        _summarize(report, job.out, job.out / PLOT, seconds)
    if report.signal is not None:
        raise Exit(128 + report.signal)


def _new_run(preset: str) -> Path:
    names = itertools.chain([preset], (f"{preset}-{n}" for n in itertools.count(2)))
    return next(_RUNS / name for name in names if not (_RUNS / name).exists())


def _latest_run(manifest: str) -> Path:
    manifests = list(_RUNS.glob(f"*/{manifest}"))
    if not manifests:
        raise CheckpointError(f"There is no run to resume in {_RUNS}/. Name one with --out.")
    return max(manifests, key=lambda path: path.stat().st_mtime).parent


def _require_same(job: "Job", settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if (saved := getattr(job.recipe, name)) != value:
            raise InputError(
                f"--resume keeps the saved settings, and {job.out} has "
                f"--{name.replace('_', '-')} {saved}, not {value}. Drop the setting, "
                "or start a new run."
            )


def _summarize(report: "Report", out: Path, plot: Path, seconds: float) -> None:
    finished = report.steps == report.planned_steps
    steps = f"{report.steps:,}" + ("" if finished else f" of {report.planned_steps:,}")
    pace = f", {1000 * report.step_seconds:,.1f} ms a step" if report.step_seconds else ""
    show(f"\n{'finished' if finished else 'paused':<12}at step {steps} after {seconds:.1f} s{pace}")
    if report.val_loss is not None:
        show(
            f"val_loss    {report.val_loss:.4f} nats per held-out token "
            f"({report.val_bits_per_character:.2f} bits per character)"
        )
    if report.sample is not None:
        show(
            "sample\n" + "\n".join(f"  | {line}" for line in report.sample.strip("\n").split("\n"))
        )
    show(f"transfers   {report.telemetry}")
    show(f"checkpoint  {out}")
    show(f"loss plot   {plot}")
    if finished:
        words = (report.sample or "").split()
        prompt = ("--prompt", words[0][:20]) if words and words[0].isalnum() else ()
        show(f"next        {command('generate', '--model', out, *prompt)}")
    else:
        show(f"next        {command('train', '--resume', '--out', out)}")
