"""The `backend` and `budget` fixtures, and the `--backend` option."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import jax
import pytest

from nnjax import telemetry
from nnjax.errors import BackendError
from nnjax.runtime import BACKENDS, select_backend


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--backend",
        action="append",
        choices=BACKENDS,
        help="Run on this backend, and fail if it is absent. May be repeated. "
        "By default every backend is tried, and an absent one is skipped.",
    )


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
