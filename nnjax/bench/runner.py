"""Every suite on every backend, and the ratios between their rows."""

import importlib
import importlib.metadata
import platform
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

import nnjax
from nnjax._backends import BACKENDS
from nnjax._checks import check_choice
from nnjax._cores import processor_name
from nnjax.bench import _models
from nnjax.bench.plan import DEFAULT_MODELS, RANDOM_1B, BenchPlan
from nnjax.bench.row_format import PACKAGES, Row, skip
from nnjax.errors import BackendError, InputError, NnjaxError
from nnjax.runtime import Backend
from nnjax.runtime.backend import find_backend

_QUICK_SECONDS = 45  # after which a quick run starts nothing more
_MADE_UP = "a made-up Llama"


def choose_cases(plan: BenchPlan) -> dict[str, Sequence[str]]:
    """The suites that have something to do, and their cases."""
    suites = {name: _suite(name) for name in plan.suites}
    known = dict.fromkeys(case for suite in suites.values() for case in suite.CASES)
    for case in plan.cases:
        check_choice("case", case, known)
    if not plan.cases:
        return {name: s.QUICK_CASES if plan.quick else s.CASES for name, s in suites.items()}
    chosen = {name: [c for c in s.CASES if c in plan.cases] for name, s in suites.items()}
    return {name: cases for name, cases in chosen.items() if cases}


def run(plan: BenchPlan, backend: str) -> Iterator[Row]:
    """`auto` is the CPU and then each other backend that works. Rows come a case at a time."""
    deadline = time.monotonic() + (_QUICK_SECONDS if plan.quick else float("inf"))
    present, absent = _backends(backend)
    facts = machine() | {"cores": plan.cores}
    with ExitStack() as stack:
        for suite, cases in choose_cases(plan).items():
            own, model = _for_suite(plan, suite, stack)
            done: list[Row] = []
            for where in present:
                if suite == "kernels" and where.name == "cpu" and len(present) > 1:
                    continue  # a CPU would only rehearse
                late = time.monotonic() > deadline
                for rows in _measure(suite, own, where, cases, late):
                    add_speedups(rows, done)
                    done += rows
                    device = facts | {"device": where.devices[0].device_kind}
                    for row in rows:
                        yield replace(row, suite=suite, model=row.model or model, machine=device)
            for row in _missing(done, absent):
                yield replace(row, suite=suite, model=model, machine=facts)


def add_speedups(rows: list[Row], earlier: list[Row]) -> None:
    """For one case on one backend. Without a twin on the CPU, ours meets our fastest there."""
    for row in rows:
        if not (speed := row.speed):
            continue
        alike = [r for r in (*earlier, *rows) if (r.case, r.unit) == (row.case, row.unit)]
        speeds = [(other, theirs) for other in alike if (theirs := other.speed)]
        on_cpu = {r.subject: x for r, x in speeds if (r.backend, r.peer) == ("cpu", row.peer)}
        # Work that stays on a CPU needs no transfers, so it is not charged for any.
        twin = row.subject.removesuffix(" with transfers")
        if base := on_cpu.get(twin, 0 if row.peer else max(on_cpu.values(), default=0)):
            row.speedup_over_cpu = speed / base
        if not row.peer:
            row.speedup_over_peers = {
                r.subject: speed / x for r, x in speeds if r.peer and r.backend == row.backend
            }


def machine() -> dict[str, Any]:
    """The processor and the versions that a result belongs to."""
    facts: dict[str, Any] = {"cpu": processor_name()}
    facts |= {"system": f"{platform.system()} {platform.machine()}"}
    facts |= {"python": platform.python_version(), "nnjax": nnjax.__version__}
    for package in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts


def _suite(name: str) -> Any:
    """A module with `CASES`, `QUICK_CASES` and `run(plan, backend, cases)`."""
    return importlib.import_module(f"nnjax.bench._{name}")


def _backends(asked: str) -> tuple[list[Backend], dict[str, str]]:
    """Those to measure, and why each of the others is not."""
    present, absent = [], {}
    for name in BACKENDS:
        if asked not in ("auto", name):
            absent[name] = f"Only the {asked} backend was asked for."
            continue
        try:
            present.append(find_backend(name))
        except BackendError as error:
            absent[name] = str(error)
    return present, absent


def _for_suite(plan: BenchPlan, suite: str, stack: ExitStack) -> tuple[BenchPlan, str]:
    """The plan with its defaults filled in, and the name of the model that the rows are about."""
    if suite == "kernels" and plan.quick and plan.minutes is None:
        return replace(plan, minutes=0.75 if len(plan.suites) == 1 else 0.3), ""
    if suite not in DEFAULT_MODELS:
        return plan, ""
    if plan.model == RANDOM_1B:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _models.export_random_1b(folder)
        return replace(plan, model=str(folder)), plan.model
    if plan.model or not plan.quick:
        model = plan.model or DEFAULT_MODELS[suite]
        return replace(plan, model=model), model
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model")
    _models.save_small_llama(folder)
    return replace(plan, model=str(folder)), _MADE_UP


def _measure(
    suite: str, plan: BenchPlan, backend: Backend, cases: Sequence[str], late: bool
) -> Iterator[list[Row]]:
    """A suite that breaks off gives a row that says why, and the run goes on."""
    if late:
        reason = f"The quick run's minute is up. Run `nnjax bench {suite} --quick` alone."
        yield [skip(case, "nnjax", backend.name, reason) for case in cases]
        return
    plan.say(f"Measuring {suite} on {backend.name}")
    found = _suite(suite).run(plan, backend, cases)
    try:
        while True:
            with jax.default_device(backend.devices[0]):
                rows = next(found, None)
            if rows is None:
                return
            yield rows
    except InputError:
        raise
    except (NnjaxError, RuntimeError, MemoryError) as fault:  # XLA's errors are RuntimeErrors
        yield [replace(skip(suite, "nnjax", backend.name, fault), status="failed")]
    finally:
        found.close()


def _missing(done: list[Row], absent: dict[str, str]) -> Iterator[Row]:
    had = {(row.case, row.backend) for row in done}
    for case, size in {row.case: row.size for row in done}.items():
        for name in BACKENDS:
            if (case, name) not in had:
                reason = absent.get(name, f"This case is not run on {name}.")
                yield replace(skip(case, "nnjax", name, reason), size=size)
