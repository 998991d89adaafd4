"""`nnjax bench`."""

import csv
import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from nnjax._checks import check_choice, check_number
from nnjax._cores import choose_threads, cores
from nnjax._paths import local_path
from nnjax.bench.plan import SUITES, BenchPlan
from nnjax.cli._output import note, show, show_json
from nnjax.cli._runtime import BackendOption, start_backend
from nnjax.errors import BackendError, InputError

if TYPE_CHECKING:
    from nnjax.bench.row_format import Row

_OWNERS = {
    "--text": ("train", "generate"),
    "--preset": ("train",),
    "--save": ("kernels",),
    "--minutes": ("kernels",),
    "--model": ("train", "generate", "serve", "probe"),
    "--weights": ("generate", "serve"),
}
_KERNEL_RESULTS = Path("runs/kernels.ndjson")


def bench(
    suite: Annotated[str, Argument(metavar="[SUITE]", help=f"{', '.join(SUITES)} or all.")] = "all",
    case: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A case of the suite; may be repeated.  [default: all]"),
    ] = None,
    quick: Annotated[
        bool, Option("--quick", help="Small cases, within a minute and with no download.")
    ] = False,
    format: Annotated[str, Option(metavar="NAME", help="table, csv or ndjson.")] = "table",
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help=f"Add the rows to a file.  [kernels: {_KERNEL_RESULTS}]"),
    ] = None,
    compare: Annotated[
        Path | None, Option(metavar="FILE", help="Show the change against a saved run.")
    ] = None,
    text: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="train, generate: the text.  [default: Python's reference]"),
    ] = None,
    preset: Annotated[
        str | None, Option(metavar="NAME", help="train: nanogpt-cpu (default) or gpt2.")
    ] = None,
    model: Annotated[
        str | None,
        Option(metavar="SOURCE", help="Another model, or random-1b; for train, LoRA's."),
    ] = None,
    weights: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="generate, serve: f32, bf16, int8 or int4; may be repeated."),
    ] = None,
    save: Annotated[
        bool, Option("--save", help="kernels: store the timings for `auto` to go by.")
    ] = False,
    minutes: Annotated[
        float | None, Option(metavar="X", help="kernels: the time allowed.  [default: 7.5]")
    ] = None,
    backend: BackendOption = "auto",
) -> None:
    """Measure speed and memory on each backend, beside the peers that are installed."""
    from nnjax.bench import comparison, row_format

    check_choice("suite", suite, (*SUITES, "all"))
    check_choice("format", format, ("table", "csv", "ndjson"))
    given = {"--text": text, "--save": save or None, "--minutes": minutes, "--model": model}
    for flag, value in (given | {"--weights": weights, "--preset": preset}).items():
        if value is not None and suite not in (*_OWNERS[flag], "all"):
            raise InputError(f"{flag} belongs to `nnjax bench {_OWNERS[flag][0]}`.")
    baseline = comparison.Baseline(row_format.read(compare)) if compare else None
    plan = BenchPlan(
        suites=SUITES if suite == "all" else [suite],
        cases=case or (),
        quick=quick,
        texts=text or (),
        preset=preset or "nanogpt-cpu",
        model=model or "",
        weight_formats=weights or (),
        minutes=minutes,
        save=save,
        cores=cores(),
        threads=choose_threads(),
        say=note,
    )
    rows = _start(plan, backend)
    rows = map(baseline.compare, rows) if baseline else rows
    out = (out and local_path(out)) or (_KERNEL_RESULTS if suite == "kernels" else None)
    done = _print(_logged(rows, out) if out else rows, format)
    if baseline and not baseline.matches:
        note(f"{compare} has none of these results, so nothing was compared.")
    if baseline and baseline.differences:
        note(f"The saved run was made elsewhere: {'; '.join(baseline.differences.values())}.")
    if any(row.status == "failed" for row in done):
        raise Exit(1)


def _start(plan: BenchPlan, backend: str) -> Iterator["Row"]:
    """Whatever can be refused is refused before anything is measured."""
    from nnjax.bench import runner
    from nnjax.data import read_corpus
    from nnjax.ops import kernel_timings
    from nnjax.ops.packed import WEIGHT_FORMATS

    check_choice("preset", plan.preset, ("nanogpt-cpu", "gpt2"))
    for name in plan.weight_formats:
        check_choice("weights", name, WEIGHT_FORMATS)
    if plan.minutes is not None:
        check_number("minutes", plan.minutes, above=0, at_most=1440)
    if plan.save and plan.quick:
        raise InputError("--save needs every case checked, so it cannot go with --quick.")
    if plan.preset == "gpt2" and (plan.texts or set(plan.cases) - {"step"}):
        raise InputError("The gpt2 preset times a step on random ids. Drop --text and --case.")
    cases = runner.choose_cases(plan)
    if plan.texts and len(cases) > 1:  # or a wrong path would show only after the first suites
        read_corpus(plan.texts)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # peers and child processes share a GPU
    spread = "train" in cases and plan.preset != "gpt2"  # as `nnjax train` would
    where = start_backend(backend, host_devices=None if spread else 1)
    if plan.save and where.name not in ("cuda", "rocm"):
        raise BackendError(
            f"--save needs an NVIDIA or AMD GPU, and the backend is {where}. Drop it to rehearse."
        )
    if plan.save:
        kernel_timings.save([])  # to see that the file can take the results
    if len(cases) > 1 and not (plan.quick or plan.cases):
        note("All the suites take about an hour on two cores. --quick takes under one.")
    return runner.run(plan, backend)


def _logged(rows: Iterable["Row"], path: Path) -> Iterator["Row"]:
    """Each row goes to the file as it comes, after those of earlier runs."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a", encoding="ascii")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None
    with file:
        for row in rows:
            print(json.dumps(row.to_json()), file=file, flush=True)
            yield row
    note(f"The rows are in {path}")


def _print(rows: Iterable["Row"], format: str) -> list["Row"]:
    from nnjax.bench import tables

    writer = csv.DictWriter(sys.stdout, tables.CSV_COLUMNS, lineterminator="\n")
    done: list[Row] = []
    for row in rows:
        if format == "ndjson":
            show_json(row.to_json())
        elif format == "csv":
            if not done:
                writer.writeheader()
            writer.writerow(tables.flat(row))
        done.append(row)
    if format == "table":
        show("\n".join(tables.tables(done)))
    return done
