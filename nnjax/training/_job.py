"""What goes into a run of `nnjax train`, who is told how it goes, and what comes out."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from nnjax import formats
from nnjax.errors import CheckpointError
from nnjax.formats._checkpoint import read_manifest
from nnjax.telemetry import Counts
from nnjax.training._recipe import Recipe


class Watcher:
    """Told how a job is going. This one ignores it."""

    def say(self, message: str) -> None:
        """A line worth keeping."""

    def stage(self, name: str, total: int | None = None, done: int = 0) -> None:
        """The start of a piece of work of `total` units."""

    def advance(self, done: int, detail: str = "") -> None:
        """Progress within the stage."""


@dataclass(frozen=True)
class Job:
    """What to train, on what, and where to keep it."""

    recipe: Recipe
    texts: tuple[Path, ...]
    out: Path
    encoding: str | None = None
    # These two decide the rounding, so they are stored. None chooses for the machine.
    devices: int | None = None
    precision: str | None = None
    kernels: str = "auto"  # the model's `implementation`, which belongs to the machine
    saved: formats.Loaded | None = None  # the checkpoint to go on from

    def settings(self) -> dict[str, Any]:
        """What a checkpoint stores for `stored_in`."""
        return {
            "recipe": asdict(self.recipe),
            "texts": [str(path.absolute()) for path in self.texts],
            "encoding": self.encoding,
            "devices": self.devices,
            "precision": self.precision,
        }

    @classmethod
    def stored_in(cls, folder: Path) -> Self:
        """The job that wrote a checkpoint, read from its manifest alone."""
        manifest = read_manifest(folder)
        try:
            stored = manifest["metadata"]["training"]
            texts, recipe = tuple(map(Path, stored["texts"])), Recipe(**stored["recipe"])
            return cls(
                recipe, texts, folder, stored["encoding"], stored["devices"], stored["precision"]
            )
        except (KeyError, TypeError):
            raise CheckpointError(
                f"{folder} holds no settings of `nnjax train`, so it cannot be resumed here. "
                "From Python, pass its state to fit(resume=...)."
            ) from None


@dataclass
class Report:
    """How a job ended. A signal leaves the loss and the sample unset."""

    steps: int
    planned_steps: int
    parameters: int
    vocab: int
    backend: str
    devices: int
    precision: str
    step_seconds: float | None
    telemetry: Counts
    signal: int | None = None
    val_loss: float | None = None
    val_bits_per_character: float | None = None
    sample: str | None = None
