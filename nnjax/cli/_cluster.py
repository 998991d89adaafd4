"""A command as one of several processes."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from nnjax.errors import BackendError, InputError

_PARTING_SECONDS = 5


@contextmanager
def joined(coordinator: str | None, processes: int | None, process: int | None) -> Iterator[None]:
    """Join the other processes, if the flags name any."""
    if (coordinator, processes, process) == (None, None, None):
        yield
        return
    if coordinator is None or processes is None or process is None:
        raise InputError("--coordinator, --processes and --process go together; give all three.")
    import jax

    from nnjax.runtime import join

    join(coordinator, processes=processes, process=process)
    _keep_output_clean()
    try:
        yield
    except BaseException as error:
        # At exit JAX waits minutes for the others, which may be waiting for this process.
        timer = threading.Timer(_PARTING_SECONDS, os._exit, [1])
        timer.daemon = True
        timer.start()
        if isinstance(error, jax.errors.JaxRuntimeError | ValueError) and "Gloo" in str(error):
            raise BackendError(
                "Another process has left the run. Start them all again, with --resume."
            ) from None
        raise


def _keep_output_clean() -> None:
    """Gloo announces each connection on standard output, which is for results."""
    sys.stdout.flush()
    sys.stdout = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)  # noqa: SIM115
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
