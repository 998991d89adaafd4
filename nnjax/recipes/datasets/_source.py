"""Files that are read as one. Nothing is read but their bytes unless the cache lacks them."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from nnjax.data import Corpus
from nnjax.data.files import DataFile, of_one_kind, open_files, read_records
from nnjax.data.layouts import is_layout, read_layout
from nnjax.data.questions import Question, as_prompts, is_question, read_preference, read_question
from nnjax.data.text_io import python_reference
from nnjax.data.token_cache import TokenCache, fingerprint
from nnjax.errors import InputError
from nnjax.evaluation.metrics import accepted_answers, exact_match
from nnjax.recipes.datasets import _version_1
from nnjax.recipes.datasets._dataset import Reading
from nnjax.recipes.datasets._prose import set_aside
from nnjax.recipes.datasets._record_store import RecordStore

_READERS = {"dpo": read_preference, "grpo": read_question}


class DataSource:
    """With `ends_documents`, each file of prose is a document that ends with the end token."""

    def __init__(
        self, paths: Sequence[Path], reading: Reading, cache: TokenCache, ends_documents: bool
    ) -> None:
        self.paths = paths
        self.reading = reading
        self.ends_documents = ends_documents
        self.notices: list[str] = []
        self._cache, self._files = cache, self._fingerprint()

    @property
    def key(self) -> list[Any] | None:
        """All that decides its text and its split. None if it cannot be read twice."""
        job, recipe = self.reading.job, self.reading.recipe
        settings = job.encoding, job.as_text, job.data_version, recipe.val_fraction
        return self._files and [self._files, settings, self._reader.__name__, self.ends_documents]

    @cached_property
    def content(self) -> Corpus | RecordStore:
        """Read, checked and set aside on disk."""
        self.reading.watcher.stage("reading")
        content = self._read()
        if self._files not in (None, self._fingerprint()):
            raise InputError(f"{self.paths[0]} changed while it was read. Start again.")
        self.reading.job.require_known_source(content.digest)
        return content

    @property
    def _reader(self) -> Callable[[Any], Any]:
        job = self.reading.job
        if job.data_version == 1:
            return _version_1.read_layout
        if job.reward is exact_match:
            return _read_answered
        return _READERS.get(self.reading.recipe.objective, read_layout)

    def _fingerprint(self) -> list[Any] | None:
        if self.paths:
            return fingerprint(self.paths)
        return [hashlib.sha256(python_reference().encode()).hexdigest()]

    def _read(self) -> Corpus | RecordStore:
        scratch, objective = self._cache.writable, self.reading.recipe.objective
        if not self.paths:
            if objective in _READERS:
                raise InputError(f"--objective {objective} needs a file of records. Name one.")
            return set_aside([[python_reference()]], self.ends_documents, scratch)
        structured, files = of_one_kind(self._open())
        if not structured and objective == "dpo":
            raise InputError(
                f'{self.paths[0]} is prose, and DPO needs records with "chosen" and "rejected".'
            )
        if not structured and objective != "grpo":
            texts: Any = (file.content for file in files)
            return set_aside(texts, self.ends_documents, scratch)
        older = self.reading.job.data_version == 1
        records = read_records(files if structured else as_prompts(files), self._reader)
        fraction = self.reading.recipe.val_fraction
        return RecordStore(records, scratch, fraction, in_order=older, name=str(self.paths[0]))

    def _open(self) -> Iterator[DataFile]:
        job = self.reading.job
        if job.data_version == 1:
            return _version_1.open_files(self.paths, job.encoding, self.notices.append)
        wanted = is_question if self.reading.recipe.objective == "grpo" else is_layout
        return open_files(
            self.paths, job.encoding, self.notices.append, as_text=job.as_text, is_wanted=wanted
        )


def _read_answered(value: Any) -> Question:
    question = read_question(value)
    accepted_answers(question.example)
    return question
