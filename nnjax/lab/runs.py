"""Child processes, and the events that each has printed."""

import json
import os
import secrets
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count
from typing import IO, Any

from nnjax._process import SHARED_GPU, start_module
from nnjax.lab._catalog import Order
from nnjax.serving.errors import ApiError

MOST_RUNNING, MOST_KEPT = 2, 20
_GRACE_SECONDS = 2


class LabRun:
    """`status` is `running`, and then `done`, `cancelled` or `crashed`."""

    def __init__(self, number: int, order: Order, events: Iterable[dict[str, Any]] = ()) -> None:
        self.id = secrets.token_hex(4)
        self.number = number
        self.order = order
        self.events = list(events)
        self.status = "done"
        self.error = ""
        self._process: subprocess.Popen[bytes] | None = None
        self._notes: deque[str] = deque(maxlen=12)
        self._cancelled = False

    def summary(self) -> dict[str, Any]:
        state = {"id": self.id, "number": self.number, "status": self.status, "error": self.error}
        return self.order | state | {"progress": self._notes[-1] if self._notes else ""}

    def start(self, arguments: Sequence[str]) -> None:
        self._process = start_module(
            "nnjax",
            *arguments,
            "--format=ndjson",
            variables=SHARED_GPU | {"PYTHONIOENCODING": "utf-8"},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,  # a group of its own, which ends with all that it started
        )
        self.status = "running"
        self._reader = threading.Thread(target=self._read, args=[self._process], daemon=True)
        self._reader.start()

    def cancel(self) -> None:
        """Returns once the child has ended. One that is deep in XLA does not hear the first ask."""
        if self.status == "running":
            self._cancelled = True
            self._signal(force=False)
            self._reader.join(_GRACE_SECONDS)
        if self.status == "running":
            self._signal(force=True)
            self._reader.join()

    def _signal(self, force: bool) -> None:
        assert self._process is not None
        with suppress(OSError):
            if os.name == "posix":
                os.killpg(self._process.pid, signal.SIGKILL if force else signal.SIGTERM)
            else:
                self._process.kill()

    def _read(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout is not None
        listener = threading.Thread(target=self._listen, args=[process.stderr], daemon=True)
        listener.start()
        with process:
            for line in process.stdout:
                with suppress(ValueError):  # compilers print too
                    if isinstance(event := json.loads(line), dict):
                        self.events.append(event)
            process.wait()
            self._signal(force=True)  # whatever it left behind
            listener.join()
        if self._cancelled:
            self.status = "cancelled"
        else:
            self.error = self._fault(process.returncode)
            self.status = "crashed" if self.error else "done"

    def _listen(self, errors: IO[bytes]) -> None:
        for line in errors:
            self._notes.append(line.decode(errors="replace").rstrip()[:500])

    def _fault(self, code: int) -> str:
        """A claim that does not hold is a result, though the child's exit status is then 1."""
        last = self.events[-1] if self.events else {}
        if last.get("event") == "error":
            return f"{last['message']}\n{last['traceback']}".strip()
        if code == 0 or last.get("event") == "done":
            return ""
        if reasons := [row["reason"] for row in self.events if row.get("status") == "failed"]:
            self._notes.extend(reasons)
        how = f"was ended by signal {-code}" if code < 0 else f"ended with status {code}"
        return "\n".join([f"The process {how}.", *self._notes])


class LabRuns:
    """The latest runs, oldest first. They last as long as the lab does."""

    def __init__(self) -> None:
        self._runs: dict[str, LabRun] = {}
        self._numbers = count(1)
        self._lock = threading.Lock()

    def all(self) -> list[LabRun]:
        return list(self._runs.values())

    def get(self, id: str) -> LabRun:
        if run := self._runs.get(id):
            return run
        raise ApiError(404, f"There is no such run. The lab keeps its last {MOST_KEPT}.")

    def start(self, order: Order, arguments: Sequence[str]) -> LabRun:
        with self._lock:
            kinds = [run.order["kind"] for run in self.all() if run.status == "running"]
            if kinds and "bench" in (order["kind"], *kinds):
                raise ApiError(
                    409, "A benchmark needs the machine to itself. Wait, or cancel a run."
                )
            if len(kinds) >= MOST_RUNNING:
                raise ApiError(409, f"{MOST_RUNNING} runs are going already. Wait, or cancel one.")
            run = LabRun(next(self._numbers), order)
            run.start(arguments)
            return self._keep(run)

    def add(self, order: Order, events: Iterable[dict[str, Any]]) -> LabRun:
        """Results that were made elsewhere."""
        with self._lock:
            return self._keep(LabRun(next(self._numbers), order, events))

    def close(self) -> None:
        for run in self.all():
            run.cancel()

    def _keep(self, new: LabRun) -> LabRun:
        """Lessons and results have room of their own, so neither pushes the other out."""
        is_lesson = new.order["kind"] == "lesson"
        alike = [run for run in self.all() if (run.order["kind"] == "lesson") == is_lesson]
        if len(alike) >= MOST_KEPT:
            del self._runs[next(run.id for run in alike if run.status != "running")]
        self._runs[new.id] = new
        return new
