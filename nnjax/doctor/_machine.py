"""What is installed, and which GPUs the system knows of, found without JAX."""

import importlib.metadata
import platform
import re
from contextlib import suppress
from pathlib import Path

import nnjax
from nnjax._cores import cores, processor_name

_PLUGINS = {
    "cuda": r"jax-cuda\d+-(plugin|pjrt)",
    "rocm": r"jax-rocm\d*-(plugin|pjrt)",
    "metal": r"jax-(metal|mps)",
    "tpu": r"libtpu(-nightly)?",
}
_PCI = Path("/sys/bus/pci/devices")
_VENDORS = {"cuda": ("0x10de", "an NVIDIA GPU"), "rocm": ("0x1002", "an AMD GPU")}
# Google's network cards and disks have the same vendor, so a TPU is known by its device.
_GOOGLE, _TPUS = "0x1ae0", ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
_GPU_CLASSES = ("0x03", "0x12")  # display controllers and accelerators
# A container, or Linux under Windows, may show a GPU's driver but no PCI device.
_DRIVER_FILES = {"cuda": ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so"), "rocm": ("/dev/kfd",)}


def versions() -> dict[str, str | None]:
    """The versions that a bug report needs; None for what is not installed."""
    installed = _installed()
    found: dict[str, str | None] = {"nnjax": nnjax.__version__, "python": platform.python_version()}
    found |= {name: installed.get(name) for name in ("jax", "jaxlib", "numpy", "optax")}
    return found | {"system": f"{platform.system()} {platform.machine()}"}


def processor() -> str:
    """With its cores."""
    return f"{processor_name()}, {cores()} cores"


def plugins(backend: str) -> list[str]:
    """The installed JAX plugins for a backend other than the CPU, with their versions."""
    installed = sorted(_installed().items())
    return [f"{name} {v}" for name, v in installed if re.fullmatch(_PLUGINS[backend], name)]


def hardware(backend: str) -> str | None:
    """The accelerator that this backend could use, if there is a sign of one."""
    if backend == "metal":
        apple = (platform.system(), platform.machine()) == ("Darwin", "arm64")
        return "an Apple GPU" if apple else None
    if backend == "tpu":
        return "a TPU" if _on_the_bus(_GOOGLE, "device", _TPUS) else None
    vendor, gpu = _VENDORS[backend]
    if _on_the_bus(vendor, "class", _GPU_CLASSES):
        return gpu
    return gpu if any(Path(path).exists() for path in _DRIVER_FILES[backend]) else None


def _on_the_bus(vendor: str, field: str, starts: tuple[str, ...]) -> bool:
    for device in _PCI.glob("*"):
        with suppress(OSError):
            is_wanted = (device / field).read_text().startswith(starts)
            if is_wanted and (device / "vendor").read_text().strip() == vendor:
                return True
    return False


def _installed() -> dict[str, str]:
    packages = reversed(list(importlib.metadata.distributions()))  # the first on the path wins
    return {re.sub(r"[_.]", "-", str(p.name).lower()): p.version for p in packages}
