"""Backend choice: a named backend runs or raises, and only `auto` falls back."""

import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, islice
from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from nnjax._backends import BACKENDS, how_to_get
from nnjax._checks import check_choice, check_int
from nnjax._tree import Tree, is_key, map_named
from nnjax.errors import BackendError, InputError
from nnjax.runtime.model_axis import BATCH, MODEL

# CUDA and ROCm devices both call their platform "gpu", so a backend is asked for by the name
# under which its plugin registers. Apple's GPUs have two plugins.
_PLUGINS = {
    "cuda": ("cuda",),
    "rocm": ("rocm",),
    "tpu": ("tpu",),
    "metal": ("mps", "METAL"),
    "cpu": ("cpu",),
}
UNUSABLE: dict[str, str] = {}  # why a backend that starts cannot serve this job; `join` says


@dataclass(frozen=True)
class Backend:
    """Devices of one kind. `reason` says why `auto` fell back to the CPU, if it did.

    With a `model_axis`, that many neighbouring devices share each layer, as `splits` says, and the
    groups share a batch's rows.
    """

    name: str
    devices: tuple[Any, ...]
    reason: str = ""
    model_axis: int = 1
    splits: tuple[tuple[str, int], ...] = ()  # as from `layers.leaf_splits`
    absent_bytes: int = 0  # the memory of each, if they are `planning.absent_gpus`

    def __str__(self) -> str:
        count = len(self.devices)
        kind = self.devices[0].device_kind
        what = "host device" if self.name == "cpu" else kind
        what += f" in {self.process_count} processes" if self.process_count > 1 else ""
        return f"{self.name} ({count} x {what})" + (f"; {self.reason}" if self.reason else "")

    @cached_property
    def local_devices(self) -> tuple[Any, ...]:
        """Those of this process."""
        if self.absent_bytes:
            return self.devices
        return tuple(d for d in self.devices if d.process_index == d.client.process_index())

    @cached_property
    def share(self) -> tuple[int, int]:
        """This process's number, and how many processes the devices belong to."""
        processes = sorted({device.process_index for device in self.devices})
        return processes.index(self.local_devices[0].process_index), len(processes)

    @property
    def process_index(self) -> int:
        """This process's number among those of the devices. The first writes a run's files."""
        return self.share[0]

    @property
    def process_count(self) -> int:
        """How many processes the devices belong to."""
        return self.share[1]

    @property
    def multiplies_bf16(self) -> bool:
        """Whether this is an accelerator with bfloat16 products."""
        if self.name == "cuda":
            return float(self.devices[0].compute_capability) >= 8
        return self.name in ("rocm", "tpu")

    def as_target(self) -> AbstractContextManager[Any]:
        """A context in which operations choose their implementations for these devices."""
        whole: Any = self.replicated
        if self.absent_bytes:
            return jax.sharding.use_abstract_mesh(whole.mesh.abstract_mesh)
        return targeting(whole)

    @property
    def donates(self) -> bool:
        """Whether a computation may reuse its inputs' memory. Apple's plugins cannot.

        Nor can a CPU program that jax 0.5 read from its compilation cache, which then corrupts
        memory. The first release that is known to be safe is 0.10.
        """
        settings = jax.config.values
        cached = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
        if self.name == "cpu" and cached and jax.__version_info__ < (0, 10):
            return False
        return self.name != "metal"

    @cached_property
    def replicated(self) -> Sharding:
        """A whole copy on every device."""
        return self._sharding(PartitionSpec())

    @cached_property
    def split(self) -> Sharding:
        """An equal share of axis 0 on each device."""
        return self._sharding(PartitionSpec(BATCH))

    def rows_of(self, name: str, leaf: Any) -> Sharding:
        """`split`, for a batch's leaf whose rows this process's devices can share."""
        if not (shape := np.shape(leaf)):
            return self.replicated
        if shape[0] % (count := len(self.local_devices) // self.model_axis):
            raise InputError(
                f"The batch leaf {name!r} has {shape[0]} rows, which {count} devices cannot "
                f"share equally. Use a multiple of {count}, or fewer devices."
            )
        return self.split

    def sharded(self, tree: Tree) -> Tree:
        """The `sharding_of` each leaf."""
        return map_named(self.sharding_of, tree)

    def sharding_of(self, name: str, leaf: Any) -> Sharding:
        """A split of the leaf's last axis that the devices can share, if it has one.

        With a model axis, it is instead the split of the weight whose name ends the leaf's, so that
        an optimizer's moments lie with their weights.
        """
        shape = np.shape(leaf)
        if self.model_axis == 1:
            over = BATCH
            count = len(self.devices)
            axes = list(range(len(shape)))
        else:
            over, count = MODEL, self.model_axis
            axes = [len(shape) + n for own, n in self.splits if f"/{name}".endswith(f"/{own}")]
        axes = [axis for axis in axes if axis >= 0 and shape[axis] % count == 0]
        if not axes or is_key(leaf):
            return self.replicated
        return self._sharding(PartitionSpec(*[None] * axes[-1], over))

    def _sharding(self, spec: PartitionSpec) -> Sharding:
        if len(self.devices) == 1 and not self.absent_bytes:
            newer = getattr(jax.sharding, "make_single_device_sharding", None)  # jax 0.12's name
            return (newer or jax.sharding.SingleDeviceSharding)(self.devices[0])
        if self.model_axis == 1:
            return NamedSharding(Mesh(np.array(self.devices), (BATCH,)), spec)
        grid = np.array(self.devices).reshape(-1, self.model_axis)
        return NamedSharding(Mesh(grid, (BATCH, MODEL)), spec)


def targeting(sharding: Sharding | None) -> AbstractContextManager[Any]:
    """A context for tracing a function that will run on a sharding's devices.

    A traced array does not know its device, and without this JAX's default one stands in.
    """
    if isinstance(sharding, NamedSharding) and sharding.mesh.axis_names == (BATCH, MODEL):
        return jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh)
    in_a_mesh = jax.__version_info__ >= (0, 10) and not jax.sharding.get_abstract_mesh().empty
    if sharding is None or in_a_mesh:
        return nullcontext()
    return jax.default_device(min(sharding.addressable_devices, key=attrgetter("id")))


