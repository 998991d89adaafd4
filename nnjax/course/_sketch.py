"""A picture as plain data, for the lab's page to paint."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Sketch:
    """Stands in for Matplotlib's axes, and keeps what it is given as `panel`."""

    def __init__(self) -> None:
        self.panel: dict[str, Any] = {}

    def boundary(
        self, scores: NDArray, reach: float, points: Mapping[str, Any], title: str
    ) -> None:
        """Each row of the grid is a text with a digit for each cell, from the bottom left."""
        scores = np.nan_to_num(scores[::2, ::2], posinf=1e9, neginf=-1e9)
        second, best = np.moveaxis(np.sort(scores)[..., -2:], -1, 0)
        lead = (9.99 * np.tanh((best - second) / 2)).astype(int)
        self.panel = {
            "kind": "boundary",
            "title": title,
            "classes": _digits(scores.argmax(-1)),
            "leads": _digits(lead),
            "points": _short(points["x"] / reach),
            "labels": np.asarray(points["y"]).tolist(),
        }

    def images(self, rows: Mapping[str, ArrayLike], title: str) -> None:
        named = {name: _short(np.clip(np.asarray(row), 0, 1)) for name, row in rows.items()}
        self.panel = {"kind": "images", "title": title, "rows": named}

    def matrix(
        self, values: NDArray, rows: Sequence[str], columns: Sequence[str], title: str
    ) -> None:
        self.panel = {
            "kind": "matrix",
            "title": title,
            "values": _short(values),
            "rows": list(map(str, rows)),
            "columns": list(map(str, columns)),
        }


def _short(values: ArrayLike) -> list[Any]:
    return np.nan_to_num(np.asarray(values, float), posinf=0, neginf=0).round(3).tolist()


def _digits(grid: NDArray) -> list[str]:
    return ["".join(map(str, row)) for row in grid.tolist()]
