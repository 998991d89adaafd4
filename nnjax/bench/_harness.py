"""Timing contestants side by side, and the rows that report them."""

import importlib.metadata
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nnjax
from nnjax._process import environment
from nnjax.errors import NnjaxError

# A child's peak memory starts from its parent's, so the measured process gets a small parent.
_LAUNCHER = """
import resource, subprocess, sys, time
started = time.perf_counter()
status = subprocess.run(sys.argv[1:]).returncode
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


@dataclass
class Row:
    """One contestant's result in one case."""

    case: str
    subject: str
    backend: str
    status: str = "ok"  # or "skipped" or "failed", with the reason in `note`
    value: float | None = None
    unit: str = ""
    spread: float | None = None  # the interquartile range
    compile_seconds: float | None = None
    speedup: float | None = None  # this row's time over that of its case's first row
    share: float | None = None  # of the ceiling that was measured in the same run
    error: float | None = None  # relative to the largest entry
    val_loss: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Timing:
    """A call's median seconds, and their interquartile range."""

    median: float
    spread: float


def race(
    contestants: Mapping[str, Callable[[], object]], rounds: int, turn_seconds: float = 0.4
) -> dict[str, Timing]:
    """Time synchronous calls in short alternating turns, so that all meet the same noise."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, call in contestants.items():
            call()  # untimed: it refills the caches, while the last contestant's threads wind down
            deadline = time.perf_counter() + turn_seconds
            times[name].append(seconds(call))
            while time.perf_counter() < deadline:
                times[name].append(seconds(call))
    quartiles = {name: statistics.quantiles(values) for name, values in times.items()}
    return {name: Timing(q[1], q[2] - q[0]) for name, q in quartiles.items()}


def seconds(call: Callable[[], object]) -> float:
    """How long one call takes."""
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


@dataclass(frozen=True)
class Process:
    """A finished process, measured from outside."""

    output: str
    seconds: float
    peak_bytes: int


def run_module(module: str, arguments: Sequence[object], compiled: str | None = None) -> Process:
    """Run `python -m module` from this copy of nnjax. Its only compilation cache is `compiled`."""
    env = environment(JAX_ENABLE_COMPILATION_CACHE=str(bool(compiled)))
    env |= {"JAX_COMPILATION_CACHE_DIR": compiled} if compiled else {}
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise NnjaxError(f"python -m {module} failed: {last_line}")
    output, _, measures = done.stdout.rstrip().rpartition("\n")
    elapsed, peak = measures.split()
    return Process(output, float(elapsed), int(peak) * (1 if sys.platform == "darwin" else 1024))


def machine() -> dict[str, Any]:
    """The processor and the versions that a result belongs to."""
    facts: dict[str, Any] = {"cpu": platform.processor() or platform.machine()}
    with suppress(OSError):
        if name := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            facts["cpu"] = name[1]
    facts |= {"python": platform.python_version(), "nnjax": nnjax.__version__}
    for package in ("jax", "torch", "transformers", "llama-cpp-python"):
        with suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts


def skip(case: str, subject: str, backend: str, reason: str) -> Row:
    """The row of a contestant that cannot run here."""
    return Row(case, subject, backend, "skipped", note=reason.strip().partition("\n")[0])
