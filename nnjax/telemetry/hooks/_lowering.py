"""What JAX knows of a jit call when it lowers it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from nnjax.telemetry._recompiles import Argument, Signature
from nnjax.telemetry.sources import package_of


class Lowering(NamedTuple):
    """The arguments of `_pjit_lower`, through which every jit call outside the fast path goes."""

    jaxpr: Any
    options: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def pruned(self) -> bool:
        """From jax 0.12.2, `jaxpr` and `options` leave out the arguments that nothing uses."""
        return "kept_var_idx" in self.keywords

    @property
    def donated(self) -> tuple[bool, ...]:
        return self.options[4]

    @property
    def name(self) -> str:
        return self.options[6]

    @property
    def eager(self) -> bool:
        """Whether it is one of JAX's or Optax's own small programs, and not a user's."""
        file = (self._arguments[1].func_src_info or "").partition(" at ")[2]
        return package_of(file) in ("jax", "optax")

    @property
    def has_refs(self) -> bool:
        """A replay would write to them again."""
        return any(hasattr(aval, "inner_aval") for aval in self._arguments[0]) or any(
            hasattr(x, "_refs") for x in self.jaxpr.consts
        )

    @property
    def names(self) -> list[str]:
        """Of the arguments that `jaxpr` takes."""
        avals, info, kept = self._arguments
        labels = info.safe_arg_names(len(avals))
        return [labels[n] or f"argument {n}" for n in kept]

    @property
    def _arguments(self) -> tuple[Any, Any, list[int]]:
        if self.pruned:
            avals, info = self.keywords["all_args_info"]
            return avals, info, sorted(self.keywords["kept_var_idx"])
        avals = self.jaxpr.in_avals
        return avals, self.jaxpr.jaxpr.debug_info, list(range(len(avals)))

    @property
    def signature(self) -> Signature:
        avals, info, kept = self._arguments
        placements = dict(zip(kept, map(_placement, self.options[0]), strict=False))  # refs follow
        labels = info.safe_arg_names(len(avals))
        arguments = {}
        for index, aval in enumerate(avals):
            shape, dtype = getattr(aval, "shape", ()), getattr(aval, "dtype", aval)  # or a token
            if getattr(aval, "weak_type", False):
                dtype = f"weak {dtype} (a Python number)"
            argument = Argument(str(list(shape)), str(dtype), placements.get(index, "unused"))
            arguments[labels[index] or f"argument {index}"] = argument
        return Signature((self.name, info.func_src_info), arguments)


def _placement(sharding: Any) -> str:
    if not isinstance(sharding, jax.sharding.Sharding):
        return "uncommitted"
    assigned: Sequence[Any] = sharding._device_assignment
    devices = ", ".join(f"{device.platform}:{device.id}" for device in assigned)
    return f"{sharding.spec} over {devices}" if hasattr(sharding, "spec") else devices
