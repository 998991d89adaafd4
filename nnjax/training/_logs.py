"""Callbacks for `fit` that keep a record of a run. Of several processes, only the first writes."""

import json
import math
from contextlib import suppress
from numbers import Real
from typing import Any, Self

import jax
import numpy as np

from nnjax._extras import require
from nnjax._paths import StrPath, local_path
from nnjax.errors import InputError
from nnjax.training._fit import Run


class JsonLines:
    """Adds each row of `run.history` to a file. A number that is not finite becomes null.

    Rows already there from this step on, as after a resumed or repeated run, are replaced, and
    rows that were cut short are dropped.
    """

    def __init__(self, path: StrPath) -> None:
        self._path = local_path(path)
        self._started = False

    def __call__(self, run: Run) -> None:
        if run.backend.process_index > 0:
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
            raise _unwritable(self._path, error) from None

    def _rewind(self, step: int) -> None:
        with suppress(FileNotFoundError), self._path.open("r+b") as file:
            lines = [line for line in file if line.strip(b"\0 \r\n")]
            steps = list(map(_step_of, lines))
            if lines and not any(steps) and not _is_cut(lines[0]):
                raise InputError(f"{self._path} holds something other than metrics. Move it away.")
            rows = zip(lines, steps, strict=True)
            file.seek(0)
            file.writelines(line.rstrip() + b"\n" for line, at in rows if at and at < step)
            file.truncate()


def _step_of(line: bytes) -> int | None:
    with suppress(ValueError, LookupError, TypeError, ArithmeticError):
        return int(json.loads(line)["step"])
    return None


def _is_cut(line: bytes) -> bool:
    """Whether this is the start of a row, as a kill or a full disk leaves it."""
    with suppress(ValueError):
        json.loads(line)
        return False
    return line.startswith(b"{")


def _unwritable(path: StrPath, error: OSError) -> InputError:
    return InputError(f"Cannot write {path}: {error.strerror}. Free some space, or name another.")


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return jax.tree.map(_as_json, value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


class TensorBoard:
    """Writes each row's numbers as events in a folder. Use it in a `with`, which closes it."""

    def __init__(self, folder: StrPath) -> None:
        self._summary = require("tensorboard.summary", "tensorboard", "Logging to TensorBoard")
        self._folder = local_path(folder).absolute()
        self._writer: Any = None

    def __call__(self, run: Run) -> None:
        if run.backend.process_index > 0:
            return
        try:
            self._writer = self._writer or self._summary.Writer(str(self._folder))
            for name, value in run.history[-1].items():
                if name != "step" and isinstance(value, Real):
                    self._writer.add_scalar(name, float(value), run.step)
            self._writer.flush()
        except OSError as error:
            raise _unwritable(self._folder, error) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer is not None:
            with suppress(OSError):  # a full disk has been reported by the call that met it
                self._writer.close()
            self._writer = None


class Profile:
    """Traces the steps between the first two logging points, so compilation is left out.

    Use it in a `with`, which ends a trace that is still running.
    """

    def __init__(self, folder: StrPath) -> None:
        self._folder = local_path(folder)
        self._tracing = False

    def __call__(self, run: Run) -> None:
        self.__exit__()
        if len(run.history) == 1 and run.backend.process_index == 0:
            jax.profiler.start_trace(self._folder, create_perfetto_trace=True)
            self._tracing = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
