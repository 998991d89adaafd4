"""Where a run is kept: a local folder that it holds against other runs, or a place in a bucket."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from nnjax._paths import is_url, reaching
from nnjax.errors import CheckpointError, NnjaxError
from nnjax.formats import buckets, folders
from nnjax.formats.checkpoint import read_manifest
from nnjax.recipes.job import TrainingJob
from nnjax.runtime import Backend
from nnjax.runtime.cluster import largest


class RunFolder:
    """Logs are written in `local`, which here is the run's own folder."""

    def __init__(self, local: Path) -> None:
        self.local = local

    def free_bytes(self) -> int | None:
        disk = shutil.disk_usage(self.local)
        return disk.free if disk.total > 0 else None

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Around the saving of the latest checkpoint."""
        yield

    def publish(self) -> None:
        """Bring the logs to where the user looks for them."""


class _Bucket(RunFolder):
    """It has no lock, so a run notices another by a manifest that is not the one it left."""

    def __init__(self, local: Path, url: Path) -> None:
        super().__init__(local)
        self._url = url
        self._manifest = buckets.manifest_at(url)

    def free_bytes(self) -> int | None:
        return None

    @contextmanager
    def saving(self) -> Iterator[None]:
        if buckets.manifest_at(self._url) != self._manifest:
            raise CheckpointError(f"Another run has saved to {self._url}. Choose another --out.")
        yield
        self._manifest = buckets.manifest_at(self._url)

    def publish(self) -> None:
        buckets.upload(self.local, self._url)


@contextmanager
def holding_the_folder(job: TrainingJob, backend: Backend, overwrite: bool) -> Iterator[RunFolder]:
    """The first process claims it, and the others learn whether it could."""
    with ExitStack() as stack:
        folder = RunFolder(job.out)
        if is_url(job.out):
            folder = RunFolder(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        try:
            if backend.process_index == 0 and is_url(job.out):
                folder = _claim_bucket(job, folder.local, overwrite)
            elif backend.process_index == 0:
                stack.enter_context(folders.claim(job.out))
                _require_free(job, overwrite)
                folders.require_ours(job.out / folders.BEST)
                folders.try_writing(job.out)
        except NnjaxError:
            largest(True, backend)
            raise
        if largest(False, backend):
            raise CheckpointError(f"Process 0 cannot use {job.out}; its output says why.")
        if largest(not folder.local.is_dir(), backend):
            raise CheckpointError(f"Not every process sees {job.out}. Choose a shared folder.")
        yield folder


def best_record(folder: Path) -> dict[str, Any]:
    """What a run noted with its best weights, or nothing if these are not such weights."""
    with suppress(CheckpointError):
        match read_manifest(folder):
            case {"metadata": {"best": {"step": int(), "val_loss": float()} as record}}:
                return dict(record)
    return {}


def _claim_bucket(job: TrainingJob, local: Path, overwrite: bool) -> RunFolder:
    try:
        buckets.require_ours(job.out)
        _require_free(job, overwrite)
        buckets.require_ours(job.out / folders.BEST)
        with reaching():
            (job.out / folders.TRIAL).write_bytes(b"nnjax")
            (job.out / folders.TRIAL).unlink()
        if job.resumes:
            with suppress(FileNotFoundError):
                buckets.download(job.out / folders.METRICS, local / folders.METRICS)
        return _Bucket(local, job.out)
    except OSError as error:
        raise folders.unwritable(job.out, error) from None


def _require_free(job: TrainingJob, overwrite: bool) -> None:
    best = job.out / folders.BEST
    if (best / folders.MANIFEST).exists() and not best_record(best):
        raise CheckpointError(
            f"{best} is not a checkpoint that `nnjax train` kept there, and the run would "
            "replace it with its best. Move it away."
        )
    if overwrite or job.resumes:
        return
    if (job.out / folders.MANIFEST).exists():
        raise CheckpointError(
            f"{job.out} already holds a checkpoint. Continue it with --resume, "
            "replace it with --overwrite, or choose another --out."
        )
    if (best / folders.MANIFEST).exists():
        raise CheckpointError(
            f"{best} holds an earlier run's weights. Replace them with --overwrite, "
            "or choose another --out."
        )
