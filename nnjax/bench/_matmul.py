"""The matmul suite: square float32 products, from too small for a GPU to large enough."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from nnjax import ops, runtime
from nnjax.bench._harness import QUICK, TORCH_DEVICES, Contestant, Pace, attempt, contest
from nnjax.bench.plan import BenchPlan
from nnjax.bench.row_format import Row
from nnjax.runtime import Backend

CASES = tuple(str(2**power) for power in range(5, 13))
QUICK_CASES = CASES[:6]
_PACE, _SAMPLED = Pace(5, 0.1), 256
_TOLERANCE = 1e-2  # by default a GPU rounds the factors to 11 bits
_Product = Callable[[], Any]


def run(plan: BenchPlan, backend: Backend, cases: Sequence[str]) -> Iterator[list[Row]]:
    """Each size with its factors already on the backend, and again with the journey both ways."""
    backend = runtime.select_backend(backend, 1)
    for size in map(int, cases):
        a, b = np.random.default_rng(size).standard_normal((2, size, size), np.float32)
        enter = partial(_enter, a, b)
        ours = {name: enter(product) for name, product in _ours(a, b, backend).items()}
        peers: dict[str, Contestant | str] = {}
        if backend.name == "cpu":
            peers["NumPy"] = enter(partial(np.matmul, a, b))
        theirs = attempt(partial(_pytorch, a, b, TORCH_DEVICES[backend.name]), "torch")
        peers["PyTorch"] = theirs if isinstance(theirs, str) else enter(theirs)
        rows = contest(str(size), backend.name, ours, peers, QUICK if plan.quick else _PACE)
        for row in rows:
            row.size = size
            row.note = f"{2 * size**3 / row.seconds / 1e9:,.1f} GFLOP/s" if row.seconds else ""
        yield rows


def _ours(a: NDArray, b: NDArray, backend: Backend) -> dict[str, _Product]:
    product = jax.jit(ops.linear)
    resident = jax.block_until_ready(jax.device_put((a, b), backend.replicated))

    def there_and_back() -> NDArray:
        with runtime.batch(backend) as boundary:
            fetched = boundary.fetch(product(*boundary.put((a, b))))
        return fetched.value

    return {
        "nnjax": lambda: product(*resident).block_until_ready(),
        "nnjax with transfers": there_and_back,
    }


def _pytorch(a: NDArray, b: NDArray, device: str) -> _Product:
    import torch

    torch.set_float32_matmul_precision("highest" if device == "cpu" else "high")  # as JAX does
    left, right = (torch.from_numpy(x).to(device) for x in (a, b))
    wait = getattr(torch, device).synchronize

    def product() -> Any:
        result = left @ right
        wait()
        return result

    return product


def _enter(a: NDArray, b: NDArray, product: _Product) -> Contestant:
    def error() -> float:
        rows, columns = np.random.default_rng(0).integers(len(a), size=(2, _SAMPLED))
        exact = np.einsum("ij,ji->i", a[rows], b[:, columns], dtype=np.float64)
        result = product()
        found = np.asarray(result.cpu() if hasattr(result, "cpu") else result)[rows, columns]
        return float(np.abs(found - exact).max() / np.abs(exact).max())

    return Contestant(product, "us", error=error, tolerance=_TOLERANCE)
