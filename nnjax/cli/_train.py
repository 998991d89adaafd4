"""`nnjax train`."""

import time
from contextlib import nullcontext
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import nnjax
from nnjax._checks import check_choice
from nnjax._paths import local_path, path_or_url
from nnjax.cli._cluster import joined
from nnjax.cli._eval import ChatOption, MetricOption, StopOption
from nnjax.cli._output import note, show, show_json
from nnjax.cli._parts import ImportOption, imported_parts, judge_named
from nnjax.cli._runtime import MAX_DEVICES, BackendOption, JsonOption, start_backend
from nnjax.cli._train_summary import summarize
from nnjax.errors import InputError

if TYPE_CHECKING:
    from nnjax.recipes.job import TrainingJob
    from nnjax.runtime import Backend


# The flags that are fields of a `TrainingJob`, and those that are arguments of `run_job`.
_JOB_FLAGS = (
    "encoding",
    "as_text",
    "precision",
    "placement",
    "remat",
    "loss_chunk",
    "keep_base",
    "implementation",
    "chat",
    "token_cache",
)
_RUN_FLAGS = ("overwrite", "stop_at", "save_every", "tensorboard", "profile")


def _name(help: str) -> Any:
    return Option(metavar="NAME", help=help)


def _count(help: str, **limits: Any) -> Any:
    return Option(metavar="N", help=help, **limits)


def _number(help: str, *names: str) -> Any:
    return Option(*names, metavar="X", help=help)


