"""`python -m nnjax.doctor._answers BACKEND CHECKPOINT` checks results, and prints a line each."""

import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

import nnjax
from nnjax import telemetry
from nnjax._conformance import decoder
from nnjax.doctor import _numerics
from nnjax.doctor.report import CheckResult
from nnjax.errors import TelemetryError
from nnjax.models import Decoder
from nnjax.runtime import Backend, select_backend
from nnjax.testing import check_model

_SHAPE: dict[str, Any] = {"vocab": 64, "width": 64, "depth": 2, "heads": 2, "context": 32}
# In nats, of a token's log-probability. A GPU rounds the factors of a float32 product to 11 bits.
_TOLERANCES = {"f32": 0.02, "bf16": 0.15, "int8": 0.4}
_MOVES: list[Callable[[jax.Array], object]] = [
    lambda x: jax.device_put(np.ones(3, np.float32)),
    lambda x: x + np.ones(3, np.float32),
    lambda x: jax.device_get(-x),
    lambda x: (-x).tolist(),
]


def findings(backend: Backend, checkpoint: str) -> Iterator[CheckResult]:
    """A check that raises is a finding too, and the others go on."""
    checks: dict[str, Callable[[], str]] = {
        "telemetry's self-test": lambda: f"saw all {len(telemetry.self_test())} planted events",
        "telemetry against the transfer guard's log": partial(_against_the_guard, backend),
        "training with no implicit transfer": partial(_strict_training, backend),
    }
    for weights in _TOLERANCES:
        checks[f"decoding in {weights}"] = partial(_decoding, backend, checkpoint, weights)
    checks["check_model of a Llama"] = partial(_whole_model, Decoder.llama(**_SHAPE, kv_heads=1))
    for name, check in checks.items():
        try:
            yield CheckResult(name, "ok", check())
        except Exception as fault:  # a backend may lack anything, and that is the finding
            too_old = isinstance(fault, TelemetryError) and jax.__version_info__ < (0, 10)
            yield CheckResult(
                name, "skipped" if too_old else "failed", " ".join(str(fault).split())
            )
    for each in _numerics.check_ops():
        detail = each.reason or f"an error of {each.error:.0e}"
        yield CheckResult(f"{each.op} as {each.kernel}", each.status, detail)


def _against_the_guard(backend: Backend) -> str:
    """The guard logs an unhooked JAX. On a CPU it logs no read."""
    x = jax.device_put(np.ones(3, np.float32), backend.replicated)

    def move() -> None:
        for each in _MOVES:
            each(x)

    move()
    with _standard_error() as read_log, jax.transfer_guard("log_explicit"):
        move()
        log = read_log()
    with telemetry.record() as seen:
        move()
    counted = {"host-to-device": seen.uploads, "device-to-host": seen.readbacks}
    logged = {way: len(re.findall(rf"\] {way} transfer", log)) for way in counted}
    if backend.name == "cpu":
        del counted["device-to-host"], logged["device-to-host"]
    if counted != logged or not all(counted.values()):
        raise AssertionError(f"telemetry counted {counted}, and the guard logged {logged}")
    return ", ".join(f"{count} {way}" for way, count in counted.items())


@contextmanager
def _standard_error() -> Iterator[Callable[[], str]]:
    """What C++ writes there."""
    with tempfile.TemporaryFile() as file, open(os.dup(2), "wb") as original:
        os.dup2(file.fileno(), 2)
        try:
            yield lambda: os.pread(file.fileno(), 2**20, 0).decode(errors="replace")
        finally:
            os.dup2(original.fileno(), 2)


def _strict_training(backend: Backend) -> str:
    model = Decoder.gpt2(**_SHAPE)
    params = model.init(jax.random.key(0))
    loss_fn = nnjax.losses.next_token_loss(model)
    batches = nnjax.data.random_windows(np.arange(999) % 7, batch=4, context=model.context)
    with telemetry.record(strict=True):
        run = nnjax.fit(loss_fn, params, optax.adam(1e-2), batches, steps=20, backend=backend)
    first, last = run.history[0]["loss"], run.history[-1]["loss"]
    if not last < first / 2:
        raise AssertionError(f"the loss went from {first:.2f} only to {last:.2f}")
    return f"the loss fell from {first:.2f} to {last:.2f}"


def _decoding(backend: Backend, checkpoint: str, weights: str) -> str:
    """The trained model's greedy tokens, through the cache, against NumPy float64."""
    loaded = nnjax.load(checkpoint)
    session = nnjax.TextSession(loaded, backend, weights)
    prompt = session.tokenizer.encode("The value of")
    found = session.complete(prompt, max_tokens=32, temperature=0, log_probabilities=True)

    def block(n: int) -> Any:
        return jax.tree.map(lambda stack: stack[n], loaded.params["blocks"])

    tokens = np.array([prompt + found.ids[:-1]])
    logits = decoder.logits(loaded.model, loaded.params, block, tokens, last=len(found.ids))[0]
    error = np.abs(decoder.log_probabilities(logits, found.ids) - found.log_probabilities).max()
    if not error < _TOLERANCES[weights]:
        raise AssertionError(
            f"{error:.2g} nats from float64, and {_TOLERANCES[weights]} is allowed"
        )
    return f"within {error:.1g} nats of float64"


def _whole_model(model: Decoder) -> str:
    return ", ".join(name for name, result in check_model(model).items() if result == "passed")


if __name__ == "__main__":
    if sys.argv[1] == "cpu":
        jax.config.update("jax_platforms", "cpu")
    chosen = select_backend(sys.argv[1])
    jax.config.update("jax_default_device", chosen.devices[0])
    for finding in findings(chosen, sys.argv[2]):
        print(json.dumps(vars(finding)), flush=True)
