"""Putting a Hugging Face model together from its files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnjax._checks import check_int
from nnjax.data import PretrainedTokenizer
from nnjax.errors import CheckpointError, InputError
from nnjax.formats._huggingface import weights
from nnjax.formats._huggingface.config import read_model
from nnjax.formats._huggingface.files import CONFIG, Folder, Hub
from nnjax.formats._source import Reader, Source
from nnjax.models import Decoder, Encoder

_ROLES = (
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
)


def open_folder(path: Path) -> Source:
    """What `save_pretrained` wrote."""
    return _open(Folder(path))


def open_hub(name: str) -> Source:
    """Nothing large is downloaded until the configuration has been accepted, and is needed."""
    return _open(Hub(name))


def _open(files: Folder) -> Source:
    with _explained(files):
        config = files.json(CONFIG)
        model = read_model(config, files)
        check_int("The number of layers", model.depth, high=10_000)
        settings = [config, files.json("generation_config.json")]
        end_ids = [] if isinstance(model, Encoder) else _end_ids(settings, model.vocab)
        paths = [files.find(shard, fetch=False) for shard in weights.shards(files)]

    def reader() -> Reader:
        with _explained(files):
            return weights.reader(model, files)

    def tokenizer() -> PretrainedTokenizer | None:
        with _explained(files):
            return _tokenizer(files, model, end_ids)

    size = sum(path.stat().st_size for path in paths if path) if all(paths) else None
    format = f"Hugging Face ({config['model_type']})"
    return Source(files.name, format, model, size, reader, tokenizer, {"end_ids": end_ids})


def _end_ids(settings: list[dict[str, Any]], vocab: int) -> list[int]:
    named = [file.get("eos_token_id") for file in settings]
    ids = {id for entry in named for id in (entry if isinstance(entry, list) else [entry])}
    return sorted(id for id in ids if isinstance(id, int) and 0 <= id < vocab)


def _tokenizer(
    files: Folder, model: Decoder | Encoder, end_ids: list[int]
) -> PretrainedTokenizer | None:
    if (definition := files.text("tokenizer.json")) is None:
        return None
    settings = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
    spelled = {role: settings[role] for role in _ROLES if settings.get(role)}
    special = {role: x if isinstance(x, str) else x["content"] for role, x in spelled.items()}
    if isinstance(model, Encoder):
        limit = files.json("sentence_bert_config.json").get("max_seq_length")
        limit = min(int(limit or settings.get("model_max_length") or model.context), model.context)
        check_int("max_seq_length", limit, low=3)
        return PretrainedTokenizer(definition, special, max_tokens=limit)

    template = files.text("chat_template.jinja") or settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    tokenizer = PretrainedTokenizer(definition, special, tuple(end_ids), template)
    end = tokenizer.token_id(special.get("eos_token", ""))
    if end is None or end in end_ids:
        return tokenizer
    return replace(tokenizer, end_ids=(*end_ids, end))


@contextmanager
def _explained(files: Folder) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise CheckpointError(f"{files.name}: {error}") from None
    except CheckpointError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{files.name} has a setting that is missing or of the wrong kind ({error!r:.200}). "
            "Fetch its JSON files again."
        ) from None
