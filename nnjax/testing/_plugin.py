"""The `backend` and `budget` fixtures, and the options `--backend` and `--nnjax-check`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax
import pytest

from nnjax import telemetry
from nnjax.errors import BackendError
from nnjax.runtime import BACKENDS, select_backend

_FINDINGS = "nnjax_check"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--backend",
        action="append",
        choices=BACKENDS,
        help="Run on this backend, and fail if it is absent. May be repeated. "
        "By default every backend is tried, and an absent one is skipped.",
    )
    parser.addoption(
        "--nnjax-check",
        action="store_true",
        help="Diagnose each test's JAX code, as `nnjax check` does, and list the findings.",
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Iterator[None]:
    if not item.config.getoption("nnjax_check"):
        return (yield)
    with telemetry.check() as diagnosis:
        try:
            return (yield)
        finally:  # a report's properties come back from parallel workers too
            text = str(diagnosis) if diagnosis.findings else ""
            item.user_properties.append((_FINDINGS, text))


def pytest_terminal_summary(terminalreporter: Any) -> None:
    if not terminalreporter.config.getoption("nnjax_check"):
        return
    checked = {
        report.nodeid: text
        for reports in terminalreporter.stats.values()
        for report in reports
        for name, text in getattr(report, "user_properties", ())
        if name == _FINDINGS
    }
    found = {test: text for test, text in checked.items() if text}
    terminalreporter.section("nnjax check")
    for test, text in found.items():
        terminalreporter.write_line(f"{test}: {text}\n")
    terminalreporter.write_line(f"{len(found)} of the {len(checked)} tests checked have findings.")


def pytest_sessionstart(session: pytest.Session) -> None:
    for name in session.config.getoption("backend") or ():
        try:
            select_backend(name)
        except BackendError as error:
            raise pytest.UsageError(str(error)) from None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "backend" in metafunc.fixturenames:
        names = metafunc.config.getoption("backend") or BACKENDS
        metafunc.parametrize("backend", list(dict.fromkeys(names)), indirect=True)


@pytest.fixture
def backend(request: pytest.FixtureRequest) -> Iterator[str]:
    """Each backend's name in turn, with its first device as JAX's default.

    Matrix products run at full precision, so that one tolerance serves every backend. On an
    accelerator that holds for the threads and the processes that a test starts, too.
    """
    try:
        device = select_backend(request.param).devices[0]
    except BackendError as error:
        pytest.skip(str(error).partition("\n")[0])
    everywhere = nullcontext() if request.param == "cpu" else full_precision()
    with jax.default_device(device), jax.default_matmul_precision("highest"), everywhere:
        yield request.param


@contextmanager
def full_precision() -> Iterator[None]:
    """JAX's own context holds only in its thread, so a server would still multiply in TF32."""
    before = jax.config.values["jax_default_matmul_precision"]
    jax.config.update("jax_default_matmul_precision", "highest")
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("JAX_DEFAULT_MATMUL_PRECISION", "highest")
            yield
    finally:
        jax.config.update("jax_default_matmul_precision", before)


@pytest.fixture
def budget() -> Callable[..., AbstractContextManager[telemetry.Recording]]:
    """`nnjax.telemetry.budget`, as in `with budget(readbacks=0, compiles=0): ...`."""
    return telemetry.budget
