"""Each operation's chosen implementation, on the default device, against the float64 reference."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from nnjax import ops
from nnjax._conformance import TOLERANCES, error, ordinary_cases


@dataclass(frozen=True)
class Check:
    """`error` is the worst of the result and the gradients, each relative to its largest entry."""

    op: str
    kernel: str
    status: str  # ok or failed
    error: float | None = None
    reason: str = ""


def check_ops() -> Iterator[Check]:
    """One check for each operation that has a fast implementation."""
    for case in ordinary_cases():
        kernel = "auto"
        try:
            call = partial(case.forward, "auto", case.arrays)
            kernel = ops.explain(call, *case.inputs("float32"))[0].implementation
            worst = error(case, "auto")
        except Exception as fault:  # a backend may lack anything, and that is the finding
            first_line = str(fault).partition("\n")[0]
            yield Check(case.op, kernel, "failed", reason=f"{type(fault).__name__}: {first_line}")
            continue
        if math.isfinite(worst):
            yield Check(case.op, kernel, "ok" if worst < TOLERANCES["float32"] else "failed", worst)
        else:
            yield Check(case.op, kernel, "failed", reason="a result is not finite")
