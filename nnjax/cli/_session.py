"""What the commands that open a session share."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Option

from nnjax._cores import choose_tiles
from nnjax.cli._output import note

if TYPE_CHECKING:
    from nnjax.runtime import Backend

WeightsOption = Annotated[
    str, Option(metavar="NAME", help="f32, bf16 or int8. Narrower weights are read faster.")
]
TilesOption = Annotated[
    int | None, Option(metavar="N", help="CPU threads that share a layer.  [default: the cores]")
]
TemperatureOption = Annotated[float, Option(metavar="T", help="0 takes the best token.")]
TopKOption = Annotated[int, Option(metavar="K", help="Keep the K best tokens; 0 keeps all.")]
TopPOption = Annotated[
    float, Option(metavar="P", help="Keep the fewest best tokens that reach probability P.")
]
MinPOption = Annotated[
    float, Option(metavar="P", help="Keep the tokens at least P times as likely as the best.")
]
PenaltyOption = Annotated[
    float, Option(metavar="X", help="Above 1, a token that was seen is less likely.")
]
Session = TypeVar("Session")


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def open_session(
    kind: Callable[..., Session], source: Any, backend: "Backend", weights: str, tiles: int | None
) -> Session:
    """A session, with a word on standard error if the native kernels must be built or cannot be."""
    log, notes = logging.getLogger("nnjax.native"), _Notes()
    log.setLevel(logging.INFO)
    log.addHandler(notes)
    try:
        return kind(source, backend, weights, tiles=choose_tiles() if tiles is None else tiles)
    finally:
        log.removeHandler(notes)
