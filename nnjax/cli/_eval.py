"""`nnjax eval`."""

import itertools
import json as json_text
import os
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from nnjax._paths import local_path
from nnjax.cli._output import show, show_json
from nnjax.cli._parts import ImportOption, judge_named
from nnjax.cli._runtime import BackendOption, JsonOption
from nnjax.cli._session import (
    CacheOption,
    PlacementOption,
    SessionFlags,
    TilesOption,
    WeightsOption,
)
from nnjax.errors import InputError

if TYPE_CHECKING:
    from nnjax.evaluation import Result

MetricOption = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="perplexity, choice, choice-norm, exact, json, or FILE.py:FUNCTION.  "
        "[default: by the file]",
    ),
]
ChatOption = Annotated[
    bool | None,
    Option(
        "--chat/--no-chat",
        help="Whether a prompt is a user's message.  [default: if the model chats]",
    ),
]
StopOption = Annotated[
    list[str] | None, Option(metavar="TEXT", help="End an answer before this. May be repeated.")
]
_RUNS = Path("runs")


def evaluate(
    files: Annotated[
        list[str], Argument(metavar="FILE...", help="Text or records, as `train` reads them.")
    ],
    models: Annotated[
        list[str],
        Option("--model", metavar="SOURCE", help="Repeat it to compare others with the first."),
    ],
    metric: MetricOption = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="For each example's result.  [default: a new one in runs/]"),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file in --out.")] = False,
    limit: Annotated[
        int | None, Option(metavar="N", help="Only the first examples.", min=1)
    ] = None,
    chat: ChatOption = None,
    max_tokens: Annotated[
        int | None, Option(metavar="N", help="Of an answer.  [default: 256]", min=1)
    ] = None,
    stop: StopOption = None,
    batch: Annotated[int, Option(metavar="N", help="Answers to write side by side.", min=1)] = 16,
    context: Annotated[
        int | None, Option(metavar="N", help="Tokens to score at once.  [default: 2048]", min=1)
    ] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="If the files are not UTF-8.")
    ] = None,
    as_text: Annotated[bool, Option("--as-text", help="Read JSON and tables as prose.")] = False,
    weights: WeightsOption = "auto",
    cache: CacheOption = "auto",
    placement: PlacementOption = None,
    tiles: TilesOption = None,
    imports: ImportOption = None,
    backend: BackendOption = "auto",
    json: JsonOption = False,
) -> None:
    """Measure a language model's perplexity, or score it on a task, and compare models."""
    started = time.perf_counter()
    from nnjax import evaluation, formats
    from nnjax.cli._progress import ProgressDisplay
    from nnjax.inference import TextSession

    out = _results_file(out, overwrite, files)
    flags = SessionFlags(weights, tiles, imports, cache, None, placement)
    where = flags.start_backend(backend)
    results = []
    options: dict[str, Any] = {
        "chat": chat,
        "max_tokens": max_tokens,
        "stop": stop,
        "batch": batch,
        "context": context,
    }
    with ProgressDisplay() as display:
        task = evaluation.read_task(
            files,
            judge_named(metric),
            limit=limit,
            encoding=encoding,
            as_text=as_text,
            notify=display.say,
        )
        for model in models[1:]:
            formats.inspect(model)  # a mistyped name is refused now, and not after the first model
        for model in models:
            display.stage(f"loading {model}")
            session = flags.open(TextSession, model, where)
            progress = display.counter(f"scoring {model}")
            results.append(evaluation.score(session, task, progress=progress, **options))
            del session
            _write(out, models, results)

    summaries = [
        {"model": name} | each.summary() for name, each in zip(models, results, strict=True)
    ]
    for summary, result in zip(summaries[1:], results[1:], strict=True):
        summary["difference"] = asdict(evaluation.compare(results[0], result))
    if json:
        whole = {"metric": task.metric, "examples": len(task), "models": summaries}
        show_json(whole | {"results": str(out), "seconds": time.perf_counter() - started})
        return
    examples = f"{len(task):,} examples" if len(task) > 1 else "1 example"
    show(f"{task.metric} on {examples}, with standard errors")
    width = max(map(len, models))
    for name, summary, result in zip(models, summaries, results, strict=True):
        show(f"  {name:<{width}}  {score_text(summary)}")
        if "difference" in summary:
            show(f"  {'':<{width}}  {difference_text(summary)} against {models[0]}")
        if cut := sum(row.get("reason") == "length" for row in result.examples):
            show(f"  {'':<{width}}  {cut:,} answers ran out of tokens; see --max-tokens and --stop")
    show(f"each example: {out}")


def score_text(summary: dict[str, Any]) -> str:
    """A `Result.summary` in a line."""

    def with_error(value: float, error: float | None, digits: int) -> str:
        return f"{value:,.{digits}f}" + ("" if error is None else f" +/- {error:,.{digits}f}")

    mean = with_error(summary["mean"], summary["standard_error"], 4)
    if "perplexity" not in summary:
        return mean
    perplexity = with_error(summary["perplexity"], summary["perplexity_standard_error"], 2)
    return f"perplexity {perplexity}; {mean} bits per byte"


def difference_text(summary: dict[str, Any]) -> str:
    from nnjax.evaluation import Difference

    return str(Difference(**summary["difference"]))


def _results_file(out: Path | None, overwrite: bool, files: list[str]) -> Path:
    names = (_RUNS / (f"eval-{n}.jsonl" if n > 1 else "eval.jsonl") for n in itertools.count(1))
    path = local_path(out) if out else next(name for name in names if not name.exists())
    if any(path.resolve() == Path(file).expanduser().resolve() for file in files):
        raise InputError(f"{path} is the task itself. Name another file as --out.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file as --out.")
    if path.is_file() and not overwrite:
        raise InputError(f"{path} exists. Replace it with --overwrite, or choose another --out.")
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    if not (nearest.is_dir() and os.access(path if path.exists() else nearest, os.W_OK)):
        raise InputError(f"Cannot write {path}. Choose another --out.")
    return path


def _write(path: Path, models: list[str], results: "list[Result]") -> None:
    """A line for each model and example."""
    pairs = zip(models, results, strict=False)
    rows = ({"model": name} | row for name, result in pairs for row in result.examples)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8") as file:
            file.writelines(
                f"{json_text.dumps(x, ensure_ascii=False, default=str)}\n" for x in rows
            )
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None
