"""A figure's frame: its style, and where it goes."""

import base64
import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nnjax._extras import require
from nnjax.course._context import context

# Seven of Okabe and Ito's colours, which colour-blind readers can tell apart, and three more.
COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00"),
    *("#56b4e9", "#000000", "#8c510a", "#999999", "#7b3294"),
)
_STYLE = {
    "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "legend.frameon": False,
}


@contextmanager
def figure(title: str, columns: int = 1, *, height: float = 3.0) -> Iterator[Any]:
    """A figure that a notebook and the lab show, and `nnjax lesson run` saves.

    Args:
        title: it names the file too.
        columns: how many plots lie side by side.
        height: in inches.

    Yields:
        Matplotlib axes: one, or a row of them.

    >>> with figure("Squares") as axes:
    ...     lines = axes.plot([0, 1, 4, 9])
    Figure: runs/lessons/squares.png
    """
    with require("matplotlib", "course", "A figure").rc_context(_STYLE):
        from matplotlib.figure import Figure

        frame = Figure((min(3.5 + 2.5 * columns, 10), height), dpi=100, layout="constrained")
        frame.suptitle(title, fontweight="bold")
        yield frame.subplots(1, columns)
        png = _small_png(frame)
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        display = sys.modules["IPython"].display
        display.display({"image/png": png, "text/plain": title}, raw=True)
        return
    if emit := context().emit:
        emit("figure", title=title, png=base64.b64encode(png).decode())
    if folder := context().figures:
        path = folder / ("-".join(re.findall(r"\w+", title.lower())) + ".png")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(png)
        print(f"Figure: {path}")


def _small_png(frame: Any) -> bytes:
    """With a palette it takes a third of the room, and the notebooks hold every figure."""
    from PIL import Image

    full, small = io.BytesIO(), io.BytesIO()
    frame.savefig(full, format="png")
    image = Image.open(full).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
    image.save(small, "png", optimize=True)
    return small.getvalue()
