"""A checkpoint folder that is whole at every moment.

No system call swaps two folders portably. Data files are therefore named after their content and
written beside the old ones; renaming the manifest into place commits them all at once.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from nnjax.data._text import CHECKPOINT_MARKER as MANIFEST
from nnjax.errors import CheckpointError

_LOCK = ".nnjax.lock"
_PARTIAL = ".nnjax.partial"
DATA_FILE = re.compile(
    r"(weights|state)-[0-9a-f]{12}\.safetensors|tokenizer-[0-9a-f]{12}\.json|shards-[0-9a-f]{12}"
)
# The last two are the names under which safetensors and Orbax write before they rename.
_LEFTOVER = re.compile(
    rf"{DATA_FILE.pattern}|{re.escape(_PARTIAL)}|\.tmp[0-9A-Za-z]{{6}}|shards-[0-9a-f]{{12}}\.orbax.*"
)
# What a run writes before its first checkpoint. Beside the lock's file, they are taken for ours.
METRICS, TENSORBOARD, PROFILE = _LOGS = "metrics.jsonl", "tensorboard", "profile"


def data_name(kind: str, fingerprint: str, suffix: str) -> str:
    """A file name that changes when the content does."""
    return f"{kind}-{hashlib.sha256(fingerprint.encode()).hexdigest()[:12]}{suffix}"


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Create the folder if need be, and hold it against other writers. Claims in a thread nest.

    A folder with other content and no checkpoint is refused. One that was created here is
    removed again if an error leaves it empty.
    """
    try:
        created = [path for path in (folder, *folder.parents) if not path.exists()]
        _require_ours(folder)
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.resolve() / _LOCK, timeout=0, is_singleton=True)
        lock.acquire()
    except Timeout:
        raise CheckpointError(
            f"Another run is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    except OSError as error:
        raise CheckpointError(
            f"Cannot write to {folder}: {error.strerror}. Choose another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            if created and set(os.listdir(folder)) <= {_LOCK}:
                (folder / _LOCK).unlink(missing_ok=True)
                for path in created:
                    path.rmdir()


def _require_ours(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise CheckpointError(f"{folder} is a file, and a checkpoint is a folder. Choose another.")
    if (folder / MANIFEST).is_file():
        with (folder / MANIFEST).open("rb") as file:
            if re.search(rb'"format":\s*"nnjax"', file.read()):
                return
    ours = (_LOCK, ".DS_Store", *(_LOGS if (folder / _LOCK).exists() else ()))
    for name in sorted(os.listdir(folder)):
        if name not in ours and not _LEFTOVER.fullmatch(name):
            raise CheckpointError(
                f"{folder} holds other files, such as {name}, and no checkpoint. "
                "Choose a new or empty folder."
            )


def write(path: Path, writer: Callable[[Path], object]) -> None:
    """Have `writer` fill a temporary file, and give it its name once it is on the disk."""
    partial = path.with_name(_PARTIAL)
    try:
        partial.unlink(missing_ok=True)
        partial.touch()
        mode = partial.stat().st_mode  # what the umask allows; safetensors would leave 0600
        writer(partial)
        partial.chmod(mode)
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # not every system can sync a folder
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sweep(folder: Path, keep: Iterable[str]) -> None:
    """Remove the data files of other saves, and nothing else."""
    for name in set(os.listdir(folder)).difference(keep):
        if _LEFTOVER.fullmatch(name):
            with suppress(OSError):
                (shutil.rmtree if (folder / name).is_dir() else os.unlink)(folder / name)
