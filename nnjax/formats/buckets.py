"""A checkpoint at a URL. It is written and read in a local folder, and copied whole.

A bucket has no rename and no lock, but an object appears whole or not at all. So the data files go
first, under names that no other content has, and writing the manifest commits them.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from nnjax._paths import file_system, reaching, require_reachable
from nnjax.errors import CheckpointError
from nnjax.formats import folders
from nnjax.formats.folders import DATA_FILE, MANIFEST

# An unlisted file that is younger may be part of a save that is still going on.
_ORPHAN_AGE = timedelta(days=1)


def manifest_at(url: Path) -> bytes | None:
    try:
        with reaching():
            return (url / MANIFEST).read_bytes()
    except FileNotFoundError:
        return None


def require_ours(url: Path) -> None:
    """Refuse a place that holds other things than a checkpoint, or what a run leaves before one."""
    require_reachable(url)
    if url.is_file():
        raise CheckpointError(f"{url} is a file, and a checkpoint is a folder. Choose another.")
    if manifest_at(url) is None:
        for name in _names(url):
            if not (DATA_FILE.fullmatch(name) or name in folders.LOGS or name.startswith(".")):
                raise folders.not_ours(url, name)


def upload(local: Path, url: Path) -> None:
    """Copy a file, or all that a folder holds."""
    system, target = file_system(url)
    with reaching():
        for file in filter(Path.is_file, local.rglob("*")) if local.is_dir() else [local]:
            inner = file.relative_to(local).as_posix()
            system.put_file(str(file), target if inner == "." else f"{target}/{inner}")


def download(url: Path, local: Path) -> None:
    """Copy a file, or all that a folder holds."""
    system, source = file_system(url)
    with reaching():
        if not (found := system.find(source)):
            raise FileNotFoundError(source)
        for file in found:
            inner = Path(file.removeprefix(source).lstrip("/"))
            if ".." not in inner.parts:  # a key is any text
                (local / inner).parent.mkdir(parents=True, exist_ok=True)
                system.get_file(file, str(local / inner))


def publish(local: Path, url: Path) -> None:
    """Replace the checkpoint at `url`. However this ends, the old one or the new one is there."""
    require_ours(url)
    manifest = (local / MANIFEST).read_bytes()
    new = _listed(manifest)
    for name in sorted(new):
        upload(local / name, url / name)
    old = _listed(manifest_at(url))
    system, folder = file_system(url)
    with reaching():
        system.pipe_file(f"{folder}/{MANIFEST}", manifest)

    with suppress(OSError), reaching():  # the save is done, and the next one sweeps again
        now = system.modified(f"{folder}/{MANIFEST}")
        for name in filter(DATA_FILE.fullmatch, set(_names(url)) - new):
            files = system.find(f"{folder}/{name}")
            if name in old or all(now - system.modified(each) > _ORPHAN_AGE for each in files):
                system.rm(f"{folder}/{name}", recursive=True)


@contextmanager
def local_copy(url: Path) -> Iterator[Path]:
    """A temporary folder with the checkpoint. A save that commits meanwhile is followed."""
    with tempfile.TemporaryDirectory(prefix="nnjax-") as scratch:
        manifest = manifest_at(url)
        while True:
            try:
                for name in _listed(manifest):
                    download(url / name, Path(scratch, name))
                break
            except OSError:
                latest = manifest_at(url)
                if latest == manifest:
                    raise
                manifest = latest
        Path(scratch, MANIFEST).write_bytes(manifest or b"")
        yield Path(scratch)


def _listed(manifest: bytes | None) -> set[str]:
    """The data files that a manifest names. A damaged one names none."""
    try:
        parts = json.loads(manifest or b"{}").values()
    except (ValueError, AttributeError, RecursionError):
        return set()
    names = (part.get("file") for part in parts if isinstance(part, dict))
    return {name for name in names if isinstance(name, str) and DATA_FILE.fullmatch(name)}


def _names(url: Path) -> list[str]:
    with suppress(FileNotFoundError), reaching():
        return sorted(path.name for path in url.iterdir()) if url.exists() else []
    return []
