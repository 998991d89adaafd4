"""What `nnjax train` keeps in its folder: the latest checkpoint, and the best one beside it."""

from pathlib import Path
from typing import Any

from nnjax import formats, runtime
from nnjax._tree import Tree
from nnjax.errors import CheckpointError
from nnjax.formats import folders
from nnjax.recipes._objectives import own_weights
from nnjax.recipes._plan import RunPlan
from nnjax.recipes._plot import loss_plot
from nnjax.recipes._run_folder import RunFolder, best_record
from nnjax.recipes.job import Watcher, new_run_id
from nnjax.runtime.cluster import largest
from nnjax.telemetry import Counts
from nnjax.telemetry.counts import format_bytes
from nnjax.training import Run

PLOT, SCORES = "loss.svg", "eval.jsonl"


class Checkpoints:
    """Saves a run. The best weights are those with the lowest loss on the held-out sample."""

    def __init__(
        self, plan: RunPlan, folder: RunFolder, step: int, watcher: Watcher, counts: Counts
    ) -> None:
        self._plan = plan
        self._folder = folder
        self._watcher = watcher
        self._counts = counts
        self.latest, self.best = plan.job.out, plan.job.out / folders.BEST
        self.latest_step = step
        # A run that was to replace this one may have left its own best, and so may other data.
        same_data = plan.job.resumes == plan.data.digest
        self._run = plan.job.run_id if same_data else new_run_id(plan.recipe, plan.data.digest)
        kept = best_record(self.best) if plan.job.resumes else {}
        self.best_record = kept if kept.get("run") == self._run else {}

    def require_room(self) -> None:
        """A lower bound: the weights for the best, and unless they are there, for the latest."""
        cost = self._plan.cost
        weights = cost.weight_bytes if self._plan.job.keep_base else 4 * cost.trained
        needed = weights * (1 if self.latest_step else 2)
        free = self._folder.free_bytes()
        if largest(free is not None and free < needed, self._plan.backend):
            raise CheckpointError(
                f"The checkpoints need over {format_bytes(needed)}, and {self.latest} has "
                f"{format_bytes(free or 0)} free. Free some space, or choose another --out."
            )

    def offer_best(self, run: Run, val_loss: float) -> None:
        """Keep the run's weights if none were better."""
        if val_loss <= self.best_record.get("val_loss", float("inf")):
            record = {"step": run.step, "val_loss": val_loss, "run": self._run}
            self._save(self.best, run.params, None, {"best": record})
            self.best_record = record

    def save_latest(self, run: Run, record: dict[str, Any]) -> None:
        """With the optimizer's state, the job's settings and `record`, to resume from."""
        data = self._plan.data
        state = dict(vars(run.state))
        settings = self._plan.job.settings() | {"text_sha256": data.digest, "run_id": self._run}
        settings["drawn"] = data.drawn(run.step)
        if "reference" in run.params:
            state["reference"] = run.params["reference"]
        with self._folder.saving():
            self._save(self.latest, run.params, state, {"training": settings | record})
        self.latest_step = run.step
        self.write(PLOT, loss_plot(record["history"], self._plan.objective.unit))

    def write(self, name: str, text: str) -> None:
        """A file beside the checkpoint. Its failure costs no more than itself."""
        if self._plan.backend.process_index > 0:
            return
        try:
            folders.write(self._folder.local / name, lambda path: path.write_text(text, "utf-8"))
            self._folder.publish()
        except OSError as error:
            path = self.latest / name
            self._watcher.say(f"Cannot write {path}: {error.strerror}. The checkpoint is saved.")

    def describe(self) -> str:
        """What a run that stops on an error has left."""
        best = latest = ""
        if self.best_record:
            best = f"{self.best} keeps the best weights, of step {self.best_record['step']}. "
        if self.latest_step:
            latest = f"{self.latest} keeps the checkpoint of step {self.latest_step}."
        return (best + latest).strip() or "No checkpoint was written."

    def _save(self, folder: Path, params: Tree, state: Tree, metadata: dict[str, Any]) -> None:
        plan = self._plan
        params = own_weights(params)
        if plan.whole:  # else `save` must see how they are spread
            with runtime.batch(plan.backend, counts=self._counts) as boundary:
                fetched = boundary.fetch((params, state), copy=False)
            params, state = fetched.value
        metadata = plan.source_metadata | metadata
        formats.save(
            folder,
            plan.model,
            params,
            tokenizer=plan.data.tokenizer,
            state=state,
            metadata=metadata,
            base=None if plan.job.keep_base else metadata["source"],
        )
