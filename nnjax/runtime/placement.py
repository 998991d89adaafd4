"""Which devices a run takes, and how its state lies on them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import jax

from nnjax.errors import BackendError, InputError
from nnjax.runtime.backend import Backend, find_backend, select_backend

_AXIS = re.compile(r"\s*(data|model)\s*=\s*([1-9]\d{0,5})\s*", re.ASCII)


@dataclass(frozen=True)
class Placement:
    """`data`, `fsdp`, or a mesh such as `data=2,model=4`, parsed."""

    fsdp: bool = False
    data: int | None = None  # devices that share a batch's rows; by default, all that are left
    model: int = 1  # devices that share each layer

    @classmethod
    def parse(cls, text: str) -> Self:
        if text in ("data", "fsdp"):
            return cls(fsdp=text == "fsdp")
        axes = [_AXIS.fullmatch(part) for part in str(text).split(",")]
        sizes = {axis[1]: int(axis[2]) for axis in axes if axis}
        if len(sizes) != len(axes):
            raise InputError(
                "placement must be data, fsdp, or a mesh such as model=4 or data=2,model=4; "
                f"got {text!r:.60}."
            )
        return cls(data=sizes.get("data"), model=sizes.get("model", 1))

    @property
    def shards(self) -> bool:
        """Whether a device holds only a share of the weights."""
        return self.fsdp or self.model > 1

    def devices(self, asked: int | None) -> int | None:
        """How many devices there are in all, if that is said here or in `asked`."""
        own = self.data and self.data * self.model
        if asked and own and asked != own:
            raise InputError(f"The placement's mesh has {own} devices, not {asked}. Give only one.")
        if asked and asked % self.model:
            raise InputError(
                f"{asked} devices cannot form groups of model={self.model}. Use a multiple of it."
            )
        return asked or own

    def on(
        self, backend: str | Backend, devices: int | None, splits: Mapping[str, int] | None = None
    ) -> Backend:
        """A backend's name alone gives one device, unless the run is plainly meant for many.

        `splits` are a model's `layers.leaf_splits`.
        """
        if isinstance(backend, str) and (self.shards or jax.process_count() > 1):
            backend = find_backend(backend)
        devices = self.devices(devices)
        if devices is None and isinstance(backend, Backend):
            devices = max(len(backend.devices) // self.model, 1) * self.model
        found = select_backend(backend, devices)
        if self.model == 1:
            return replace(found, model_axis=1, splits=()) if found.model_axis > 1 else found
        if jax.__version_info__ < (0, 10):
            raise BackendError(f"A model axis needs jax 0.10 or newer, not {jax.__version__}.")
        if len(found.local_devices) % self.model:
            raise InputError(
                f"model={self.model} must divide the {len(found.local_devices)} devices of each "
                "process. Lower it, or start fewer processes on each host."
            )
        named = found.splits if splits is None else tuple(splits.items())
        return replace(found, model_axis=self.model, splits=named)
