"""Backend choice: a named backend runs or raises, and only `auto` falls back."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from nnjax._backends import BACKENDS, REMEDIES
from nnjax._checks import check_choice, check_int
from nnjax.errors import BackendError

# CUDA and ROCm devices both call their platform "gpu", so a backend is asked for by the name
# under which its plugin registers. Apple's GPUs have two plugins.
_PLUGINS = {"cuda": ("cuda",), "rocm": ("rocm",), "metal": ("mps", "METAL"), "cpu": ("cpu",)}


@dataclass(frozen=True)
class Backend:
    """Local devices of one kind. `reason` says why `auto` fell back to the CPU, if it did."""

    name: str
    devices: tuple[Any, ...]
    reason: str = ""

    def __str__(self) -> str:
        count, kind = len(self.devices), self.devices[0].device_kind
        what = "host device" if self.name == "cpu" else kind
        return f"{self.name} ({count} x {what})" + (f"; {self.reason}" if self.reason else "")

    @property
    def donates(self) -> bool:
        """Whether a computation may reuse its inputs' memory. Apple's plugins cannot."""
        return self.name != "metal"

    @cached_property
    def replicated(self) -> Sharding:
        """A whole copy on every device."""
        return self._sharding(PartitionSpec())

    @cached_property
    def split(self) -> Sharding:
        """An equal share of axis 0 on each device."""
        return self._sharding(PartitionSpec("batch"))

    def _sharding(self, spec: PartitionSpec) -> Sharding:
        if len(self.devices) == 1:
            newer = getattr(jax.sharding, "make_single_device_sharding", None)  # jax 0.12's name
            return (newer or jax.sharding.SingleDeviceSharding)(self.devices[0])
        return NamedSharding(Mesh(np.array(self.devices), ("batch",)), spec)


def select_backend(backend: str | Backend = "auto", devices: int | None = None) -> Backend:
    """Find `auto`, `cpu`, `cuda`, `rocm` or `metal`, and take its first `devices` devices.

    A name alone gives one device; a `Backend` alone is returned as it is.

    >>> select_backend("cpu").name
    'cpu'
    """
    if isinstance(backend, Backend):
        found, count = backend, len(backend.devices) if devices is None else devices
    else:
        found, count = find_backend(backend), 1 if devices is None else devices
    check_int("devices", count)
    if count > len(found.devices):
        remedy = "Ask for fewer."
        if found.name == "cpu":
            remedy = f'Call jax.config.update("jax_num_cpu_devices", {count}) before using JAX.'
        raise BackendError(
            f"{count} {found.name} devices were asked for, but there are {len(found.devices)}. "
            + remedy
        )
    return found if count == len(found.devices) else replace(found, devices=found.devices[:count])


def find_backend(name: str) -> Backend:
    """The backend with all of its local devices."""
    check_choice("backend", name, ("auto", *BACKENDS))
    faults: dict[str, str] = {}
    for candidate in _PLUGINS if name == "auto" else (name,):
        for plugin in _PLUGINS[candidate]:
            try:
                devices = tuple(jax.local_devices(backend=plugin))
            except RuntimeError as error:
                if not str(error).startswith("Unknown backend"):
                    faults.setdefault(candidate, " ".join(str(error).split()).rstrip("."))
                continue
            if name == "auto" and candidate == "cpu":
                return Backend("cpu", devices, next(iter(faults.values()), "no GPU backend found"))
            return Backend(candidate, devices)

    reason = next(
        iter(faults.values()), "JAX has no working plugin for it; `nnjax doctor` says why"
    )
    if platforms := jax.config.values["jax_platforms"]:
        reason += f" (JAX_PLATFORMS is {platforms!r})"
    raise BackendError(
        f"The {name} backend is not available: {reason}.\n{REMEDIES.get(name, REMEDIES['cpu'])}"
    )
