"""`nnjax bench`."""

import csv
import json
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from nnjax._checks import check_choice, check_number
from nnjax.cli._cores import choose_tiles, cores
from nnjax.cli._output import note, show, show_json
from nnjax.cli._runtime import BackendOption, start_backend
from nnjax.errors import BackendError, InputError

if TYPE_CHECKING:
    from nnjax.bench._harness import Row
    from nnjax.runtime import Backend

_OWNERS = {
    "--text": ("train", "generate"),
    "--preset": ("train",),
    "--save": ("kernels",),
    "--minutes": ("kernels",),
    "--model": ("generate", "serve"),
    "--weights": ("generate", "serve"),
}
_KERNEL_RESULTS = Path("runs/kernels.ndjson")


def bench(
    suite: Annotated[
        str, Argument(metavar="[SUITE]", help="train, kernels, generate or serve.")
    ] = "train",
    text: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="train, generate: the text.  [default: Python's reference]"),
    ] = None,
    preset: Annotated[
        str | None, Option(metavar="NAME", help="train: nanogpt-cpu (default) or gpt2.")
    ] = None,
    model: Annotated[
        str | None,
        Option(metavar="SOURCE", help="generate, serve: the model.  [default: SmolLM2-135M]"),
    ] = None,
    weights: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="generate, serve: f32, bf16 or int8; may be repeated."),
    ] = None,
    case: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="A case of the suite; may be repeated.  [default: all]",
        ),
    ] = None,
    quick: Annotated[
        bool, Option("--quick", help="Only the first cases, and fewer peers.")
    ] = False,
    save: Annotated[
        bool, Option("--save", help="kernels: store the timings for `auto` to go by.")
    ] = False,
    minutes: Annotated[
        float | None, Option(metavar="X", help="kernels: the time allowed.  [default: 7.5]")
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help=f"Add the rows to a file.  [kernels: {_KERNEL_RESULTS}]"),
    ] = None,
    format: Annotated[str, Option(metavar="NAME", help="table, csv or ndjson.")] = "table",
    backend: BackendOption = "auto",
) -> None:
    """Measure speed and memory, beside the peers that are installed."""
    check_choice("suite", suite, ("train", "kernels", "generate", "serve"))
    check_choice("format", format, ("table", "csv", "ndjson"))
    given = {"--text": text, "--save": save or None, "--minutes": minutes, "--model": model}
    for flag, value in (given | {"--weights": weights, "--preset": preset}).items():
        if value is not None and suite not in _OWNERS[flag]:
            raise InputError(f"{flag} belongs to `nnjax bench {_OWNERS[flag][0]}`.")
    if suite == "train":
        where, rows = _train(preset or "nanogpt-cpu", text or [], case, quick, backend)
    elif suite in ("generate", "serve"):
        where, rows = _inference(suite, model, text or [], weights or [], case, quick, backend)
    else:
        where, rows = _kernels(case, quick, save, minutes, backend)
        out = out or _KERNEL_RESULTS
    from nnjax.bench._harness import machine

    facts = machine() | {"cores": cores(), "device": where.devices[0].device_kind}
    done = _report(_logged(rows, facts, out) if out else rows, facts, where.name, format)
    if any(row.status == "failed" for row in done):
        raise Exit(1)


def _train(
    preset: str, texts: list[Path], cases: list[str] | None, quick: bool, backend: str
) -> tuple["Backend", Iterable["Row"]]:
    from nnjax.bench import _gpt2, _train

    check_choice("preset", preset, ("nanogpt-cpu", "gpt2"))
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the peer and child processes share it
    if preset == "gpt2":
        if texts or set(cases or ()) - {"step"}:
            raise InputError("The gpt2 preset times a step on random ids. Drop --text and --case.")
        where = start_backend(backend, host_devices=1)
        return where, _gpt2.run(where, quick=quick, say=note)
    for name in cases or ():
        check_choice("case", name, _train.CASES)
    where = start_backend(backend)
    chosen = cases or (("step",) if quick else _train.CASES)
    return where, _train.run(texts, where, chosen, quick=quick, say=note)


