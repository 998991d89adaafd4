"""The child process of the kernels suite: it checks one case, or times one workload."""

import importlib.util
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from nnjax import ops
from nnjax._conformance import CASES, TOLERANCES, error
from nnjax.bench._harness import QUICK, count, race, verdict
from nnjax.bench._workers import Message, serve
from nnjax.bench._workloads import Workload, workloads
from nnjax.errors import BackendError
from nnjax.ops.catalog import variants
from nnjax.runtime import select_backend
from pallas_kernels.target import current_target

_TF32_TOLERANCE = 1e-2  # timed float32 products run at the default precision, with 11 bits


def check(case: int, implementation: str, dtype: str) -> Message:
    """One case of the conformance suite."""
    worst = error(CASES[case], implementation, dtype)
    return verdict(worst, TOLERANCES[dtype])


def ceilings() -> Message:
    """Bytes a second of a copy, and each dtype's operations a second in a square product."""
    entries, side = (2**28, 8192) if current_target().is_gpu else (2**24, 512)
    calls = {"copy": partial(jax.jit(jnp.negative), jnp.zeros(entries))}
    for dtype in ("bfloat16", "float32"):
        square = jax.random.normal(jax.random.key(0), (side, side), dtype)
        calls[dtype] = partial(jax.jit(jnp.matmul), square, square)
    times = _race({name: (call, jax.block_until_ready) for name, call in calls.items()})
    amounts = {"copy": 2 * 4 * entries, "bfloat16": 2 * side**3, "float32": 2 * side**3}
    rates = {name: amount / (1e-6 * times[name]["value"]) for name, amount in amounts.items()}
    return {"status": "ok", "rates": rates}


def measure(index: int, names: Sequence[str]) -> Message:
    """Check each tiling of each implementation on a workload, then race those that are right."""
    workload = workloads(small=not current_target().is_gpu)[index]
    case, dtype = workload.case, workload.dtype
    arrays, dy, inputs = _data(workload)
    work = ops.explain(partial(case.forward, "xla"), arrays, *inputs)[0].work

    def program(name: str) -> Any:
        if workload.forward_only:
            return jax.jit(lambda arrays, _, *inputs: (case.forward(name, arrays, *inputs),))
        return jax.jit(partial(case.both_ways, name))

    def compiled(name: str) -> tuple[Any, float]:
        started = time.perf_counter()
        return program(name).lower(arrays, dy, *inputs).compile(), time.perf_counter() - started

    contestants = [each for name in names for each in variants(name, work, current_target())]
    calls: dict[str, tuple[Any, Any]] = {}
    with ThreadPoolExecutor() as pool:
        programs = {name: pool.submit(compiled, name) for name in contestants}
        # float64 on the host would take hours at this size. XLA has just passed against it.
        with jax.default_matmul_precision("highest"):
            expected = program("xla")(arrays, dy, *(x.astype(jnp.float32) for x in inputs))
    tolerance = _TF32_TOLERANCE if dtype == "float32" and workload.flops else TOLERANCES[dtype]

    def enter(name: str) -> Message:
        function, seconds = programs[name].result()
        call = partial(function, arrays, dy, *inputs)
        found = verdict(float(_distance(call(), expected)), tolerance)
        if found["status"] == "ok":
            calls[name] = call, jax.block_until_ready
        return found | {"compile_seconds": seconds}

    def enter_pytorch() -> Message:
        if not importlib.util.find_spec("torch"):
            return {"status": "skipped", "reason": "PyTorch is not installed"}
        if case.options.keys() & {"segment_ids", "mask_fn", "window"}:
            return {"status": "skipped", "reason": "its fused attention takes no such mask"}
        from nnjax.bench import _torch_kernels as peer

        call = peer.prepare(case.op, inputs, case.options | arrays, dy)
        tensors = call()
        peer.wait(tensors)
        theirs = [jnp.from_dlpack(tensor.contiguous()) for tensor in tensors]
        calls["PyTorch"] = call, peer.wait
        return {"status": "ok", "error": float(_distance(theirs, expected))}

    results = {name: _attempt(enter, name) for name in contestants}
    results["PyTorch"] = _attempt(enter_pytorch)
    if results["PyTorch"]["status"] == "failed":  # such as a build without this GPU; not our fault
        results["PyTorch"]["status"] = "skipped"
    for name, timing in _race(calls).items():
        results[name] |= timing
    once = {name: partial(_burst, 1, *pair) for name, pair in calls.items() if name != "PyTorch"}
    for name, counters in count(once).items():
        results[name]["counters"] = counters
    if "PyTorch" in calls:
        sys.modules["nnjax.bench._torch_kernels"].release()
    failed = any(result["status"] == "failed" for result in results.values())
    return {"status": "failed" if failed else "ok", "work": asdict(work), "results": results}


def _data(workload: Workload) -> tuple[dict[str, Any], jax.Array | None, list[jax.Array]]:
    case = workload.case
    keys = jax.random.split(jax.random.key(0), len(case.shapes) + 1)
    normal = map(jax.random.normal, keys[1:], case.shapes)
    arrays = jax.device_put(case.arrays)
    inputs = [x.astype(workload.dtype) for x in case.adjust(*normal)]
    y = jax.eval_shape(partial(case.forward, "xla"), arrays, *inputs)
    return (
        arrays,
        None if workload.forward_only else jax.random.normal(keys[0], y.shape, y.dtype),
        inputs,
    )


@jax.jit
def _distance(ours: Sequence[jax.Array], exact: Sequence[jax.Array]) -> jax.Array:
    pairs = zip(ours, exact, strict=True)
    # XLA's maximum may drop a NaN.
    gaps = [jnp.nan_to_num(jnp.abs(a - b), nan=jnp.inf).max() / jnp.abs(b).max() for a, b in pairs]
    return jnp.stack(gaps).max()


def _race(calls: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]) -> dict[str, Message]:
    """Microseconds for each (start, wait). A GPU gets ten calls to a wait, as in a model."""
    size = 10 if current_target().is_gpu else 1
    timings = race({name: partial(_burst, size, *pair) for name, pair in calls.items()}, QUICK)
    return {
        name: timing.fields("us", size) | {"seconds": timing.median / size}
        for name, timing in timings.items()
    }


def _burst(size: int, start: Callable[[], Any], wait: Callable[[Any], Any]) -> None:
    for _ in range(size - 1):
        start()
    wait(start())


def _attempt(function: Callable[..., Message], *arguments: Any, **options: Any) -> Message:
    try:
        return function(*arguments, **options)
    except BackendError as refusal:
        return {
            "status": "skipped",
            "reason": str(refusal).partition(": ")[2].rpartition(". Use")[0],
        }
    except Exception as fault:  # a compiler or a driver may raise anything, and that is the finding
        return {"status": "failed", "reason": " ".join(repr(fault).split())[:300]}


if __name__ == "__main__":
    if sys.argv[1] == "cpu":
        jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_default_device", select_backend(sys.argv[1]).devices[0])
    _TASKS: dict[str, Any] = {"check": check, "ceilings": ceilings, "measure": measure}
    serve(lambda task, **options: _attempt(_TASKS[task], **options))
