"""nnjax's own checkpoints: JSON and safetensors, with nothing to unpickle."""

import json
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nnjax._paths import StrPath, is_url, path_or_url, require_reachable
from nnjax._tree import Tree, named_leaves, parameter_shapes, restore
from nnjax.data import Tokenizer
from nnjax.errors import CheckpointError, InputError, NnjaxError
from nnjax.formats import _trees, base_model, buckets, folders, sharded_leaves, tokenizer_json
from nnjax.formats.folders import MANIFEST
from nnjax.formats.source import Loaded
from nnjax.models import from_config, to_config
from nnjax.runtime import Backend

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Inspection:
    """What `formats.inspect` reports."""

    format: str
    model: dict[str, Any]
    parameters: int
    file_bytes: int | None


def save(
    path: StrPath,
    model: Any,
    params: Tree,
    *,
    tokenizer: Tokenizer | None = None,
    state: Tree = None,
    metadata: dict[str, Any] | None = None,
    base: StrPath | None = None,
) -> None:
    """Write a checkpoint folder.

    However the save ends, the folder holds the old checkpoint or the new one, whole, and other
    files in it stay. Leaves that are split over devices are written as they lie, by Orbax; if they
    span processes, all of them must call this.

    Args:
        path: a folder that is new, empty or a checkpoint. For an fsspec URL, such as
            `s3://bucket/run`, the files pass through the system's temporary folder, and leaves that
            span processes are gathered whole.
        model, params: a frozen dataclass, and its parameters.
        tokenizer: it is stored too.
        state: any pytree, such as the `run.state` that `fit` resumes from.
        metadata: any JSON object.
        base: for a `LoRA`, the hub id or the path that its base model came from. Only the adapter
            is then written, and `load` reads the rest from there.

    >>> from nnjax import load, models
    >>> model = models.MLP((2, 8, 3))
    >>> save("mlp", model, model.init(jax.random.key(0)), metadata={"note": "untrained"})
    >>> load("mlp").model == model
    True
    """
    folder = path_or_url(path)
    if is_url(folder):
        (params, state), leads = sharded_leaves.within_a_process((params, state))
        with tempfile.TemporaryDirectory(prefix="nnjax-") as local, _saving_to(folder):
            save(
                local, model, params, tokenizer=tokenizer, state=state, metadata=metadata, base=base
            )
            if leads:
                buckets.publish(Path(local), folder)
        return
    manifest = {"format": "nnjax", "version": FORMAT_VERSION, "model": to_config(model)}
    writers: dict[str, Callable[[Path], object]] = {}
    if tokenizer is not None:
        text = json.dumps(tokenizer_json.to_json(tokenizer))
        name = folders.data_name("tokenizer", text, ".json")
        manifest["tokenizer"] = {"file": name}
        writers[name] = _text_writer(text)
    if base is not None:
        manifest["base"] = base_model.reference(os.fspath(base), model, params)
    written = params if base is None else {"lora": params["lora"]}
    trees = {"weights": written} | ({} if state is None else {"state": state})
    shards = sharded_leaves.Shards(trees)
    for kind, tree in trees.items():
        outline, arrays = _trees.flatten(shards.fetch_others(tree), shards.take)
        if kind == "weights":
            _check_weights(model, params, named_leaves(tree) | arrays, f"Cannot save to {folder}")
        name = folders.data_name(kind, _trees.fingerprint(outline), ".safetensors")
        manifest[kind] = {"file": name, "tree": outline}
        writers[name] = partial(_trees.write, arrays)
    sharded = shards.name() if shards.leaves else ""
    if sharded:
        manifest["shards"] = {"file": sharded}
    try:
        text = json.dumps(manifest | {"metadata": metadata or {}}, indent=1, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"metadata must be JSON: {error}.") from None
    writers[MANIFEST] = _text_writer(text)  # last, since it commits the others

    replacing = _replacing(folder, {*writers, sharded}) if shards.leads else nullcontext()
    with _saving_to(folder), replacing:
        if sharded:
            shards.write(folder / sharded)
        if shards.leads:
            for name, writer in writers.items():
                folders.write(folder / name, writer)
    shards.meet()


@contextmanager
def _saving_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Cannot save to {folder}: {error.strerror or error}. Any earlier checkpoint "
            "there is intact. Free some space, or choose another folder."
        ) from None


@contextmanager
def _replacing(folder: Path, files: set[str]) -> Iterator[None]:
    """Hold the folder while `files` are written, then keep those, or after a failure the old."""
    with folders.claim(folder):
        before = os.listdir(folder)
        try:
            yield
        except OSError:
            folders.sweep(folder, keep=before)
            raise
        folders.sweep(folder, keep=files)


