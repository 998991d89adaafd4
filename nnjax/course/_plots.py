"""The pictures that several lessons draw. Each takes Matplotlib axes and data on the host."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nnjax.course._figures import COLOURS
from nnjax.course._sketch import Sketch


def plot_curves(
    axes: Any,
    curves: Mapping[str, Any],
    *,
    levels: Mapping[str, float] | None = None,
    **labels: Any,
) -> None:
    """Each curve is a run's `history`, or a value for each step. `levels` are dashed baselines.

    `labels` go to `axes.set`, here and in the other plots.
    """
    for name, curve in curves.items():
        if isinstance(curve[0], dict):
            axes.plot([row["step"] for row in curve], [row["loss"] for row in curve], label=name)
        else:
            axes.plot(curve, label=name)
    for n, (name, level) in enumerate((levels or {}).items(), len(curves)):
        axes.axhline(level, linestyle="--", color=f"C{n}", label=name)
    axes.set(**{"xlabel": "step", "ylabel": "training loss"} | labels)
    axes.legend()


def plot_bars(axes: Any, values: Mapping[str, float], spec: str = ".2f", **labels: Any) -> None:
    """A bar for each name, from the top, with its value in the format `spec`."""
    bars = axes.barh(range(len(values)), list(values.values()), tick_label=list(values))
    axes.bar_label(bars, [format(value, spec) for value in values.values()], padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.spines["bottom"].set_visible(False)
    axes.set(**{"xticks": []} | labels)


def plot_boundary(
    axes: Any, scores: Callable[[Any], ArrayLike], points: Mapping[str, Any], **labels: Any
) -> None:
    """Colour the plane by the best of `scores(rows)`, under points `x` [n, 2] of classes `y`."""
    side = np.linspace(-1.1, 1.1, 120, dtype=np.float32) * np.abs(points["x"]).max()
    grid = np.stack(np.meshgrid(side, side), axis=-1)
    found = np.asarray(scores(grid.reshape(-1, 2))).reshape(len(side), len(side), -1)
    if isinstance(axes, Sketch):
        axes.boundary(found, side[-1], points, labels.get("title", ""))
        return
    for n in range(found.shape[-1]):
        lead = found[..., n] - np.delete(found, n, axis=-1).max(axis=-1)
        axes.contourf(side, side, lead, [0, np.inf], colors=[COLOURS[n]], alpha=0.25)
    axes.scatter(*points["x"].T, c=[COLOURS[n] for n in points["y"]], s=6, linewidths=0)
    axes.set(**{"aspect": "equal", "xticks": [], "yticks": []} | labels)
    axes.spines[:].set_visible(False)


def plot_images(axes: Any, rows: Mapping[str, ArrayLike], **labels: Any) -> None:
    """Named rows of equally many grey images [n, height, width], from 0, white, to 1, black."""
    if isinstance(axes, Sketch):
        axes.images(rows, labels.get("title", ""))
        return
    images = np.stack([np.asarray(row, float) for row in rows.values()])
    edged = np.pad(images, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=np.nan)
    sheet, height = np.block([list(row) for row in edged]), edged.shape[2]
    axes.set_facecolor("#cfe3f0")
    axes.imshow(sheet[:-1, :-1], cmap="gray_r", vmin=0, vmax=1, interpolation="nearest")
    axes.set_yticks(height * (np.arange(len(rows)) + 0.5) - 1, list(rows))
    axes.set(**{"xticks": []} | labels)
    axes.spines[:].set_visible(False)


def plot_matrix(
    axes: Any,
    matrix: ArrayLike,
    rows: Sequence[str] = (),
    columns: Sequence[str] = (),
    spec: str | None = None,
    **labels: Any,
) -> None:
    """A heat map, darker where larger. With the format `spec`, each cell shows its number."""
    matrix = np.asarray(matrix)
    if isinstance(axes, Sketch):
        axes.matrix(matrix, rows, columns, labels.get("title", ""))
        return
    image = axes.imshow(matrix, cmap="Blues", aspect="auto", interpolation="nearest")
    slant = {"rotation": 40, "ha": "right"} if any(len(name) > 4 for name in columns) else {}
    axes.set_xticks(range(len(columns)), columns, **slant)
    axes.set_yticks(range(len(rows)), rows)
    if spec is not None:
        for (row, column), value in np.ndenumerate(matrix):
            ink = "white" if image.norm(value) > 0.6 else "black"
            axes.text(column, row, format(value, spec), ha="center", va="center", color=ink)
    axes.set(**labels)
    axes.spines[:].set_visible(False)
