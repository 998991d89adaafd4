"""The weights that a run starts from: its checkpoint or its source, a reference, and a teacher."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from nnjax import formats, losses, runtime
from nnjax._tree import Params, map_named, parameter_shapes
from nnjax.data import Tokenizer
from nnjax.decoding.text import check_tokenizer, require_tokenizer
from nnjax.errors import InputError
from nnjax.formats.base_model import checksum
from nnjax.formats.foreign import open_source
from nnjax.formats.loading import is_checkpoint
from nnjax.formats.source import say_if_rounded_twice
from nnjax.models import Decoder, LoRA
from nnjax.models.language import is_language_model
from nnjax.models.lora import merged
from nnjax.recipes import sizing
from nnjax.recipes.job import TrainingJob, Watcher, damaged_run
from nnjax.recipes.recipe import Recipe
from nnjax.runtime import Backend


def starting_point(
    job: TrainingJob, backend: Backend, watcher: Watcher, trains: bool
) -> formats.Loaded | None:
    """Its model is a `LoRA` only if the run goes on with an adapter that exists."""
    watcher.stage("loading")
    if job.resumes:
        count = job.devices or sizing.most_devices(job.recipe, backend, job.mesh)
        onto = runtime.select_backend(backend, count) if job.mesh.shards and trains else None
        return _resumable(formats.load(job.out, parts=job.parts, onto=onto), job)
    if job.source is None:
        return None
    if is_checkpoint(job.source):
        loaded = formats.load(job.source, parts=job.parts)
        if _goes_on_adapting(loaded.model, job, watcher):
            _check_source(loaded.model.base, loaded.tokenizer, job.source)
            return replace(loaded, state=None)
        model, params = _plain(loaded)
        tokenizer = loaded.tokenizer
        read: Any = partial(map_named, tree=params)
        # Its weights are no longer those of its own source.
        known = {k: v for k, v in loaded.metadata.items() if k not in ("source", "quantization")}
    else:
        source = open_source(job.source)
        model = source.model
        tokenizer = source.tokenizer()
        known = source.metadata
        read = source.weights
    _check_source(model, tokenizer, job.source)
    if job.recipe.weights != "f32":
        say_if_rounded_twice(known, job.recipe.weights)
    form = getattr(tuned(model, job.recipe), "frozen_form", lambda _, leaf: leaf)
    return formats.Loaded(model, read(form) if trains else None, tokenizer, metadata=known)


def tuned(model: Decoder | LoRA, recipe: Recipe) -> Decoder | LoRA:
    if isinstance(model, LoRA) or not recipe.lora:
        return model
    return LoRA(model, recipe.lora, weights=recipe.weights)


def open_teacher(job: TrainingJob, start: formats.Loaded | None) -> tuple[formats.Loaded, int]:
    """The teacher and its checksum. It is not saved with the run, and so is checked on resuming."""
    assert job.teacher
    loaded = formats.load(job.teacher, parts=job.parts)
    model, params = _plain(loaded)
    if not is_language_model(model):
        raise InputError(f"The teacher {job.teacher} is a {type(model).__name__}. Name a decoder.")
    tokenizer = require_tokenizer(loaded.tokenizer, job.teacher)
    check_tokenizer(tokenizer, model.vocab)
    if start and start.tokenizer and (token := _first_difference(start.tokenizer, tokenizer)):
        raise InputError(
            f"The teacher {job.teacher} has another vocabulary than the model: {token}. "
            "Choose one of the same family, or train a new student by leaving --from out."
        )
    crc = checksum(params)
    if job.teacher_crc32 not in (None, crc):
        raise InputError(
            f"The teacher {job.teacher} is not the one that {job.out} learned from. "
            "Put that back, or name its new place with --teacher."
        )
    return formats.Loaded(model, params, tokenizer, metadata=loaded.metadata), crc


def reference(job: TrainingJob, start: formats.Loaded | None) -> Params:
    """The subtree that DPO and GRPO compare with, if they need one beside the model's own.

    A run keeps it in its state, and a new adapter has its base instead.
    """
    if start is None or not job.recipe.beta:
        return {}
    if job.resumes:
        if "reference" not in start.state and not job.recipe.lora:
            raise damaged_run(job.out, "it lists no reference")
        return {"reference": start.state.pop("reference")} if "reference" in start.state else {}
    if job.recipe.lora and not isinstance(start.model, LoRA):
        return {}
    params = parameter_shapes(start.model) if start.params is None else start.params
    return {"reference": losses.with_reference(start.model, params)["reference"]}


def _plain(loaded: formats.Loaded) -> tuple[Any, Params]:
    model, params = merged(loaded.model, loaded.params)
    return model, jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), params)


def _goes_on_adapting(model: Any, job: TrainingJob, watcher: Watcher) -> bool:
    if not isinstance(model, LoRA):
        return False
    if (model.rank, model.weights) == (job.recipe.lora, job.recipe.weights):
        return True
    same = f"--lora {model.rank}"
    if model.weights != "f32":
        same += f" --weights {model.weights}"
    watcher.say(f"The adapter of {job.source} is merged into its base. To keep it, give {same}.")
    return False


def _check_source(model: Any, tokenizer: Tokenizer | None, name: str) -> None:
    if not isinstance(model, Decoder):
        raise InputError(
            f"--from takes a Decoder, and the kind of {name} is {type(model).__name__}. "
            "Train it from Python, with nnjax.fit."
        )
    check_tokenizer(require_tokenizer(tokenizer, name), model.vocab)


def _resumable(loaded: formats.Loaded, job: TrainingJob) -> formats.Loaded:
    if not isinstance(loaded.model, Decoder | LoRA) or loaded.tokenizer is None:
        raise damaged_run(job.out, "it lists no language model with a tokenizer")
    if not (isinstance(loaded.state, dict) and np.shape(loaded.state.get("step", [])) == ()):
        raise damaged_run(job.out, "it lists no optimizer's state")
    return loaded


def _first_difference(ours: Tokenizer, theirs: Tokenizer) -> str | None:
    """A chat model may name its base model's spare tokens, so added ones are passed over."""
    if ours == theirs:
        return None
    added = {token for each in (ours, theirs) for token in getattr(each, "_added", ())}
    for token in range(max(ours.vocab_size, theirs.vocab_size)):
        if token not in added:
            texts = [
                each.decode([token]) if token < each.vocab_size else None for each in (ours, theirs)
            ]
            if texts[0] != texts[1]:
                return f"token {token} is {texts[1]!r:.30} and not {texts[0]!r:.30}"
    return None
