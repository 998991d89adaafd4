"""`nnjax check`."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from nnjax._checks import check_number
from nnjax._paths import local_path
from nnjax.cli._output import note, show_json
from nnjax.cli._script import (
    Stopped,
    exit_status,
    once_jax_is_imported,
    run_program,
    wait_for_threads,
)
from nnjax.errors import InputError, TelemetryError

if TYPE_CHECKING:
    from nnjax.telemetry import Diagnosis

# Everything after the program's name is the program's.
SETTINGS = {"allow_interspersed_args": False}
FINDINGS_STATUS = 3
_WARNINGS = 3  # a second apart, to a program that catches what stops it


def check(
    program: Annotated[
        list[str], Argument(metavar="SCRIPT [ARGS]...", help="A Python file, and its arguments.")
    ],
    module: Annotated[bool, Option("-m", "--module", help="SCRIPT is a module's name.")] = False,
    seconds: Annotated[
        float | None, Option(metavar="X", help="Stop the program after this long, and report.")
    ] = None,
    nans: Annotated[
        bool, Option("--nans", help="Find the first NaN or infinity. This reads every result.")
    ] = False,
    own: Annotated[
        list[str] | None,
        Option(metavar="PACKAGE", help="An installed package whose lines are yours; repeatable."),
    ] = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a page with a timeline.")
    ] = None,
    json: Annotated[
        bool, Option("--json", help="Print one JSON object. The program's output goes to stderr.")
    ] = False,
) -> None:
    """Run any JAX program unchanged, and list what is worth mending. The status is then 3."""
    target, *arguments = program
    if seconds is not None:
        check_number("seconds", seconds, above=0, at_most=10**7)
    page = html and _checked_page(html)
    if not (module or os.path.isfile(target)):
        raise InputError(f"{target} is no file. Name a Python file, or a module after -m.")
    if target.lower().endswith(".ipynb"):
        raise InputError("In a notebook, use %load_ext nnjax.telemetry and then %%nnjax_check.")
    packages = list(own or ())
    if module:
        packages.append(target.partition(".")[0])
    run = _CheckedProgram(nans, packages, page, json)
    with once_jax_is_imported(run.start):
        try:
            with _time_limit(seconds, run):
                try:
                    run_program(target, module, arguments)
                except BaseException as error:
                    if run.stopped:  # JAX turns `Stopped` into an error of its own, at times
                        raise Stopped from None
                    run.status = exit_status(error)
                wait_for_threads()
        except (Stopped, KeyboardInterrupt):
            pass
    status = run.finish()
    if run.stopped:  # its threads may be endless too
        _leave(status)
    raise Exit(status)


class _CheckedProgram:
    def __init__(self, nans: bool, own: list[str], page: Path | None, as_json: bool) -> None:
        self.status, self.stopped = 0, False
        self._options: dict[str, Any] = {"nans": nans, "own": own}
        self._page = page
        self._as_json = as_json
        self._scope = ExitStack()
        self._diagnosis: Diagnosis | TelemetryError | None = None
        # The program may close or replace its own.
        self._output = os.fdopen(
            os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace"
        )
        if as_json:
            os.dup2(2, 1)

    def start(self) -> None:
        from nnjax.telemetry.scopes import check_unverified

        try:
            self._diagnosis = self._scope.enter_context(check_unverified(**self._options))
        except TelemetryError as error:
            self._diagnosis = error
            note(f"warning: {error} The program runs unobserved.")

    def finish(self) -> int:
        """Report, and give the exit status."""
        self._scope.close()
        _flush()
        try:
            diagnosis = self._verified()
        except TelemetryError as error:
            note(f"error: {error}")
            return self.status or 1
        if self._as_json:
            ending = {"status": self.status, "stopped": self.stopped}
            show_json(json.loads(diagnosis.to_json()) | ending, self._output)
        else:
            stopped = "The program was stopped by --seconds. " if self.stopped else ""
            print(f"\nnnjax check: {stopped}{diagnosis}", file=self._output, flush=True)
        if self._page:
            _write(self._page, diagnosis.to_html())
            note(f"The page is in {self._page}")
        return self.status or (FINDINGS_STATUS if diagnosis.findings else 0)

    def _verified(self) -> "Diagnosis":
        """The self-test starts a backend, so it waits until the program has chosen its own."""
        if self._diagnosis is None:
            raise TelemetryError("The program did not import JAX, so nothing was checked.")
        if isinstance(self._diagnosis, TelemetryError):
            raise self._diagnosis
        from nnjax.telemetry import self_test

        self_test()
        return self._diagnosis


@contextmanager
def _time_limit(seconds: float | None, run: _CheckedProgram) -> Iterator[None]:
    if seconds is None:
        yield
        return
    warnings = iter(range(_WARNINGS))

    def stop(*_: object) -> None:
        run.stopped = True
        if next(warnings, None) is not None:
            raise Stopped
        signal.setitimer(signal.ITIMER_REAL, 0)
        _leave(run.finish())

    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _checked_page(path: Path) -> Path:
    """Before the program runs, which may take long and change the folder."""
    path = local_path(path).absolute()
    if path.suffix.lower() not in (".html", ".htm"):  # such as the script, after a bare --html
        raise InputError(f"--html takes the page to write, such as report.html; got {path.name}.")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}. Choose another --html.")
    return path


def _write(path: Path, page: str) -> None:
    try:
        path.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --html.") from None


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        if not getattr(stream, "closed", False):
            stream.flush()


def _leave(status: int) -> None:
    _flush()
    os._exit(status)
