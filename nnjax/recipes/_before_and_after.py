"""`nnjax train --eval`: a task's score as the run starts and as it ends."""

import hashlib
import json
from dataclasses import asdict
from typing import Any

from nnjax import evaluation, formats, runtime
from nnjax._cores import choose_threads
from nnjax._tree import Params
from nnjax.evaluation import Result
from nnjax.inference import TextSession
from nnjax.recipes._objectives import own_weights
from nnjax.recipes._plan import RunPlan
from nnjax.recipes.job import Watcher


class BeforeAndAfter:
    """The first scores are saved with the run, so a resumed one still compares with its start."""

    def __init__(self, plan: RunPlan, watcher: Watcher, stored: Any) -> None:
        assert plan.job.task
        self._plan = plan
        self._watcher = watcher
        self._task = plan.job.task
        examples = json.dumps(
            [self._task.metric, [x.content for x in self._task.examples]], default=repr
        )
        self._digest = hashlib.sha256(examples.encode()).hexdigest()
        self.record: dict[str, Any] | None = stored if self._is_ours(stored) else None

    def start(self, params: Params, step: int) -> dict[str, Any]:
        """The first scores, to save. They are taken now, unless the run has them."""
        if self.record is None:
            before = self._score(params)
            columns = {name: [row[name] for row in before.examples] for name in _kept(before)}
            self.record = {"task": self._digest, "step": step, "columns": columns}
            self._watcher.say(f"{self._task.metric} {before.mean:.4f} before training")
        return self.record

    def finish(self, params: Params) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """A summary, and each example's result with its `score_before`."""
        assert self.record
        after = self._score(params)
        columns = self.record["columns"]
        rows = [
            {"example": where} | {name: values[n] for name, values in columns.items()}
            for n, (where, _) in enumerate(self._task.examples)
        ]
        before = Result(self._task.metric, rows)
        summary = {
            "metric": self._task.metric,
            "examples": len(rows),
            "before": before.summary() | {"step": self.record["step"]},
            "after": after.summary(),
            "difference": asdict(evaluation.compare(before, after)),
        }
        pairs = zip(after.examples, columns["score"], strict=True)
        return summary, [row | {"score_before": first} for row, first in pairs]

    def _is_ours(self, stored: Any) -> bool:
        match stored:
            case {"task": self._digest, "step": int(), "columns": {"score": list()} as columns}:
                lists = all(
                    isinstance(x, list) and len(x) == len(self._task) for x in columns.values()
                )
                return lists and all(
                    type(x) in (int, float) for own in columns.values() for x in own
                )
        return False

    def _score(self, params: Params) -> Result:
        """In a session, on one device of each process, as `nnjax eval` would."""
        plan = self._plan
        self._watcher.stage("scoring the task")
        with runtime.batch(plan.backend) as boundary:
            fetched = boundary.fetch(own_weights(params))
        loaded = formats.Loaded(
            plan.model, fetched.value, plan.data.tokenizer, None, plan.source_metadata
        )
        where = runtime.select_backend(plan.backend, 1)
        session = TextSession(loaded, where, "f32", tiles=choose_threads())
        return evaluation.score(
            session,
            self._task,
            chat=plan.job.chat,
            max_tokens=plan.recipe.max_tokens,
            stop=plan.recipe.stop,
            progress=self._watcher.counter("scoring the task"),
        )


def _kept(result: Result) -> list[str]:
    return [name for name in ("score", "bytes", "tokens") if name in result.examples[0]]