def _inference(
    suite: str,
    model: str | None,
    texts: list[Path],
    widths: list[str],
    cases: list[str] | None,
    quick: bool,
    backend: str,
) -> tuple["Backend", Iterable["Row"]]:
    from nnjax.bench import _generate, _serve
    from nnjax.ops._packed import WIDTHS

    for name in widths:
        check_choice("weights", name, WIDTHS)
    for name in cases or ():
        check_choice("case", name, _serve.CASES if suite == "serve" else _generate.CASES)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the peer and child processes share it
    where = start_backend(backend, host_devices=1)
    source = model or _generate.MODEL
    options: dict[str, Any] = {"threads": choose_tiles()} | ({"widths": widths} if widths else {})
    if suite == "serve":
        chosen = cases or _serve.CASES[: 1 if quick else None]
        return where, _serve.run(source, where, chosen, note, **options)
    chosen = cases or _generate.CASES[: 1 if quick else None]
    return where, _generate.run(source, where, chosen, note, texts=texts, **options)


def _kernels(
    cases: list[str] | None, quick: bool, save: bool, minutes: float | None, backend: str
) -> tuple["Backend", Iterable["Row"]]:
    from nnjax.bench._kernels import MINUTES, OPS, Suite
    from nnjax.ops import _timings

    for name in cases or ():
        check_choice("case", name, OPS)
    check_number(
        "minutes", minutes := MINUTES if minutes is None else minutes, above=0, at_most=1440
    )
    if save and quick:
        raise InputError("--save needs every case checked, so it cannot go with --quick.")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the GPU is for the child processes
    where = start_backend(backend, host_devices=1)
    suite = Suite(where, cases or OPS, quick, minutes, cores(), note)
    if save and suite.rehearsal:
        raise BackendError(
            f"--save needs an NVIDIA or AMD GPU, and the backend is {where}. Drop it to rehearse."
        )
    if save:
        _timings.save([])  # a file that cannot take the results is refused now

    def rows() -> Iterator["Row"]:
        yield from suite.run()
        if save:
            _timings.save(suite.records)
            note(f"Stored {len(suite.records)} timings in {_timings.user_file()}")

    return where, rows()


def _logged(rows: Iterable["Row"], facts: dict[str, Any], path: Path) -> Iterator["Row"]:
    """Each row goes to the file as it comes, after those of earlier runs."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a", encoding="ascii")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None
    with file:
        for row in rows:
            print(json.dumps(_as_json(row, facts)), file=file, flush=True)
            yield row
    note(f"The rows are in {path}")


def _as_json(row: "Row", facts: dict[str, Any]) -> dict[str, Any]:
    return {"version": 1} | asdict(row) | {"machine": facts}


def _report(rows: Iterable["Row"], facts: dict[str, Any], backend: str, format: str) -> list["Row"]:
    from nnjax.bench._harness import Row

    names = [field.name for field in fields(Row)]
    writer = csv.DictWriter(sys.stdout, [*names, *facts], lineterminator="\n")
    if format == "csv":
        writer.writeheader()
    done = []
    for row in rows:
        done.append(row)
        if format == "ndjson":
            show_json(_as_json(row, facts))
        elif format == "csv":
            writer.writerow(asdict(row) | facts)
    if format == "table":
        show(f"{backend}: " + ", ".join(f"{name} {value}" for name, value in facts.items()))
        _table(done)
    return done


def _table(rows: list["Row"]) -> None:
    def column(name: str, template: str) -> list[str]:
        return ["" if (x := getattr(row, name)) is None else template.format(x) for row in rows]

    results = zip(column("value", "{:,.1f} "), rows, strict=True)
    columns = {
        "case": [
            "" if i and row.case == rows[i - 1].case else row.case for i, row in enumerate(rows)
        ],
        "subject": column("subject", "{}"),
        "result": [value + row.unit if value else row.status for value, row in results],
        "spread": column("spread", "{:.1f}"),
        "compile": column("compile_seconds", "{:.1f} s"),
        "ratio": column("speedup", "{:.2f}x"),
        "of ceiling": column("share", "{:.0%}"),
        "error": column("error", "{:.0e}"),
        "val_loss": column("val_loss", "{:.4f}"),
        "": column("note", "{}"),
    }
    table = [[title, *cells] for title, cells in columns.items() if any(cells)]
    widths = [max(map(len, cells)) for cells in table]
    for line in zip(*table, strict=True):
        show("  ".join(map(str.ljust, line, widths)).rstrip())
    show("ratio: a row's time over the first row of its case; spread: interquartile range")