def train(
    texts: Annotated[
        list[str] | None,
        Argument(
            metavar="[TEXT]...",
            help="Text, JSON, CSV or Parquet; folders; URLs.  [default: Python's reference]",
        ),
    ] = None,
    out: Annotated[
        str | None,
        Option(metavar="DIR", help="Checkpoint folder or URL.  [default: a new one in runs/]"),
    ] = None,
    preset: Annotated[
        str | None,
        _name("quick (default), nanogpt-cpu, small, gpt2, or with --from, finetune, dpo, grpo."),
    ] = None,
    source: Annotated[
        str | None, Option("--from", metavar="SOURCE", help="A language model to fine-tune.")
    ] = None,
    lora: Annotated[
        int | None, Option(metavar="RANK", help="With --from: train only adapters, such as rank 8.")
    ] = None,
    weights: Annotated[
        str | None, _name("With --lora: keep the frozen matrices in f32 (default), int8 or int4.")
    ] = None,
    keep_base: Annotated[
        bool | None,
        Option(
            "--keep-base/--adapter-only",
            help="What a LoRA run saves.  [default: only the adapter, of a model on the hub]",
        ),
    ] = None,
    frozen: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Leaves to keep, such as tokens; may be repeated."),
    ] = None,
    objective: Annotated[str | None, _name("next-token (default), dpo, grpo or distill.")] = None,
    reward: Annotated[str | None, _name("Train by GRPO: exact, json, or FILE.py:FUNCTION.")] = None,
    teacher: Annotated[
        str | None, Option(metavar="SOURCE", help="Distil this model, which has the same tokens.")
    ] = None,
    beta: Annotated[float | None, _number("Pull to the reference: 0.1 in DPO, 0 in GRPO.")] = None,
    group: Annotated[int | None, _count("GRPO's answers to each prompt.  [default: 8]")] = None,
    temperature: Annotated[float | None, _number("Of GRPO's sampling, or of distillation.")] = None,
    task: Annotated[
        str | None, Option("--eval", metavar="FILE", help="A task to score before and after.")
    ] = None,
    metric: MetricOption = None,
    max_tokens: Annotated[int | None, _count("Of an answer, for GRPO and --eval.")] = None,
    stop: StopOption = None,
    chat: ChatOption = None,
    resume: Annotated[
        bool,
        Option(
            "--resume",
            help="Continue the run in --out, or the latest in runs/. With a higher --steps, go on "
            "past its end, on any files named.",
        ),
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
    stop_at: Annotated[int | None, _count("Pause after this step.", min=1)] = None,
    save_every: Annotated[int | None, _count("Steps between saves; else a minute.", min=1)] = None,
    encoding: Annotated[str | None, _name("For files that are not UTF-8, such as cp1252.")] = None,
    as_text: Annotated[
        bool, Option("--as-text", help="Read JSON and tables as prose, character by character.")
    ] = False,
    mix: Annotated[
        str | None, Option(metavar="W,W", help="A weight for each TEXT: its share of the rows.")
    ] = None,
    token_cache: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Where tokens are kept for later runs and other hosts.",
        ),
    ] = None,
    val_fraction: Annotated[float | None, _number("Share of the data to hold out.")] = None,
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
    devices: Annotated[int | None, _count("Devices to split a batch over, in all.", min=1)] = None,
    placement: Annotated[
        str | None,
        _name("data (default): the model on each device; fsdp: a share; or data=2,model=4."),
    ] = None,
    coordinator: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Several processes: where process 0 listens.")
    ] = None,
    processes: Annotated[int | None, _count("How many there are.", min=1)] = None,
    process: Annotated[int | None, _count("This one's number, from 0.", min=0)] = None,
    precision: Annotated[
        str | None, _name("f32, bf16 or fp16, to compute in.  [default: the fastest safe one]")
    ] = None,
    remat: Annotated[
        bool | None,
        Option(
            "--remat/--no-remat",
            help="Compute blocks twice, to save memory.  [default: with --from]",
        ),
    ] = None,
    loss_chunk: Annotated[
        int | None, _count("Positions whose logits exist at once; 0 is all.", min=0)
    ] = None,
    implementation: Annotated[
        str,
        Option(
            "--implementation",
            "--kernels",
            metavar="NAME",
            help="auto, xla, pallas, mosaic, triton, or pallas_interpret to simulate the kernels.",
        ),
    ] = "auto",
    tensorboard: Annotated[bool, Option("--tensorboard", help="Log to TensorBoard too.")] = False,
    profile: Annotated[bool, Option("--profile", help="Trace some early steps.")] = False,
    plan: Annotated[
        bool, Option("--plan", help="Only compile a step, and say what it needs and if it fits.")
    ] = False,
    gpu: Annotated[
        str | None, Option("--for", metavar="GPU", help="With --plan: an absent GPU, such as h100.")
    ] = None,
    imports: ImportOption = None,
    backend: BackendOption = "auto",
    json: JsonOption = False,
) -> None:
    """Train a GPT on text, or fine-tune one. The preset supplies each setting that is not given."""
    given = dict(locals())
    started = time.perf_counter()
    from nnjax.cli._progress import ProgressDisplay
    from nnjax.evaluation import read_task
    from nnjax.evaluation.metrics import JUDGES
    from nnjax.formats.folders import BEST, METRICS, PROFILE, TENSORBOARD
    from nnjax.ops.choice import IMPLEMENTATIONS
    from nnjax.ops.precision import PRECISIONS
    from nnjax.recipes import from_flags
    from nnjax.recipes.checkpoints import PLOT, SCORES
    from nnjax.recipes.job import Watcher
    from nnjax.recipes.recipe import PRESETS, Recipe
    from nnjax.recipes.trainer import run_job
    from nnjax.runtime.placement import Placement

    check_choice("preset", preset or "quick", PRESETS)
    check_choice("precision", precision or "f32", PRECISIONS)
    devices = Placement.parse(placement or "data").devices(devices)
    check_choice("implementation", implementation, IMPLEMENTATIONS)
    if resume and overwrite:
        raise InputError("--resume continues a run and --overwrite replaces it; give only one.")
    if gpu is not None and not plan:
        raise InputError("--for names a GPU to plan for. Add --plan; --backend is where to train.")
    if plan and coordinator:
        raise InputError("--plan runs alone. Drop --coordinator, and give all the --devices.")
    if coordinator and out is None:
        raise InputError("Several processes need --out, a folder that all of them see.")
    if metric and not task:
        raise InputError("--metric says how to score a task. Name the task with --eval.")
    given |= {"frozen": tuple(frozen) if frozen else None, "stop": tuple(stop) if stop else None}
    given |= {"as_text": as_text or None, "token_cache": token_cache and local_path(token_cache)}
    given["objective"] = _objective(objective, reward, teacher)
    changes = {f.name: given[f.name] for f in fields(Recipe) if given[f.name] is not None}
    make_job = from_flags.stored_job if resume else from_flags.new_job
    job = make_job(path_or_url(out) if out else None, preset, source, changes)
    if job.recipe.objective == "grpo" and not reward:
        again = " again, since a checkpoint never causes an import" if resume else ""
        raise InputError(f"GRPO needs a reward. Name it with --reward{again}.")
    job = replace(job, **{name: given[name] for name in _JOB_FLAGS if given[name] is not None})
    job = from_flags.with_texts(job, list(map(path_or_url, texts or ())), mix)
    job = from_flags.with_teacher(job, teacher)

    def with_code(job: "TrainingJob") -> "TrainingJob":
        """Once the backend has started, since a module may compute as it is imported."""
        judge = judge_named(reward, JUDGES)
        job = replace(job, parts=imported_parts(imports), reward=JUDGES.get(judge, judge))
        if task is None:
            return job
        how = judge_named(metric) if metric or judge is None else judge
        return replace(job, task=read_task(task, how, encoding=job.encoding, notify=note))

    if gpu is not None:
        start_backend("cpu", host_devices=1)
        job = replace(job, devices=devices or job.devices or job.mesh.model)
        where = nnjax.planning.absent_gpus(gpu, job.devices or 1)
        return _forecast(with_code(job), where, json)

    host_devices, may_keep_split = _host_devices(job, devices, processes or 1)
    with joined(coordinator, processes, process):
        where = start_backend(backend, host_devices=host_devices)
        # The split decides the rounding, so a resumed run keeps it wherever the devices exist.
        kept = job.devices if may_keep_split and (job.devices or 0) <= len(where.devices) else None
        job = with_code(replace(job, devices=devices or kept))
        if plan:
            return _forecast(job, where, json)
        first = where.process_index == 0
        with ProgressDisplay() if first else nullcontext(Watcher()) as display:
            report = run_job(job, where, display, **{name: given[name] for name in _RUN_FLAGS})

    seconds = time.perf_counter() - started
    files = {"checkpoint": "", "plot": PLOT, "metrics": METRICS}
    files |= {"best": BEST} if report.best_step else {}
    files |= {"results": SCORES} if report.evaluation else {}
    files |= {name: name for name in (TENSORBOARD, PROFILE) if given[name]}
    paths = {name: str(job.out / file if file else job.out) for name, file in files.items()}
    if first and json:
        show_json(asdict(report) | {"seconds": seconds} | paths)
    elif first:
        flags = {"--reward": reward, "--eval": task, "--metric": metric}
        code = [word for flag, value in flags.items() if value for word in (flag, value)]
        summarize(report, job, paths, seconds, imports or [], code)
    if report.signal is not None:
        raise Exit(128 + report.signal)
    return None


