"""Named arrays whose rows belong together."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnjax.errors import InputError


def as_columns(columns: dict[str, Any]) -> tuple[dict[str, NDArray], int]:
    """The arrays, and how many rows each has."""
    arrays = {name: np.asarray(x) for name, x in columns.items()}
    if len(counts := {x.shape[:1] for x in arrays.values()}) != 1 or () in counts:
        shapes = {name: list(x.shape) for name, x in arrays.items()}
        raise InputError(f"Each array needs a first axis of the same length; got {shapes}.")
    return arrays, counts.pop()[0]