def select_backend(backend: str | Backend = "auto", devices: int | None = None) -> Backend:
    """Find a backend, or raise `BackendError` with the reason and the remedy.

    Args:
        backend: `auto`, `cpu`, `cuda`, `rocm`, `metal`, `tpu`, or a `Backend`.
        devices: how many of its devices to take; by default one, or all that a `Backend` has. Where
            `jax.distributed` has joined several processes, one device is this process's own, and
            more are taken from all the processes equally.

    Returns:
        The `Backend`.

    >>> select_backend("cpu").name
    'cpu'
    """
    if isinstance(backend, Backend):
        found = backend
        count = len(backend.devices) if devices is None else devices
    else:
        found = find_backend(backend)
        count = 1 if devices is None else devices
    check_int("devices", count)
    if count > len(found.devices):
        remedy = "Ask for fewer."
        if found.name == "cpu":
            remedy = f'Call jax.config.update("jax_num_cpu_devices", {count}) before using JAX.'
        raise BackendError(
            f"{count} {found.name} devices were asked for, but there are {len(found.devices)}. "
            + remedy
        )
    if count == len(found.devices):
        return found
    found = replace(found, model_axis=1, splits=())
    if count == 1:
        return replace(found, devices=found.local_devices[:1])
    processes = found.process_count
    if count % processes:
        raise BackendError(
            f"{processes} processes cannot give {count} devices equally. "
            f"Ask for a multiple of {processes}."
        )
    groups = groupby(found.devices, lambda device: device.process_index)
    each = count // processes
    return replace(found, devices=tuple(d for _, own in groups for d in islice(own, each)))


def find_backend(name: str) -> Backend:
    """The backend with all of its devices, in the order of their processes."""
    check_choice("backend", name, ("auto", *BACKENDS))
    faults: dict[str, str] = {}
    for candidate in _PLUGINS if name == "auto" else (name,):
        for plugin in _PLUGINS[candidate]:
            try:
                devices = tuple(sorted(jax.devices(plugin), key=lambda d: (d.process_index, d.id)))
            except RuntimeError as error:
                # JAX tries a TPU everywhere, and without its library that is no fault.
                if not re.search("^Unknown backend|Failed to open libtpu", str(error)):
                    faults.setdefault(candidate, " ".join(str(error).split()).rstrip("."))
                continue
            if candidate in UNUSABLE:
                faults[candidate] = UNUSABLE[candidate]
                continue
            if name == "auto" and candidate == "cpu":
                return Backend("cpu", devices, next(iter(faults.values()), "no GPU or TPU found"))
            return Backend(candidate, devices)

    if name in UNUSABLE and faults.get(name) == UNUSABLE[name]:
        raise BackendError(f"The {name} backend is not available: {UNUSABLE[name]}.")
    reason = next(
        iter(faults.values()), "JAX has no working plugin for it; `nnjax doctor` says why"
    )
    if platforms := jax.config.values["jax_platforms"]:
        reason += f" (JAX_PLATFORMS is {platforms!r})"
    raise BackendError(f"The {name} backend is not available: {reason}.\n{how_to_get(name)}")
