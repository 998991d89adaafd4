"""The kernels of training. `source/training.cc` says what each operand and result is."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from nnjax._cores import choose_threads
from nnjax.native.loading import Library, given

# These repeat the C++ source.
NORM_BLOCK = 32
FLASH_TILE = 64
LARGEST_FLASH_HEAD = 256
MASK_STEPS = (
    *("constant", "of_query", "of_key", "add", "sub", "mul", "min", "max"),
    *("and", "or", "xor", "eq", "lt", "select"),
)
LONGEST_MASK = 128

Shape = tuple[int, ...] | None  # of a result, or None for one that is not wanted


class TrainingKernels(Library):
    kind = "training"
    kernels = (
        *("product", "split_heads", "join_heads", "norm_forward", "norm_backward"),
        *("flash_forward", "flash_backward", "cross_entropy_forward", "cross_entropy_backward"),
    )

    def run(
        self,
        kernel: str,
        operands: Sequence[Any],
        shapes: Sequence[Shape],
        in_place: bool = False,
        **settings: Any,
    ) -> tuple[Any, ...]:
        """The results. If `in_place`, the first takes the first operand's memory."""
        results = [
            jax.ShapeDtypeStruct((0,) if shape is None else shape, np.float32) for shape in shapes
        ]
        settings["tiles"] = choose_threads()
        settings |= {name: np.int64(x) for name, x in settings.items() if type(x) is int}
        settings |= {name: np.float32(x) for name, x in settings.items() if type(x) is float}
        call = self._call(kernel, results, input_output_aliases={0: 0} if in_place else {})
        arrays = call(*map(given, operands), **settings)
        return tuple(None if shape is None else x for shape, x in zip(shapes, arrays, strict=True))


library = TrainingKernels.load
