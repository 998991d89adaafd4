"""The doctor's report."""

import json
import subprocess
from typing import Any

from nnjax._backends import BACKENDS, how_to_get
from nnjax._checks import check_choice
from nnjax._process import SHARED_GPU, environment, module_command
from nnjax.doctor import _machine

_PATIENCE_SECONDS = 300


def examine(backend: str = "auto") -> dict[str, Any]:
    """Try every backend, and check the named one or the one that `auto` would choose."""
    chosen, backends = choose_backend(backend)
    usable = backends[chosen]["status"] == "available"
    checked = _probe(chosen, "check") if usable else {"error": backends[chosen]["reason"]}
    ops = checked.get("ops", [])
    return {
        "version": 1,
        "ok": "error" not in checked and all(check["status"] == "ok" for check in ops),
        "versions": _machine.versions(),
        "backends": backends,
        "backend": chosen,
        "error": checked.get("error"),
        "precision": checked.get("precision"),
        "kernels": {check["op"]: check["kernel"] for check in ops},
        "ops": ops,
        "native": checked.get("native"),
        "telemetry": checked.get("telemetry"),
    }


def choose_backend(backend: str) -> tuple[str, dict[str, dict[str, Any]]]:
    """The named one or `auto`'s, and what trying each backend gave."""
    check_choice("backend", backend, ("auto", *BACKENDS))
    backends = {name: try_backend(name) for name in BACKENDS}
    usable = (name for name in BACKENDS[1:] if backends[name]["status"] == "available")
    chosen = next(usable, "cpu") if backend == "auto" else backend
    return chosen, backends


def try_backend(name: str) -> dict[str, Any]:
    """`available`; `absent`; `no plugin`, for a GPU that is there; or `broken`."""
    plugins = [] if name == "cpu" else _machine.plugins(name)
    gpu = None if name == "cpu" else _machine.hardware(name)
    # A plugin may be installed under a name that is not known here, so a GPU is always tried.
    found = _probe(name) if name == "cpu" or plugins or gpu else {}
    if "devices" in found:
        return {"status": "available", "devices": found["devices"], "plugins": plugins}
    status = "absent"
    reason = "No such device and no plugin were found."
    remedy = how_to_get(name)
    if name == "cpu":
        status, reason = "broken", found["error"]
        remedy = "Remove any broken GPU plugin, or reinstall jax and jaxlib."
    elif plugins:
        status = "broken"
        reason = f"{', '.join(plugins)} did not start: {found['error']}"
        if not gpu:
            remedy = "No such device was found either. Check its driver, or uninstall the plugin."
        else:
            remedy = f"Check the driver, and that the plugin fits jaxlib's version. {remedy}"
    elif gpu:
        status, reason = "no plugin", f"This machine has {gpu}, but JAX has no plugin for it."
    return {"status": status, "reason": reason, "remedy": remedy, "plugins": plugins}


def _probe(*arguments: str) -> dict[str, Any]:
    try:
        done = subprocess.run(
            module_command("nnjax.doctor._probe", *arguments),
            env=environment(**SHARED_GPU),
            capture_output=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"it gave no answer in {_PATIENCE_SECONDS} seconds"}
    answers = [line for line in done.stdout.splitlines() if line.startswith('{"')]
    if done.returncode == 0 and answers:
        return json.loads(answers[-1])
    last_words = done.stderr.strip().rpartition("\n")[2]
    return {"error": f"the process ended with status {done.returncode}. {last_words}".strip()}