def load(folder: Path, model: type | None, parts: Iterable[Any], onto: Backend | None) -> Loaded:
    """Read a checkpoint folder and check every leaf."""
    manifest = read_manifest(folder)
    with _explained(folder):
        if is_url(folder):
            with buckets.local_copy(folder) as local:
                return load(local, model, parts, onto)
        while True:
            built = from_config(manifest["model"], model, parts=parts)
            try:
                return _load(folder, manifest, built, onto)
            except (FileNotFoundError, CheckpointError):
                # A save that commits in mid-read removes the old files; follow it to the new ones.
                latest = read_manifest(folder)
                if latest == manifest:
                    raise
                manifest = latest


def inspect(folder: Path) -> dict[str, Any]:
    """From the manifest alone, so a model of the user's own needs no class."""

    def count(node: Any) -> int:
        if isinstance(node, dict) and isinstance(node.get("leaf"), str):
            return math.prod(map(int, node["shape"]))
        children = node.values() if isinstance(node, dict) else node or ()
        return sum(count(child) for child in children if isinstance(child, dict | list))

    manifest = read_manifest(folder)
    with _explained(folder):
        model = {
            "type": str(manifest["model"]["type"]),
            "fields": dict(manifest["model"]["fields"]),
        }
        parts = [kind for kind in ("weights", "state", "tokenizer") if kind in manifest]
        size = sum(_file(folder, manifest, kind).stat().st_size for kind in parts)
        format = f"nnjax version {manifest['version']}"
        if "shards" in manifest:
            files = filter(Path.is_file, _file(folder, manifest, "shards").rglob("*"))
            size = size + sum(file.stat().st_size for file in files)
            format = f"{format}, sharded"
        if "base" in manifest:
            format += f", an adapter of {manifest['base']['source']}"
        return asdict(Inspection(format, model, count(manifest["weights"]["tree"]), size))


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise CheckpointError(
            f"{folder} lacks a file that {MANIFEST} lists. Copy the whole folder."
        ) from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {folder}: {error.strerror or error}.") from None
    except InputError as error:
        raise CheckpointError(f"{folder}: {error}") from None
    except NnjaxError:
        raise
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise CheckpointError(
            f"{folder} is damaged ({error!r}). Restore it from a copy."
        ) from error


def read_manifest(folder: Path) -> dict[str, Any]:
    """The folder's manifest, if this release can read its version."""
    require_reachable(folder)
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        problem = f"has no {MANIFEST}" if folder.exists() else "does not exist"
        raise CheckpointError(
            f"{folder} {problem}. Name a folder that `nnjax train` or `nnjax.save` wrote."
        ) from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {folder}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{folder / MANIFEST} is damaged ({error}). Restore it from a copy."
        ) from None
    if not isinstance(manifest, dict) or manifest.get("format") != "nnjax":
        raise CheckpointError(f"{folder / MANIFEST} is not the manifest of an nnjax checkpoint.")
    if manifest.get("version") != FORMAT_VERSION:
        raise CheckpointError(
            f"{folder} has format version {manifest.get('version')!r}, and this nnjax reads "
            f"version {FORMAT_VERSION}. Upgrade nnjax."
        )
    return manifest


def _file(folder: Path, manifest: dict[str, Any], kind: str) -> Path:
    name = manifest[kind]["file"]
    if not folders.DATA_FILE.fullmatch(name):  # so a manifest cannot point outside its folder
        raise InputError(f"{name!r} is not the name of a checkpoint's file.")
    return folder / name


def _load(folder: Path, manifest: dict[str, Any], model: Any, onto: Backend | None) -> Loaded:
    file = partial(_file, folder, manifest)
    outlines = {kind: manifest[kind]["tree"] for kind in ("weights", "state") if kind in manifest}
    shards = sharded_leaves.reader(file("shards"), outlines, onto) if "shards" in manifest else None
    params = _trees.read(outlines["weights"], file("weights"), shards)
    stored = named_leaves(params)
    if "base" in manifest:
        params["base"] = base_model.read_base(manifest["base"], model, str(folder / MANIFEST))
    params = _check_weights(model, params, stored, str(folder))
    tokenizer = state = None
    if "tokenizer" in manifest:
        tokenizer = tokenizer_json.from_json(json.loads(file("tokenizer").read_bytes()))
    if "state" in manifest:
        state = _trees.read(outlines["state"], file("state"), shards)
    return Loaded(model, params, tokenizer, state, dict(manifest["metadata"]))


def _check_weights(model: Any, params: Tree, arrays: dict[str, Any], what: str) -> Tree:
    """`params` in the model's own structure, if each leaf has its shape and is finite."""
    template = parameter_shapes(model)
    params = restore(template, params, what, any_float=True)
    for name, array in arrays.items():
        floating = jax.dtypes.issubdtype(getattr(array, "dtype", float), np.floating)
        if floating and not _is_finite(array):
            raise CheckpointError(f"{what}: the leaf {name!r} holds NaN or infinity.")
    return params


def _is_finite(array: Any) -> bool:
    if isinstance(array, jax.Array):
        return bool(jax.device_get(jax.numpy.isfinite(array).all()))
    return bool(np.isfinite(array).all())


def _text_writer(text: str) -> Callable[[Path], object]:
    return lambda path: path.write_text(text + "\n", encoding="utf-8")
