"""A job made definite: its model, its data and its devices. Nothing here compiles a step."""

import json
import math
import os
import zlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from nnjax import formats, runtime
from nnjax._paths import is_url
from nnjax._tree import Params, Tree
from nnjax.data import Tokenizer
from nnjax.data.chat import was_taught_to_chat
from nnjax.errors import InputError
from nnjax.formats import sharded_leaves
from nnjax.layers import Block
from nnjax.layers.parts import map_parts
from nnjax.layers.splits import leaf_splits
from nnjax.models import Decoder, LoRA
from nnjax.recipes import _start, sizing
from nnjax.recipes._objectives import OBJECTIVES, NextToken
from nnjax.recipes.datasets import Dataset, Reading, read_dataset
from nnjax.recipes.job import TrainingJob, Watcher
from nnjax.recipes.recipe import Recipe
from nnjax.runtime import Backend
from nnjax.runtime.cluster import largest, smallest

_LONGEST_NEW_CONTEXT = 2048  # to which a new model's grows unasked


@dataclass(frozen=True)
class RunPlan:
    """`job` has every choice filled in, and `recipe` has a context that the model allows."""

    job: TrainingJob
    recipe: Recipe
    model: Decoder | LoRA  # in float32, as the held-out loss always is
    data: Dataset
    backend: Backend
    cost: sizing.Cost
    source_metadata: dict[str, Any]  # what `export` and `chat` need to know of the model
    objective: NextToken
    fixed: tuple[str, ...]  # the subtrees that the objective holds beside the model's own

    @property
    def whole(self) -> bool:
        """Whether this process holds every weight."""
        return not self.job.mesh.shards and self.backend.process_count == 1

    @property
    def frozen(self) -> tuple[str, ...]:
        """The patterns for `fit`."""
        return *self.recipe.all_frozen, *self.fixed

    def shapes(self, fixed: Params) -> Tree:
        """Of the parameters that a step takes."""
        return self.cost.shapes | jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), fixed
        )


class Start(NamedTuple):
    """Weights that are yet to be put on the devices."""

    loaded: formats.Loaded | None  # the checkpoint or the pretrained model
    fixed: Params  # the subtrees that `RunPlan.fixed` names


def make_plan(
    job: TrainingJob, backend: Backend, watcher: Watcher, *, trains: bool = True
) -> tuple[RunPlan, Start]:
    """The plan, and the weights that it starts from.

    Unless it `trains`, it need not fit, and a pretrained model's weights are not read.
    """
    if job.recipe.weights != "f32" and job.mesh.model > 1:
        raise InputError("A model axis cannot split narrow weights. Use --placement fsdp or data.")
    if job.mesh.shards and backend.process_count > 1 and not is_url(job.out):
        sharded_leaves.orbax()  # now, and not when the first save is due

    # The weights that exist already, which limit the context.
    recipe = job.recipe
    start = _start.starting_point(job, backend, watcher, trains)
    tuned = start and _start.tuned(start.model, recipe)
    fixed = _start.reference(job, start)
    teacher = None
    if job.teacher:
        teacher, checksum = _start.open_teacher(job, start)
        job = replace(job, teacher_crc32=checksum)
        fixed = {"teacher": teacher.params}
    longest = min((each.model.context for each in (start, teacher) if each), default=math.inf)
    recipe = replace(recipe, context=int(min(recipe.context, longest)))
    if start and job.extends:
        job, recipe = _going_on(job, recipe, int(start.state["step"]))
    chatted = bool(
        start and start.tokenizer and was_taught_to_chat(start.tokenizer, start.metadata)
    )
    has_prompts = recipe.objective in ("dpo", "grpo")
    if has_prompts:
        job = replace(job, chat=chatted if job.chat is None else job.chat)
    if recipe.objective == "grpo":  # before the context grows, on which the default depends
        recipe = replace(recipe, max_tokens=recipe.answer_tokens)
        job = replace(job, recipe=replace(job.recipe, max_tokens=recipe.max_tokens))

    precision = job.precision or sizing.choose_precision(backend)

    # The data. Long conversations may grow the context, as far as the memory allows.
    def devices(model: Decoder | LoRA, cost: sizing.Cost) -> int:
        if job.devices:
            return job.devices
        natively = sizing.trains_natively(recipe, decoder_of(model), backend, precision)
        return sizing.choose_devices(recipe, cost, backend, job.mesh, natively)

    def row_length(tokenizer: Tokenizer, needed: int) -> int:
        if not job.grows_context or needed <= recipe.context:
            return recipe.context
        model = tuned or replace(recipe, context=_LONGEST_NEW_CONTEXT).model(tokenizer.vocab_size)
        cost = sizing.estimate(recipe, model)
        where = runtime.select_backend(backend, devices(model, cost))
        context = sizing.choose_context(recipe, decoder_of(model), cost, where, job, needed)
        return smallest(int(min(context, longest)), backend)  # what every machine allows

    chats = has_prompts and bool(job.chat)
    reading = Reading(job, recipe, backend.share, watcher, row_length, chats)
    known = start or teacher  # a new student takes its teacher's tokenizer
    data = read_dataset(reading, known.tokenizer if known else None)
    if data.context > recipe.context:
        recipe = replace(recipe, context=data.context)
        job = replace(job, recipe=recipe)
    # The model, and where it runs.
    model = tuned or recipe.model(data.tokenizer.vocab_size)
    model = _running(model, job, recipe.dropout)

    cost = sizing.estimate(recipe, model)
    job = replace(job, devices=devices(model, cost), precision=precision)
    _require_agreement(job, data, backend)
    backend = job.mesh.on(backend, job.devices, leaf_splits(model) if job.mesh.model > 1 else None)
    sizing.check_batch(recipe, backend)
    if trains:
        sizing.check_fits(recipe, decoder_of(model), cost, backend, job)
    # What its checkpoints will say of their source.
    metadata = start.metadata if start else {}
    names = ["dtype", "family", *(["source", "quantization"] if recipe.lora else [])]
    kept = {name: metadata[name] for name in names if name in metadata}
    job = replace(job, keep_base=_keeps_base(job, kept.get("source"), backend))
    kept["chats"] = chatted or data.question is not None
    objective = OBJECTIVES[recipe.objective](
        job, recipe, model, data, backend, teacher and teacher.model
    )
    plan = RunPlan(job, recipe, model, data, backend, cost, kept, objective, tuple(fixed))
    return plan, Start(start, fixed)


