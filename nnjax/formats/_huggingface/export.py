"""A model as a folder that transformers loads, or its LoRA as one that PEFT loads."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from nnjax._checks import check_choice
from nnjax._tree import Params
from nnjax.data import PretrainedTokenizer, Tokenizer
from nnjax.errors import CheckpointError
from nnjax.formats import _trees, folders
from nnjax.formats._huggingface import adapter
from nnjax.formats._huggingface.files import ADAPTER, CONFIG
from nnjax.formats._huggingface.tokenizer_out import tokenizer_files
from nnjax.formats._huggingface.weights import DTYPES, WEIGHTS
from nnjax.formats.counterpart import Counterpart, find_counterpart
from nnjax.formats.families import FAMILIES, Family
from nnjax.formats.leaves import by_expert, finite_in, scatter, tensors_of
from nnjax.models import Decoder, LoRA

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def write_model(
    folder: Path,
    model: Any,
    params: Params,
    tokenizer: Tokenizer | None,
    dtype: str,
    generation: Mapping[str, Any] | None,
    family: str | None,
) -> str:
    """See `formats.export`."""
    check_choice("dtype", dtype, DTYPES.values())
    found = _counterpart(model, tokenizer, family)
    config = found.family.write(model) | {"dtype": dtype}
    files = found.family.other_files(model, tokenizer)
    if isinstance(model, Decoder):
        generation = _generation(tokenizer, generation)
        config |= {name: generation.get(name) for name in _TOKEN_IDS}
        files |= {"generation_config.json": generation} if generation else {}
    _require_empty(folder)
    values = finite_in(dtype, found.values(params))
    tensors = tensors_of(values, partial(found.family.tensors, found.model))
    stored = {name: tensor.astype(dtype) for name, tensor in tensors}
    _write(folder, WEIGHTS, stored, tokenizer, files | {CONFIG: config})
    return str(config["architectures"][0])


def write_adapter(
    folder: Path,
    model: LoRA,
    params: Params,
    tokenizer: Tokenizer | None,
    base: str,
    family: str | None,
) -> None:
    """See `formats.export_adapter`."""
    found = _counterpart(model.base, tokenizer, family)
    factors = model.factors(params)
    pairs: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}  # of each of PEFT's modules
    inputs_first = False
    for leaf, place in found.places.items():
        if place is None or place[0] not in factors:
            continue
        a, b = (np.asarray(factor, np.float32)[place[1]] for factor in factors[place[0]])
        for part in by_expert(leaf):
            own = () if part.expert is None else part.expert
            tensors = found.family.tensors(found.model, part)
            pieces: dict[str, np.ndarray] = {}
            inputs_first = not tensors[0].transposed
            # `b` is cut as the kernel is, since both have the outputs on their last axis.
            shapes = [(each.shape[1 if inputs_first else 0], model.rank) for each in tensors]
            cuts = [
                replace(x, shape=s, transposed=True) for x, s in zip(tensors, shapes, strict=True)
            ]
            scatter(b[own], cuts, pieces)
            for name, piece in pieces.items():
                pairs.setdefault(name.removesuffix(".weight"), []).append((a[own].T, piece))

    stored, ranks = {}, {}
    for module, own_pairs in pairs.items():  # two leaves in one tensor make one of twice the rank
        a = np.vstack([a for a, _ in own_pairs])
        b = np.hstack([b for _, b in own_pairs])
        stored[f"{adapter.PREFIX}{module}.lora_A.weight"] = np.ascontiguousarray(a)
        stored[f"{adapter.PREFIX}{module}.lora_B.weight"] = np.ascontiguousarray(b)
        ranks[module.rpartition(".")[2]] = len(a)
    name, _, revision = (base, "", "") if Path(base).exists() else base.partition("@")
    others = {module: rank for module, rank in ranks.items() if rank != model.rank}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision or None,
        "target_modules": sorted(ranks),
        "r": model.rank,
        "lora_alpha": model.scale * model.rank,
        "rank_pattern": others,
        "alpha_pattern": {module: model.scale * rank for module, rank in others.items()},
        "fan_in_fan_out": inputs_first,
    }
    _require_empty(folder)
    _write(folder, adapter.WEIGHTS, stored, tokenizer, {ADAPTER: settings})


def _counterpart(model: Any, tokenizer: Tokenizer | None, preferred: str | None) -> Counterpart:
    def round_trip(family: Family) -> Any:
        files = family.other_files(model, tokenizer)
        others = SimpleNamespace(json=lambda name, kind=dict: files.get(name, kind()))
        return family.finish(family.read(json.loads(json.dumps(family.write(model)))), others)

    suited = [each for each in FAMILIES.values() if tokenizer is None or each.suits(tokenizer)]
    return find_counterpart(model, suited, round_trip, "transformers", preferred)


def _require_empty(folder: Path) -> None:
    with suppress(OSError):  # which writing will meet and explain
        if folder.exists() and (not folder.is_dir() or folders.visible_names(folder)):
            raise CheckpointError(f"{folder} is not an empty folder. Choose a new one.")


def _write(
    folder: Path,
    weights: str,
    tensors: dict[str, np.ndarray],
    tokenizer: Tokenizer | None,
    settings: dict[str, Any],
) -> None:
    """The folder may be a mount point, so files are moved into it, the last setting's last."""
    texts = tokenizer_files(tokenizer) if tokenizer else {}
    texts |= {name: json.dumps(content, indent=2) for name, content in settings.items()}
    names = list(dict.fromkeys(name.partition("/")[0] for name in (weights, *texts)))
    try:
        with (
            folders.created(folder),
            tempfile.TemporaryDirectory(dir=folder, prefix=".nnjax-") as draft,
        ):
            for name, text in texts.items():
                Path(draft, name).parent.mkdir(exist_ok=True)
                Path(draft, name).write_text(text, encoding="utf-8")
            _trees.write(tensors, Path(draft, weights), {"format": "pt"})
            with suppress(OSError):  # safetensors leaves it private, and some volumes have no modes
                shutil.copymode(Path(draft, names[-1]), Path(draft, weights))
            try:
                for name in names:
                    Path(draft, name).replace(folder / name)
            except BaseException:
                for name in names:
                    shutil.rmtree(folder / name, ignore_errors=True)
                    (folder / name).unlink(missing_ok=True)
                raise
    except OSError as error:
        raise CheckpointError(
            f"Cannot write {folder}: {error.strerror or error}. Choose another folder."
        ) from None


def _generation(tokenizer: Tokenizer | None, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The settings, with every token at which nnjax would stop."""
    if not isinstance(tokenizer, PretrainedTokenizer):
        return dict(given or {})
    settings = dict(tokenizer.generation if given is None else given)
    settings.pop("_from_model_config", None)  # or transformers would make them anew
    named = settings.get("eos_token_id")
    listed = named if isinstance(named, list) else [named]
    ends = [token for token in listed if token is not None]
    if more := [token for token in tokenizer.end_ids if token not in ends]:
        settings["eos_token_id"] = [*ends, *more]
    return settings
