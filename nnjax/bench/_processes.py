"""Whole processes, measured from outside."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from nnjax._cache import cache_folder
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


@dataclass(frozen=True)
class Process:
    """A finished process, measured from outside."""

    output: str
    seconds: float
    peak_bytes: int

    @property
    def counters(self) -> dict[str, int]:
        """The light counters that a command of nnjax printed under `--json`."""
        return json.loads(self.output)["telemetry"]


@contextmanager
def empty_cache() -> Iterator[dict[str, str]]:
    """Variables for a process that finds the downloads and the native kernels, and nothing else."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("hub", "native"):
            if (cache_folder() / name).is_dir():
                shutil.copytree(cache_folder() / name, os.path.join(folder, "nnjax", name))
        yield {
            "HF_HOME": os.environ.get("HF_HOME", str(cache_folder().with_name("huggingface"))),
            "XDG_CACHE_HOME": folder,
            "JAX_COMPILATION_CACHE_DIR": os.path.join(folder, "compiled"),
            "JAX_ENABLE_COMPILATION_CACHE": "true",
        }


def arrivals(module: str, arguments: Sequence[object], cache: Mapping[str, str]) -> list[float]:
    """The seconds from the start of `python -m module` to each of its writes to standard output."""
    command, times = [sys.executable, "-m", module, *map(str, arguments)], []
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        started, env = time.perf_counter(), environment(**cache)
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=log) as process:
            assert process.stdout is not None
            while os.read(process.stdout.fileno(), 2**16):
                times.append(time.perf_counter() - started)
        log.seek(0)
        _check(module, process.returncode, log.read())
    return times


def _check(module: str, status: int, errors: str) -> None:
    if status:
        last_line = errors.strip().rpartition("\n")[2]
        raise NnjaxError(f"python -m {module} failed: {last_line}")


def run_module(
    module: str, arguments: Sequence[object], cache: Mapping[str, str] | None = None
) -> Process:
    """Run `python -m module` from this copy of nnjax. Without a `cache`, it keeps no program."""
    env = environment(**cache or {"JAX_ENABLE_COMPILATION_CACHE": "false"})
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    _check(module, done.returncode, done.stderr)
    output, _, measures = done.stdout.rstrip().rpartition("\n")
    elapsed, peak = measures.split()
    return Process(output, float(elapsed), int(peak) * (1 if sys.platform == "darwin" else 1024))
