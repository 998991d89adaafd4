"""Rendering a chat template, in a child process that is started once and limits its work."""

import atexit
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from typing import Any

from nnjax._extras import require
from nnjax.data import _sandbox
from nnjax.errors import InputError

MOST_SECONDS = 5.0


class TemplateError(InputError):
    """A chat template raised, or passed a limit."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The model's chat template failed: {cause.rstrip('.')}. Check the roles and their "
            "order, or write the prompt yourself and use generate."
        )


def render(source: str, variables: dict[str, Any]) -> str:
    """The template's text. A variable that is not JSON reaches it as a string."""
    request = json.dumps([source, variables, MOST_SECONDS], default=str)
    reply = json.loads(_worker(os.getpid()).ask(request))
    if "error" in reply:
        raise TemplateError(reply["error"])
    return str(reply["text"])


class _Worker:
    """It takes one request at a time. After a request that ended it, the next starts it again."""

    def __init__(self) -> None:
        require("jinja2.sandbox", "hub", "A chat template")
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def ask(self, request: str) -> str:
        if not self._lock.acquire(timeout=2 * MOST_SECONDS):
            raise TemplateError("other conversations are keeping it busy")
        reply = ""
        try:
            reply = self._exchange(request)
        finally:
            if not reply:  # also after Ctrl-C, or the next request would get this one's reply
                self._stop()
            self._lock.release()
        if not reply:
            raise TemplateError(f"it did not finish within {MOST_SECONDS:g} seconds")
        return reply

    def _exchange(self, request: str) -> str:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", _sandbox.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                encoding="ascii",
            )
        with suppress(BrokenPipeError):
            print(request, file=self._process.stdin, flush=True)
        assert self._process.stdout is not None
        return str(self._process.stdout.readline())

    def _stop(self) -> None:
        process = self._process
        self._process = None
        if process is not None:
            with suppress(OSError), process:
                process.kill()


@cache
def _worker(process_id: int) -> _Worker:
    """A forked process must not share its parent's pipes."""
    return _Worker()
