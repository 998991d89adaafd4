"""What goes into a run of `nnjax train`, who is told how it goes, and what comes out."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from nnjax.errors import CheckpointError, InputError
from nnjax.formats._checkpoint import read_manifest
from nnjax.telemetry import Counts
from nnjax.training._recipe import Recipe

_STORED = ("encoding", "source", "devices", "precision", "placement", "remat", "loss_chunk")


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
    source: str | None = None  # the model to fine-tune
    # These decide the rounding, so they are stored. None chooses for the machine.
    devices: int | None = None
    precision: str | None = None
    placement: str = "data"
    remat: bool = False
    loss_chunk: int = 0
    implementation: str = "auto"  # which belongs to the machine
    resumes: str | None = None  # to go on from the checkpoint in `out`: the digest of its text

    def require_same_text(self, digest: str) -> None:
        if self.resumes not in (None, digest):
            raise InputError(
                f"The text is not the one that {self.out} was trained on, so the run cannot be "
                "resumed. Name the original files, or start a new run."
            )

    def settings(self) -> dict[str, Any]:
        """What a checkpoint stores for `stored_in`."""
        return {
            "recipe": asdict(self.recipe),
            "texts": [str(path.absolute()) for path in self.texts],
        } | {name: getattr(self, name) for name in _STORED}

    @classmethod
    def stored_in(cls, folder: Path) -> Self:
        """The job that wrote a checkpoint, read from its manifest alone."""
        manifest = read_manifest(folder)
        try:
            stored = manifest["metadata"]["training"]
            texts, recipe = tuple(map(Path, stored["texts"])), Recipe(**stored["recipe"])
            how = {name: stored[name] for name in _STORED if name in stored}
            return cls(recipe, texts, folder, resumes=stored["text_sha256"], **how)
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
    trained_parameters: int
    vocab: int
    backend: str
    devices: int
    processes: int
    placement: str
    precision: str
    step_seconds: float | None
    telemetry: Counts
    chats: bool  # whether the data were conversations
    signal: int | None = None
    tokens_per_second: float | None = None
    flops_share: float | None = None
    peak_flops: float | None = None
    first_val_loss: float | None = None  # of the model that was fine-tuned
    val_loss: float | None = None
    val_bits_per_character: float | None = None
    sample: str | None = None
