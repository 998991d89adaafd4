"""`nnjax train --plan`: the run's step, compiled and not run."""

import tempfile
from dataclasses import replace
from pathlib import Path

from nnjax.planning import Report, plan_step
from nnjax.recipes._plan import make_plan
from nnjax.recipes.job import TrainingJob, Watcher
from nnjax.runtime import Backend


def forecast(job: TrainingJob, backend: Backend, watcher: Watcher) -> Report:
    """It reads the text, for the vocabulary and the rows' length. It leaves no file."""
    with tempfile.TemporaryDirectory() as scratch:  # for the text's tokens
        plan, _ = make_plan(replace(job, scratch=Path(scratch)), backend, watcher, trains=False)
        batch = plan.data.batches(0)
    job, recipe = plan.job, plan.recipe
    watcher.stage("compiling")
    return plan_step(
        plan.loss(str(job.precision)),
        plan.cost.shapes,
        recipe.make_optimizer(),
        batch,
        gpu=plan.backend,
        placement=job.placement,
        accumulate=recipe.accumulate,
        clip_norm=recipe.clip_norm or None,
        frozen=recipe.all_frozen,
        loss_scaling=job.precision == "fp16",
    )
