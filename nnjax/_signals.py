"""Holding signals back until work can stop cleanly.

JAX turns a KeyboardInterrupt that lands inside one of its calls into some other error.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals(*numbers: int) -> Iterator[list[int]]:
    """Note the first of these signals in the yielded list. A second acts as it would have."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    previous = {number: signal.getsignal(number) for number in numbers}

    def put_back() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        received.append(number)
        put_back()

    for number in previous:
        signal.signal(number, note)
    try:
        yield received
    finally:
        put_back()
