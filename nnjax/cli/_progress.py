"""A job's progress on standard error: a live bar on a terminal, a line now and then in a log."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from nnjax._printable import printable
from nnjax.recipes.job import Watcher

_LOG_SECONDS = 2


class ProgressDisplay(Watcher):
    """Shows one stage at a time, while it is open."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bar = Progress(
            SpinnerColumn("line"),
            TextColumn("{task.description}"),
            BarColumn(bar_width=16),
            TextColumn("{task.fields[status]}"),
            console=self._console,
            transient=True,
            refresh_per_second=5,
            disable=not self._console.is_interactive,
        )
        self.stage("starting")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def say(self, message: str) -> None:
        self._console.print(printable(message), soft_wrap=True)

    def stage(self, name: str, total: int | None = None, done: int = 0) -> None:
        for task in self._bar.task_ids:
            self._bar.remove_task(task)
        self._task = self._bar.add_task(name, total=total, completed=done, status="")
        self._name = name
        self._total = total or 0
        self._first = done
        self._started = time.monotonic()
        self._next_line = self._started + (0 if name == "training" else _LOG_SECONDS)

    def advance(self, done: int, detail: str = "") -> None:
        now = time.monotonic()
        left = round((now - self._started) * (self._total - done) / max(done - self._first, 1))
        clock = f"{left // 3600}:{left // 60 % 60:02}" if left >= 3600 else f"{left // 60}"
        parts = (f"{done:,}/{self._total:,}", detail, f"{clock}:{left % 60:02} left")
        status = "  ".join(filter(None, parts))
        self._bar.update(self._task, completed=done, status=status)
        if self._bar.disable and now >= self._next_line:
            self.say(f"{self._name} {status}")
            self._next_line = now + max(_LOG_SECONDS, min((now - self._started) / 10, 60))
