"""Telling another framework's model by its content."""

import os
import re
from pathlib import Path

from nnjax._paths import StrPath, local_path
from nnjax.errors import CheckpointError
from nnjax.formats import _gguf, _huggingface, _tgpt, _znn
from nnjax.formats._binary import Cursor
from nnjax.formats.folders import MANIFEST
from nnjax.formats.source import ForeignModel

_HUB_ID = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(/(?P<file>[\w./-]+\.(?i:gguf)))?(?P<revision>@[\w./-]+)?",
    re.ASCII,
)
_KINDS = (
    "Name an nnjax or Hugging Face folder, a GGUF, TGPT or ZNN file, or a hub id such as "
    "owner/model or owner/model/file.gguf."
)


def path_of(source: StrPath) -> Path:
    """Whatever exists can be opened, even in a folder that is named like a URL."""
    return Path(source) if os.path.exists(source) else local_path(source)


def open_source(source: StrPath) -> ForeignModel:
    """A path that exists wins over a hub id."""
    path = path_of(source)
    try:
        if path.is_file():
            return _open_file(path)
        if (path / _huggingface.CONFIG).exists() or (path / _huggingface.ADAPTER).exists():
            return _huggingface.open_folder(path)
        if path.exists():
            inside = next(path.glob("*.gguf"), None)
            remedy = f"Name a file in it, such as {inside}." if inside else _KINDS
            raise CheckpointError(
                f"{path} has no {MANIFEST} and no {_huggingface.CONFIG}. {remedy}"
            )
        # `runs/typo` is a mistake, and is not sent to the hub.
        named = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
        if named and not Path(path.parts[0]).exists():
            return _open_hub(named)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror or error}.") from None
    raise CheckpointError(f"{path} does not exist. {_KINDS}")


def _open_hub(named: re.Match[str]) -> ForeignModel:
    if not named["file"]:
        return _huggingface.open_hub(named[0])
    _gguf.package()  # before a long download
    hub = _huggingface.Hub(named["repository"] + (named["revision"] or ""), named["file"])
    pinned = f"{named['repository']}/{named['file']}@{hub.commit}"
    return _gguf.open_file(hub.first, named[0], pinned)


def _open_file(path: Path) -> ForeignModel:
    with path.open("rb") as file:
        magic = file.read(4)
        file.seek(0)
        for format in (_tgpt, _znn):
            if magic == format.MAGIC:
                return format.parse(Cursor(path, file))
    if magic == _gguf.MAGIC or _gguf.has_gguf_name(path):
        return _gguf.open_file(path, str(path), str(path.absolute()))
    beside = any((path.parent / name).exists() for name in (MANIFEST, _huggingface.CONFIG))
    remedy = f"Name its folder, {path.parent}." if beside else _KINDS
    raise CheckpointError(f"{path} is neither a GGUF, a TGPT nor a ZNN file. {remedy}")
