"""`nnjax doctor --prove`: the main job, right answers and speed, each in a process of its own.

This process never starts JAX. So it holds no device, and outlives whatever a step does to one.
"""

import datetime
import importlib.util
import json
import math
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from nnjax._process import SHARED_GPU, error_log, last_line, start_module
from nnjax.doctor import _machine
from nnjax.doctor.examine import choose_backend
from nnjax.doctor.report import CheckResult, Proof
from nnjax.errors import BackendError

MINUTES, CPU_MINUTES = 9.5, 30
_TOKENS = 40
_OVERRUN = 2  # times its share of the time that is left, which a step may take


class Step(NamedTuple):
    """`python -m` with `arguments(seconds)`, which prints JSON objects for `read`."""

    name: str
    share: int  # of the time; about its seconds on a fast GPU
    arguments: Callable[[float], Sequence[Any]]
    read: Callable[[dict[str, Any]], CheckResult | None]
    optional: bool = False  # it only adds a comparison, so it may be left for lack of time


def prove(
    backend: str, out: Path, minutes: float | None, say: Callable[[str], None] = print
) -> Proof:
    """Run every step within `minutes`. `out` is rewritten at each finding."""
    started = time.monotonic()
    name, tried = choose_backend(backend)
    if tried[name]["status"] != "available":
        raise BackendError(
            f"{name} cannot be proved. {tried[name]['reason']} {tried[name]['remedy']}"
        )
    for other, found in tried.items():
        if backend == "auto" and name == "cpu" and found["status"] in ("broken", "no plugin"):
            say(f"This proves the CPU, and not {other}. {found['reason']} {found['remedy']}")
    deadline = started + 60 * (minutes or (CPU_MINUTES if name == "cpu" else MINUTES))
    devices = [_machine.processor()] if name == "cpu" else tried[name]["devices"]
    proof = Proof(name, devices, _machine.versions(), datetime.date.today().isoformat())
    proof.write(out)
    with tempfile.TemporaryDirectory() as folder:
        left = steps(name, Path(folder))
        while left:
            step = left[0]
            seconds = max(deadline - time.monotonic(), 0)
            share = seconds * step.share / sum(each.share for each in left)
            say(f"{step.name}...")
            for finding in run_step(step, share, min(_OVERRUN * share, seconds), Path(folder)):
                proof.findings.append(replace(finding, step=step.name))
                proof.seconds = round(time.monotonic() - started)
                proof.write(out)
                if finding.status in ("failed", "late"):
                    say(f"  {finding.status}: {finding.name}: {finding.detail}")
            left.pop(0)
    proof.finished = True
    proof.write(out)
    return proof


def steps(backend: str, folder: Path) -> list[Step]:
    """In order of importance."""
    run, on = folder / "run", ("--backend", backend)

    def fixed(*arguments: object) -> Callable[[float], Sequence[object]]:
        return lambda seconds: arguments

    def kernels(seconds: float) -> Sequence[object]:
        # It keeps to its time by itself, and so lives to store the timings.
        options = "--minutes", max(seconds / 60, 0.01), "--out", folder / "kernels.ndjson"
        return *bench, "kernels", *options, *([] if backend == "cpu" else ["--save"])

    bench = "nnjax", "bench", *on, "--format", "ndjson"
    generate = "nnjax", "generate", *on, "--json", "--model", run, "--max-tokens", _TOKENS
    gpt2 = (*bench, "train", "--preset", "gpt2")
    speed = partial(_read_row, backend, headline=True)
    found = [
        Step("train", 45, fixed("nnjax", "train", *on, "--json", "--out", run), _read_training),
        Step("generate", 20, fixed(*generate), _read_generation),
        Step(
            "answers", 80, fixed("nnjax.doctor._answers", backend, run), lambda x: CheckResult(**x)
        ),
        Step("kernels", 220, kernels, partial(_read_row, backend, headline=False)),
        Step("1B decoding", 60, fixed(*bench, "generate", "--case", "bandwidth"), speed),
        Step("GPT-2's step", 130, fixed(*gpt2, "--quick"), speed),
        Step("GPT-2's step, beside torch.compile", 15, fixed(*gpt2), speed, optional=True),
    ]
    lacking = {"kernels"} if backend in ("metal", "tpu") else set()  # they run only XLA
    has_torch = importlib.util.find_spec("torch") is not None
    return [step for step in found if step.name not in lacking and (has_torch or not step.optional)]


def run_step(step: Step, share: float, most: float, folder: Path) -> Iterator[CheckResult]:
    """Its findings as they come, and one more if it died or took `most` seconds."""
    variables = SHARED_GPU | {
        "HF_HUB_OFFLINE": "1",
        "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled"),  # so that this driver compiles all
        "TF_CPP_MIN_LOG_LEVEL": "1",  # above this, the transfer guard logs nothing
    }
    statuses = set()
    started = time.monotonic()
    with (
        error_log() as log,
        start_module(
            *step.arguments(share),
            variables=variables,
            stdin=subprocess.DEVNULL,
            stderr=log,
            errors="replace",
            process_group=0,
        ) as process,
    ):
        timer = threading.Timer(most, _kill, [process.pid])
        timer.start()
        try:
            for line in process.stdout or ():
                is_object = line.startswith('{"') and line.endswith("}\n")
                finding = step.read(json.loads(line)) if is_object else None
                if finding:
                    statuses.add(finding.status)
                    yield finding
            status = process.wait()
        finally:
            timer.cancel()
            _kill(process.pid)
        last_words = last_line(log)
    if status and time.monotonic() - started >= most:
        late = "skipped" if step.optional else "late"
        yield CheckResult(
            "the rest", late, f"stopped after {most:.0f} s; raise --minutes", headline=True
        )
    elif not statuses or (status and not (status == 1 and "failed" in statuses)):
        yield CheckResult("its process", "failed", f"ended with status {status}. {last_words}")


def _kill(group: int) -> None:
    """With its own workers, one of which may be hung on the device."""
    with suppress(OSError):
        os.killpg(group, signal.SIGKILL)


def _read_training(result: dict[str, Any]) -> CheckResult:
    loss = result["val_loss"]
    guessing = math.log(result["vocab"])
    status = "ok" if loss < guessing / 2 else "failed"
    detail = f"{loss:.2f} in {result['precision']}, where guessing gives {guessing:.2f}"
    return CheckResult("held-out loss", status, detail, headline=True)


def _read_generation(result: dict[str, Any]) -> CheckResult:
    status = "ok" if result["tokens"] == _TOKENS else "failed"
    return CheckResult("from the checkpoint", status, f"{result['tokens']} tokens", headline=True)


def _read_row(backend: str, row: dict[str, Any], *, headline: bool) -> CheckResult | None:
    """A benchmark's. A timing may be left out for lack of time, and a check may not."""
    if row["backend"] != backend:
        return None
    unchecked = row["case"].endswith("conformance") and row["reason"] == "out of time"
    value = row["value"]
    words = [f"{value:,.{0 if value >= 100 else 1}f} {row['unit']}"] if value else []
    words += [f"{row['share']:.0%} of the ceiling"] if row["share"] else []
    detail = row["reason"] or ", ".join(words) or row["note"]
    name = row["subject"] if headline else f"{row['case']}, {row['subject']}"
    broke_off = row["subject"] == "nnjax" and row["status"] == "skipped"  # a whole case, not a peer
    status = "late" if unchecked else "failed" if broke_off else row["status"]
    return CheckResult(name, status, detail, headline=headline)
