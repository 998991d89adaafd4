"""Whole processes, measured from outside."""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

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