def _host_devices(job: "TrainingJob", asked: int | None, processes: int) -> tuple[int | None, bool]:
    """The CPU devices that each process needs, and whether a saved run's split suits them."""
    each, spare = divmod(asked or job.devices or 0, processes)
    divides = not spare and each <= MAX_DEVICES
    if asked and not divides:
        raise InputError(
            f"--devices must give each process the same number, at most {MAX_DEVICES}."
        )
    model_axis = job.mesh.model
    groups, rest = divmod(job.devices or model_axis, model_axis)
    suits = divides and not rest and job.recipe.batch % groups == 0
    if each and (asked or suits):
        return each, suits
    return (min(model_axis, MAX_DEVICES) if model_axis > 1 else None), suits


def _objective(named: str | None, reward: str | None, teacher: str | None) -> str | None:
    """A reward or a teacher says which it is."""
    asked = {named, reward and "grpo", teacher and "distill"} - {None, ""}
    if len(asked) > 1:
        raise InputError(
            "A run has one objective. Give only one of --objective, --reward and --teacher."
        )
    return next(iter(asked), None)


def _forecast(job: "TrainingJob", backend: "Backend", json: bool) -> None:
    """The exit status says whether the step fits."""
    from nnjax.cli._progress import ProgressDisplay
    from nnjax.recipes.forecast import forecast
    from nnjax.recipes.trainer import MEMORY_REMEDY

    with ProgressDisplay() as display:
        report = forecast(job, backend, display)
    if json:
        show_json(report.to_json())
    else:
        show(f"\n{report}" if report.fits else f"\n{report}\n\n{MEMORY_REMEDY}")
    if not report.fits:
        raise Exit(1)
