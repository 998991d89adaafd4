"""The machine's GPUs as their drivers report them, found without starting JAX."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# Each limits the GPUs that a process sees, to a list with commas.
VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


class NvidiaGPU(NamedTuple):
    name: str
    capability: float
    driver: int  # its major version


def nvidia_gpus() -> list[NvidiaGPU]:
    """None if the driver's own program is missing, or gives no answer."""
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        lines = subprocess.check_output(query, text=True, stderr=subprocess.DEVNULL, timeout=30)
        return [
            NvidiaGPU(name, float(capability), int(driver.partition(".")[0]))
            for name, capability, driver in (line.rsplit(", ", 2) for line in lines.splitlines())
        ]
    return []


def visible_gpus() -> int:
    """How many NVIDIA or AMD GPUs this process may use."""
    for variable in VISIBILITY:
        if variable in os.environ:
            return sum(each.strip() not in ("", "-1") for each in os.environ[variable].split(","))
    amd = 0
    for node in _AMD_NODES.glob("*/gpu_id"):
        with suppress(OSError):  # a container may not read those that it was not given
            amd += node.read_text().strip() != "0"  # which is a CPU's
    return len(nvidia_gpus()) or amd
