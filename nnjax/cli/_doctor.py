"""`nnjax doctor`."""

import itertools
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from nnjax._checks import check_number
from nnjax._paths import local_path
from nnjax.cli._output import command, note, show, show_json
from nnjax.cli._runtime import BackendOption, JsonOption
from nnjax.errors import InputError


def doctor(
    prove: Annotated[
        bool, Option("--prove", help="Train, check every kernel and measure speed, in minutes.")
    ] = False,
    minutes: Annotated[
        float | None,
        Option(metavar="X", help="With --prove: the time allowed.  [default: 9.5; on a CPU, 30]"),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="With --prove: the report.  [default: a new one in runs/]"),
    ] = None,
    backend: BackendOption = "auto",
    json: JsonOption = False,
) -> None:
    """Show what works on this machine, and how to get what does not."""
    from nnjax.doctor.examine import examine

    if prove:
        return _prove(backend, out, minutes, json)
    if minutes is not None or out is not None:
        raise InputError("--minutes and --out go with --prove.")
    report = examine(backend)
    name = report["backend"]
    report["verify"] = [
        command("doctor", "--prove", "--backend", name),
        f'make test ARGS="--backend {name}"',
        f'make acceptance ARGS="--backend {name}"',
    ]
    if json:
        show_json(report)
    else:
        show("\n".join(_lines(report)))
    if not report["ok"]:
        raise Exit(1)
    return None


def _prove(backend: str, out: Path | None, minutes: float | None, json: bool) -> None:
    from nnjax.doctor.proof import prove

    if minutes is not None:
        check_number("minutes", minutes, above=0, at_most=1440)
    names = (Path(f"runs/proof-{n}.json") for n in itertools.count(1))
    out = local_path(out) if out else next(name for name in names if not name.exists())
    if out.exists():
        raise InputError(f"{out} exists. Move it away, or choose another --out.")
    proof = prove(backend, out, minutes, note)
    note(f"The whole report is in {out}\n")
    if json:
        show_json(proof.to_json())
    else:
        show(proof.table())
    if proof.verdict != "passed":
        raise Exit(1)


def _lines(report: dict[str, Any]) -> list[str]:
    name, versions = report["backend"], report["versions"]
    lines = [", ".join(f"{part} {version or 'missing'}" for part, version in versions.items())]
    lines += ["", "Backends"]
    for backend, found in report["backends"].items():
        devices = ", ".join(f"{n} x {kind}" for kind, n in Counter(found.get("devices")).items())
        lines.append(f"  {backend:<7}{found['status']:<11}{devices or found['reason']}")
        lines += [f"{'':20}{found['remedy']}"] if "remedy" in found else []

    if report["error"]:
        lines += ["", f"Nothing could be checked on {name}: {report['error']}"]
    else:
        lines += ["", f"Kernels on {name}, and their error against NumPy float64"]
        for check in report["ops"]:
            outcome = check["reason"] or f"{check['error']:.0e}"
            lines.append(f"  {check['op']:<18}{check['kernel']:<7} {check['status']:<8}{outcome}")
        lines.append(f"  `nnjax train` multiplies in {report['precision']} here.")
        native, telemetry = report["native"], report["telemetry"]
        outcome = native.get("reason") or f"their instruction set is {native['form']}"
        lines += ["", f"Native kernels for inference on the CPU: {native['status']}; {outcome}"]
        outcome = telemetry.get("reason") or f"saw all {len(telemetry['controls'])} planted events"
        lines += ["", f"Telemetry self-test: {telemetry['status']}; {outcome}"]
    return [
        *lines,
        "",
        "To verify this machine; `make` needs the checkout",
        *map("  {}".format, report["verify"]),
    ]
