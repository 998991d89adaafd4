"""Running a program as `python` would, with a call at the moment that it has imported JAX.

Importing JAX sooner would fix settings that the program's first lines may still change.
"""

import importlib.abc
import importlib.util
import os
import runpy
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_WATCHED = ("jax", "nnjax.telemetry")  # the second imports the first, and must be whole too


class Stopped(BaseException):
    """Raised in a program whose time is up."""


def run_program(target: str, is_module: bool, arguments: Sequence[str]) -> None:
    """As `__main__`."""
    sys.argv = [target, *arguments]
    if is_module:
        sys.path[0] = os.getcwd()
        runpy.run_module(target, run_name="__main__", alter_sys=True)
        return
    path = os.path.abspath(target)
    main = types.ModuleType("__main__")
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    main.__file__ = path
    sys.modules["__main__"] = main  # where pickle looks for its classes
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec")
    exec(code, vars(main))


def wait_for_threads() -> None:
    """Python would at exit. It wakes the idle workers of a pool first, which are left to it."""
    for thread in threading.enumerate():
        is_pooled = thread.name.startswith(("ThreadPoolExecutor", "asyncio_"))
        if not (thread.daemon or is_pooled or thread is threading.current_thread()):
            thread.join()


def exit_status(error: BaseException) -> int:
    """Print what Python would for an exception that ended a program, and give its status."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    frames = error.__traceback__
    for frame, _ in traceback.walk_tb(frames):  # those of this command come first
        if frames is None or frame.f_globals.get("__name__") == "__main__":
            break
        if not str(frame.f_globals.get("__name__")).startswith(("nnjax.cli", "runpy")):
            break
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)
    return 130 if isinstance(error, KeyboardInterrupt) else 1


@contextmanager
def once_jax_is_imported(call: Callable[[], None]) -> Iterator[None]:
    watcher = _Watcher(call)
    sys.meta_path.insert(0, watcher)
    try:
        watcher.finished()
        yield
    finally:
        sys.meta_path.remove(watcher)


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, call: Callable[[], None]) -> None:
        self._call: Callable[[], None] | None = call
        self._importing: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _WATCHED or name in self._importing or self._call is None:
            return None
        self._importing.add(name)  # so that the search below passes this finder by
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._importing.discard(name)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module: Any) -> None:
            self._importing.add(name)
            try:
                execute(module)
            finally:
                self._importing.discard(name)
            self.finished()

        spec.loader.exec_module = execute_and_call
        return spec

    def finished(self) -> None:
        if self._call and "jax" in sys.modules and not self._importing:
            call = self._call
            self._call = None
            call()
