"""What a lesson shows in words: its results, its claims, and what crossed the boundary."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from textwrap import shorten
from typing import Any

from nnjax.errors import ClaimError, TelemetryError


def claim(holds: Any, statement: str) -> None:
    """Print a statement if it holds, and raise `ClaimError` if not, even under `python -O`.

    >>> claim(0.97 > 0.5, "The model beats a coin.")
    Holds: The model beats a coin.
    """
    if not holds:
        raise ClaimError(f"This claim does not hold: {statement}")
    print(f"Holds: {statement}")


def table(title: str, values: Mapping[str, float], spec: str = ".3f") -> None:
    """Print named numbers in a format.

    >>> table("Accuracy", {"a coin": 0.5, "the model": 0.97}, ".0%")
    Accuracy
      a coin     50%
      the model  97%
    """
    cells = {name: format(value, spec) for name, value in values.items()}
    left, right = max(map(len, cells)), max(map(len, cells.values()))
    print(title, *(f"  {name:<{left}}  {cell:>{right}}" for name, cell in cells.items()), sep="\n")


@contextmanager
def watch(what: str) -> Iterator[None]:
    """Record a block, print what crossed and which lines read, and claim that none was implicit.

    On a jax that telemetry cannot observe, it says so and claims nothing.
    """
    from nnjax import telemetry  # the index of lessons needs no JAX
    from nnjax.telemetry._counts import format_bytes
    from nnjax.telemetry._report import by_line

    try:
        telemetry.self_test()
        unseen = ""
    except TelemetryError as error:
        unseen = str(error)
    if unseen:
        yield
        print(f"{what}: transfers were not measured. {unseen}")
        return
    with telemetry.record() as seen:
        yield
    print(
        f"{what}: uploads {seen.uploads:,} ({format_bytes(seen.upload_bytes)}), "
        f"readbacks {seen.readbacks:,} ({format_bytes(seen.readback_bytes)}), "
        f"compilations {seen.compiles:,}"
    )
    reads = seen.of("readback")
    for source in dict.fromkeys(event.source for event in reads):
        own = [event for event in reads if event.source == source]
        size, code = format_bytes(sum(event.bytes for event in own)), source.code or str(source)
        print(f"  {len(own):,} ({size}) read by: {shorten(code, 70, placeholder=' ...')}")
    if seen.implicit:
        print(by_line(event for event in seen.events if event.implicit))
    claim(not seen.implicit, "No transfer was implicit.")