def _going_on(job: TrainingJob, recipe: Recipe, step: int) -> tuple[TrainingJob, Recipe]:
    """A new schedule starts at this step, and each source after the batches that it has given."""
    warmup = min(recipe.warmup, (recipe.steps - step) // 10)
    seen = job.drawn or {str(job.resumes): step}
    job = replace(job, recipe=replace(job.recipe, warmup=warmup), first_step=step, seen=seen)
    return job, replace(recipe, warmup=warmup)


def _keeps_base(job: TrainingJob, source: str | None, backend: Backend) -> bool:
    """A commit on the hub never changes, but a folder may be moved or written to."""
    can_leave_out = source is not None and not job.mesh.shards and backend.process_count == 1
    if job.keep_base is False and not can_leave_out:
        if job.resumes:
            return True
        raise InputError(
            "--adapter-only needs --lora, a Hugging Face model or a GGUF file as --from, and all "
            "weights in one process, unsharded. Drop it."
        )
    if job.keep_base is None:
        return not can_leave_out or os.path.isabs(source or "")
    return job.keep_base


def decoder_of(model: Decoder | LoRA) -> Decoder:
    return model.base if isinstance(model, LoRA) else model


def _running(model: Any, job: TrainingJob, dropout: float) -> Any:
    """The model with the job's run settings, and its dropout in every `Block`."""
    decoder = decoder_of(model)
    blocks = decoder.block_pattern
    if dropout != decoder.dropout:
        blocks = map_parts(
            lambda part: {"dropout": dropout} if isinstance(part, Block) else {}, blocks
        )
    decoder = replace(
        decoder,
        implementation=job.implementation,
        remat=job.remat,
        dropout=dropout,
        block_pattern=blocks,
    )
    return replace(model, base=decoder) if isinstance(model, LoRA) else decoder


def _require_agreement(job: TrainingJob, data: Dataset, backend: Backend) -> None:
    """Processes that differ would hang, or quietly train on something else."""
    settings = job.settings() | {
        "texts": data.digest,
        "source": None,
        "teacher": None,
        "resumes": job.resumes,
    }
    mark = zlib.crc32(json.dumps(settings).encode()) >> 1
    if largest(mark, backend) != smallest(mark, backend):
        raise InputError(
            "The processes differ in their text or their settings. "
            "Give each the same command, but for --process."
        )
