"""`python -m nnjax.doctor._probe BACKEND [check]` starts a backend and prints what it found."""

import json
import logging
import sys
from dataclasses import asdict
from typing import Any


class _Complaints(logging.Handler):
    """JAX only logs that a plugin failed to load, and then acts as if there were none."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.heard: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        self.heard.append(record.getMessage() if error is None else f"{error!r}")


def probe(name: str, check: bool) -> dict[str, Any]:
    """The backend's devices, or why it has none; with `check`, also how well it works."""
    import jax

    from nnjax.errors import BackendError, TelemetryError
    from nnjax.runtime.backend import find_backend

    complaints = _Complaints()
    logging.getLogger("jax").addHandler(complaints)
    if name == "cpu":
        jax.config.update("jax_platforms", "cpu")
    try:
        backend = find_backend(name)
    except BackendError as error:
        said = str(error).partition("\n")[0].partition(": ")[2]
        return {"error": "; ".join(complaints.heard) or said}
    found: dict[str, Any] = {"devices": [device.device_kind for device in backend.devices]}
    if not check:
        return found

    from nnjax import telemetry
    from nnjax.doctor import _numerics
    from nnjax.recipes.sizing import choose_precision

    try:
        found["telemetry"] = {"status": "ok", "controls": telemetry.self_test()}
    except TelemetryError as error:
        found["telemetry"] = {"status": "unavailable", "reason": str(error)}
    with jax.default_device(backend.devices[0]):
        checks = list(map(asdict, _numerics.check_ops()))
    return found | {"precision": choose_precision(backend), "ops": checks, "native": _native()}


def _native() -> dict[str, str]:
    from nnjax.errors import BackendError
    from nnjax.native.inference import library

    try:
        return {"status": "on", "form": library().instruction_set}
    except BackendError as error:
        return {"status": "off", "reason": str(error).partition(": ")[2]}


if __name__ == "__main__":
    print(json.dumps(probe(sys.argv[1], sys.argv[2:] == ["check"])))
