"""Compiled programs on disk, found again without tracing.

JAX's own cache knows a program by its text, which takes about a second to trace and lower. Here it
is known by its arguments, so the folder must stand for all the code that it was traced from.
"""

import hashlib
import os
import pickle
import secrets
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from nnjax._cores import processor_features
from nnjax.runtime.backend import Backend


class KeptProgram:
    """`function` under `jax.jit` with `options`, whose first `static` arguments are static.

    With a `folder`, what is compiled for `backend` is kept there. The static arguments must then
    decide the shapes of all others that are not single arrays.
    """

    def __init__(
        self, function: Any, static: int, folder: Path | None, backend: Backend, **options: Any
    ) -> None:
        self._function = function
        self._static = static
        self._folder = folder
        self._backend = backend
        self._jit = partial(jax.jit, static_argnums=tuple(range(static)), **options)
        self._jitted = self._jit(function)
        self._loaded: dict[Any, Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        if self._folder is None:
            with self._backend.as_target():
                return self._jitted(*arguments)
        compiled = self._loaded.get(self._key(arguments)) or self.prepare(*arguments)()
        return compiled(*arguments[self._static :])

    def prepare(self, *arguments: Any) -> Callable[[], Any]:
        """Trace now if it must be, and return the rest of the work, which another thread may do."""
        with self._backend.as_target():
            if self._folder is None:
                return self._jitted.lower(*arguments).compile
            return self._find_or_lower(self._folder, arguments)

    def _find_or_lower(self, folder: Path, arguments: tuple[Any, ...]) -> Callable[[], Any]:
        key = self._key(arguments)
        machine = jax.__version__, sorted(processor_features()), os.environ.get("XLA_FLAGS")
        name = repr((self._function.__name__, key, machine, jax.config.values))
        path = folder / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.program"
        if (stored := _read(path)) is None:
            # A program that came from JAX's cache cannot be saved again. A new name is not there.
            renamed: Any = partial(self._function)
            renamed.__name__ = f"{self._function.__name__}_{secrets.token_hex(4)}"
            lowered = self._jit(renamed).lower(*arguments)
            return lambda: self._loaded.setdefault(key, _write(path, lowered.compile()))
        devices = list(self._backend.devices)
        load = partial(serialize_executable.deserialize_and_load, execution_devices=devices)
        return lambda: self._loaded.setdefault(key, load(*stored))

    def _key(self, arguments: tuple[Any, ...]) -> Any:
        shapes = (getattr(each, "shape", None) for each in arguments[self._static :])
        return *arguments[: self._static], *shapes


def _read(path: Path) -> Any:
    """Like the native kernels, these files are code, in a folder that is private to the user."""
    with suppress(OSError):
        content = path.read_bytes()
        if content[:32] == hashlib.sha256(content[32:]).digest():
            return pickle.loads(content[32:])
    return None


def _write(path: Path, compiled: Any) -> Any:
    content = pickle.dumps(serialize_executable.serialize(compiled))
    with suppress(OSError):
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(content).digest() + content)
        os.replace(file.name, path)
    return compiled
