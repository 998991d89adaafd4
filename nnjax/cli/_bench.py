"""`nnjax bench`."""

import csv
import sys
from dataclasses import asdict, fields
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnjax._checks import check_choice
from nnjax.cli._output import note, show, show_json
from nnjax.cli._runtime import BackendOption, cores, start_backend


def bench(
    suite: Annotated[str, Argument(metavar="[SUITE]", help="train.")] = "train",
    text: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="Text to train on.  [default: Python's reference]"),
    ] = None,
    case: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="step, telemetry, loss, memory or bpe.  [default: all]"),
    ] = None,
    quick: Annotated[
        bool, Option("--quick", help="Only the step, beside two of PyTorch's five modes.")
    ] = False,
    format: Annotated[str, Option(metavar="NAME", help="table, csv or ndjson.")] = "table",
    backend: BackendOption = "auto",
) -> None:
    """Measure speed and memory, beside PyTorch where it is installed."""
    check_choice("suite", suite, ("train",))
    check_choice("format", format, ("table", "csv", "ndjson"))
    from nnjax.bench import _train
    from nnjax.bench._harness import Row, machine

    cases = case or (("step",) if quick else _train.CASES)
    for name in cases:
        check_choice("case", name, _train.CASES)
    where = start_backend(backend)
    facts = machine() | {"cores": cores(), "device": where.devices[0].device_kind}
    rows = _train.run(text or (), where, cases, quick=quick, say=note)

    if format == "ndjson":
        for row in rows:
            show_json({"version": 1} | asdict(row) | {"machine": facts})
    elif format == "csv":
        names = [field.name for field in fields(Row)]
        writer = csv.DictWriter(sys.stdout, [*names, *facts], lineterminator="\n")
        writer.writeheader()
        writer.writerows(asdict(row) | facts for row in rows)
    else:
        table = [("case", "subject", "result", "spread", "compile", "ratio", "val_loss", "")]
        for row in rows:
            result = _cell(row.value, "{:,.1f} " + row.unit) or row.status
            timing = _cell(row.spread, "{:.1f}"), _cell(row.compile_seconds, "{:.1f} s")
            outcome = _cell(row.speedup, "{:.2f}x"), _cell(row.val_loss, "{:.4f}")
            table.append((row.case, row.subject, result, *timing, *outcome, row.note))
        show(f"{where.name}: " + ", ".join(f"{name} {value}" for name, value in facts.items()))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for line in table:
            show("  ".join(map(str.ljust, line, widths)).rstrip())
        show("ratio: a row's time over the first row of its case; spread: interquartile range")


def _cell(value: float | None, template: str) -> str:
    return "" if value is None else template.format(value)
