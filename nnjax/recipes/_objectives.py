"""What a run lowers. Each objective is a loss, its batches, and any weights that it holds fixed."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import jax
import numpy as np

from nnjax import losses
from nnjax._tree import Params, Tree
from nnjax.data.share import own_rows
from nnjax.evaluation.metrics import stops_for
from nnjax.layers.parts import with_run_settings
from nnjax.losses.tokens import LossFn, masked_mean
from nnjax.recipes.datasets import Dataset
from nnjax.recipes.job import TrainingJob
from nnjax.recipes.recipe import Recipe
from nnjax.runtime import Backend
from nnjax.telemetry import Counts
from nnjax.training import Rollouts, Run, evaluate

FIXED = ("reference", "teacher")  # subtrees that train beside the model's own, and never change


@dataclass(frozen=True)
class NextToken:
    """Pre-training and fine-tuning. The other objectives change what they must."""

    job: TrainingJob
    recipe: Recipe
    model: Any
    data: Dataset
    backend: Backend
    teacher: Any = None
    unit: ClassVar[str] = "nats per token"

    @property
    def guessing(self) -> float:
        """The loss of a model that knows nothing."""
        return math.log(self.model.vocab)

    @property
    def batches(self) -> Callable[..., Tree]:
        return self.data.batches

    def loss(self, precision: str) -> LossFn:
        return self._loss(with_run_settings(self.model, precision=precision), precision)

    def describe(self, val_loss: float) -> str:
        return f"val_loss {val_loss:.4f}"

    def example_batch(self) -> Tree:
        """One with the shapes of a step's."""
        return self.data.batches(0)

    def score(self, params: Params, batches: Iterable[Tree], **options: Any) -> Any:
        """`evaluate`, in float32."""
        options |= {"backend": self.backend, "placement": self.job.placement, "model": self.model}
        return evaluate(self._held_out_loss, params, batches, **options)

    @cached_property
    def _held_out_loss(self) -> LossFn:
        """Made once, so that it compiles once."""
        return self.loss("f32")

    def _loss(self, model: Any, precision: str) -> LossFn:
        return losses.next_token_loss(model, chunk=self.job.loss_chunk or None)


class Distillation(NextToken):
    unit = "nats per token from the teacher"

    @property
    def guessing(self) -> float:
        return super().guessing * max(self.recipe.temperature**2, 1)

    def _loss(self, model: Any, precision: str) -> LossFn:
        settings = {"precision": precision, "implementation": self.job.implementation}
        teacher = with_run_settings(self.teacher, **settings)
        return losses.distillation_loss(model, teacher, temperature=self.recipe.temperature)


class Preferences(NextToken):
    unit = "nats per pair"

    @property
    def guessing(self) -> float:
        return math.log(2)

    def _loss(self, model: Any, precision: str) -> LossFn:
        return losses.preference_loss(model, beta=self.recipe.beta)


class Rewards(NextToken):
    """The held-out loss is minus the mean reward of greedy answers."""

    unit = "negative reward"

    @property
    def guessing(self) -> float:
        return math.inf  # a reward has no scale by which to call a run diverged

    @property
    def batches(self) -> Callable[..., Tree]:
        rollouts = self._rollouts(str(self.job.precision))

        def draw(step: int, run: Run) -> Tree:
            questions = self.data.batches(step)["questions"]
            return rollouts.draw(questions, run.params, step, run.backend, run.telemetry)

        return draw

    def describe(self, val_loss: float) -> str:
        return f"held-out reward {-val_loss:z.4f}"

    def example_batch(self) -> Tree:
        rollouts = self._rollouts("f32")
        length = (rollouts.prompt_tokens or 0) + rollouts.max_tokens
        shape = self.recipe.batch * self.recipe.accumulate, rollouts.group, length
        kinds = {"tokens": np.zeros(shape, np.int32), "mask": np.zeros(shape, bool)}
        return kinds | {"rewards": np.zeros(shape[:2], np.float32)}

    def score(self, params: Params, batches: Iterable[Tree], **options: Any) -> Any:
        greedy = replace(self._rollouts("f32"), group=1, temperature=0)
        counts = options.get("counts") or Counts()

        def rewarded(batch: Tree) -> Tree:
            drawn = greedy.draw(batch["questions"], params, 0, self.backend, counts)
            counted = batch["counted"][own_rows(len(batch["counted"]), self.backend.share)]
            return drawn["rewards"][:, 0], drawn["mask"].sum(axis=(1, 2)), counted

        options |= {"backend": self.backend, "placement": self.job.placement, "model": self.model}
        return evaluate(_mean_reward, params, map(rewarded, batches), **options)

    def _loss(self, model: Any, precision: str) -> LossFn:
        return losses.reward_loss(model, beta=self.recipe.beta, temperature=self.recipe.temperature)

    def _rollouts(self, precision: str) -> Rollouts:
        job, recipe = self.job, self.recipe
        assert job.reward
        return Rollouts(
            with_run_settings(self.model, precision=precision),
            self.data.tokenizer,
            job.reward,
            max_tokens=recipe.answer_tokens,
            group=recipe.group,
            temperature=recipe.temperature,
            chat=bool(job.chat),
            stop=stops_for(job.reward, bool(job.chat), recipe.stop),
            seed=recipe.seed,
            prompt_tokens=min(self.data.longest, recipe.context - recipe.answer_tokens),
        )


OBJECTIVES = {"next-token": NextToken, "distill": Distillation, "dpo": Preferences, "grpo": Rewards}


def own_weights(params: Params) -> Params:
    """The model's, without what an objective holds beside them."""
    return {name: subtree for name, subtree in params.items() if name not in FIXED}


def _mean_reward(params: Params, batch: Tree, key: None) -> tuple[jax.Array, dict[str, Any]]:
    rewards, lengths, counted = batch
    metrics = {"reward": masked_mean(rewards, counted), "length": masked_mean(lengths, counted)}
    return -metrics["reward"], metrics | {"weight": counted.sum()}
