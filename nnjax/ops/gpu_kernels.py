"""A Pallas kernel as a row of an operation's table: where it can run, and with which tiles."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from nnjax.errors import BackendError
from nnjax.ops.choice import Candidate, Implementation
from nnjax.ops.kernel_timings import Work
from nnjax.runtime.model_axis import model_axis_size
from pallas_kernels.launch import Launch, Tiles
from pallas_kernels.pairwise import Scoring
from pallas_kernels.scores import untraceable
from pallas_kernels.spmd import on_any_mesh
from pallas_kernels.target import Target

# For each backend, and whether it is interpreted: the implementation's name, and its oldest jax.
_NAMES = {
    ("mosaic", False): ("mosaic", 11),
    ("mosaic", True): ("mosaic_interpret", 12),
    ("triton", False): ("triton", 10),
    ("triton", True): ("pallas_interpret", 10),
}
_MULTIPLYING = ("attention", "decode_attention", "linear")  # Mosaic has no float32 products
_MOSAICS_WIDEST = {"norm": 8192}


@dataclass(frozen=True, kw_only=True)
class Kernel(Candidate):
    """`run` takes the kernel first, and fits the operation's arrays to it."""

    backend: str
    interpreted: bool
    module: str  # in `pallas_kernels`; it has a function of the same name, as has `tilings`
    widest: float  # the greatest `Work.width` that it takes

    @property
    def retired(self) -> bool:
        removed = self.backend == "triton" and jax.__version_info__ >= (0, 12, 2)
        return removed and not self.interpreted

    def unavailable(self, work: Work, target: Target) -> str | None:
        name, oldest = _NAMES[self.backend, self.interpreted]
        is_mosaic = self.backend == "mosaic"
        halves_only = is_mosaic and self.module in _MULTIPLYING
        dtypes = ("bfloat16", "float16", *(() if halves_only else ("float32",)))
        widest = _MOSAICS_WIDEST.get(self.module, self.widest) if is_mosaic else self.widest
        if jax.__version_info__ < (0, oldest):
            return f"it needs jax 0.{oldest} or newer, and this is {jax.__version__}"
        if not self.interpreted and not target.is_gpu:
            return f"it needs an NVIDIA or AMD GPU, and the device is {target.kind}"
        if not self.interpreted and target.is_before_ampere:
            return f"it needs an Ampere GPU or a later one, and the device is {target.kind}"
        if self.retired:
            return f"jax {jax.__version__} has no Triton backend; install 'jax<0.12.2' for it"
        if name == "mosaic" and target.platform != "cuda":
            return f"it needs an NVIDIA GPU, and the device is {target.kind}"
        if model_axis_size() > 1 and self.module != "norm":
            return "it cannot be split over a model axis"
        if work.dtype not in dtypes:
            return f"it takes {' or '.join(dtypes)}, not {work.dtype}"
        if work.width > widest:
            return f"it takes up to {widest:,} features, not {work.width:,}"
        try:
            self._import(f"{self.backend}.program")
        except (ImportError, AttributeError) as error:
            return f"jax {jax.__version__} lacks what it needs ({error})"
        return None

    def refusal(self, *arrays: Any, **options: Any) -> str | None:
        if isinstance(scoring := arrays[-1], Scoring):
            return untraceable(scoring, self._import(f"{self.backend}.program").PRIMITIVES)
        return super().refusal(*arrays, **options)

    def tilings(self, work: Work) -> list[str]:
        return list(self._tiles(work))

    def bind(self, chosen: Implementation, work: Work) -> Callable[..., Any]:
        if chosen.tiling not in (offered := self._tiles(work)):
            names = ", ".join(f"{chosen.name}:{tiling}" for tiling in offered)
            raise BackendError(f"{work.op} has no tiling {str(chosen)!r}. Use {names}.")
        tiles = offered[chosen.tiling]
        program = self._import(f"{self.backend}.program").program_for(tiles)
        launch = Launch(tiles, program, interpret=self.interpreted)
        kernel = partial(getattr(self._import(self.module), self._function), launch=launch)
        return partial(self.run, partial(on_any_mesh, kernel))

    @property
    def _function(self) -> str:
        return self.module.rpartition(".")[2]

    def _tiles(self, work: Work) -> dict[str, Tiles]:
        tilings = getattr(self._import(f"{self.backend}.tilings"), self._function)
        return {str(tiles): tiles for tiles in tilings(work.width, work.dtype)}

    @staticmethod
    def _import(module: str) -> Any:
        return importlib.import_module(f"pallas_kernels.{module}")


def kernels(
    module: str,
    fit: Callable[..., Any],
    *,
    widest: float = math.inf,
    obstacle: Callable[..., str | None] = Candidate.obstacle,
) -> dict[str, Kernel]:
    """The rows for one kernel: compiled and interpreted, on each backend unless it lies in one."""
    only, _, _ = module.rpartition(".")
    return {
        name: Kernel(
            fit,
            obstacle,
            needs_gpu=not interpreted,
            reverse_only=True,
            family="" if interpreted else "pallas",
            backend=backend,
            interpreted=interpreted,
            module=module,
            widest=widest,
        )
        for (backend, interpreted), (name, _) in _NAMES.items()
        if only in ("", backend)
    }
