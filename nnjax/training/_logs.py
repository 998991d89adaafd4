"""Callbacks for `fit` that keep a record of a run. Of several processes, only the first writes."""

import json
import math
import os
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from nnjax._extras import require
from nnjax.errors import InputError
from nnjax.training._fit import Run

StrPath = str | os.PathLike[str]


class JsonLines:
    """Adds each row of `run.history` to a file. A number that is not finite becomes null.

    Rows already there from this step on, as after a resumed or repeated run, are replaced.
    """

    def __init__(self, path: StrPath) -> None:
        self._path, self._started = Path(path), False

    def __call__(self, run: Run) -> None:
        if run.backend.share[0]:
            return
        line = json.dumps(jax.tree.map(_as_json, run.history[-1]))
        try:
            if not self._started:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._rewind(run.step)
                self._started = True
            with self._path.open("a", encoding="ascii") as file:
                print(line, file=file)
        except OSError as error:
            raise InputError(
                f"Cannot write {self._path}: {error.strerror}. Free some space, or name another."
            ) from None

    def _rewind(self, step: int) -> None:
        with suppress(FileNotFoundError), self._path.open("r+b") as file:
            kept = 0
            for line in file:
                if not line.endswith(b"\n") and kept:  # a kill cut it short
                    break
                try:
                    if line.strip() and json.loads(line)["step"] >= step:
                        break
                except (ValueError, LookupError, TypeError):
                    raise InputError(
                        f"{self._path} holds something other than metrics. Move it away."
                    ) from None
                kept += len(line)
            file.truncate(kept)


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return jax.tree.map(_as_json, value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


class TensorBoard:
    """Writes each row's numbers as events in a folder. Use it in a `with`, which closes it."""

    def __init__(self, folder: StrPath) -> None:
        self._summary = require("tensorboard.summary", "tensorboard", "Logging to TensorBoard")
        self._folder = Path(folder).absolute()
        self._writer: Any = None

    def __call__(self, run: Run) -> None:
        if run.backend.share[0]:
            return
        self._writer = self._writer or self._summary.Writer(str(self._folder))
        for name, value in run.history[-1].items():
            if name != "step" and isinstance(value, Real):
                self._writer.add_scalar(name, float(value), run.step)
        self._writer.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None


class Profile:
    """Traces the steps between the first two logging points, so compilation is left out.

    Use it in a `with`, which ends a trace that is still running.
    """

    def __init__(self, folder: StrPath) -> None:
        self._folder, self._tracing = Path(folder), False

    def __call__(self, run: Run) -> None:
        self.__exit__()
        if len(run.history) == 1 and not run.backend.share[0]:
            jax.profiler.start_trace(self._folder, create_perfetto_trace=True)
            self._tracing = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
