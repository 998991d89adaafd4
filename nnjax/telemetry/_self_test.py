"""A positive control: plant one event of each kind, and require that the hooks see them all."""

import importlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from nnjax.errors import TelemetryError
from nnjax.telemetry._events import Facts

_OLDEST = (0, 10)
_lock, _passed = threading.Lock(), False


def self_test() -> list[str]:
    """Check that telemetry can see into this jax, by planting events that it must count.

    The first `record` of a process does this by itself.

    Returns:
        The names of the controls that passed.

    Raises:
        TelemetryError: naming the control that went unseen.

    >>> len(self_test()) > 0
    True
    """
    verified_hooks()
    return list(_CONTROLS)


def verified_hooks() -> Any:
    """The module of hooks, once it has passed."""
    global _passed
    hooks = load_hooks()
    with cannot_see(), _lock:
        if not _passed:
            with ThreadPoolExecutor(1) as fresh:  # free of the caller's traces and settings
                fresh.submit(_run_controls, hooks).result()
            _passed = True
    return hooks


def load_hooks() -> Any:
    with cannot_see():
        if jax.__version_info__ < _OLDEST:
            raise LookupError("it needs jax 0.10 or newer")
        return importlib.import_module("nnjax.telemetry.hooks")


@contextmanager
def cannot_see() -> Iterator[None]:
    """Around code that fails if JAX has changed."""
    try:
        yield
    except Exception as error:
        raise TelemetryError(
            f"Telemetry cannot see into jax {jax.__version__}: {error}. It will not report zeros. "
            "Use jax 0.10 to 0.12, or a newer nnjax."
        ) from error


class _Witness:
    """Keeps a word for each event of the thread that made it."""

    own = frozenset[str]()
    counts_donations = False
    seeks_nans = False

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.heard: list[str] = []

    def permit(self, kind: str, detail: str, nbytes: int) -> None:
        self.note("guarded", (), Facts())
        raise PermissionError

    def adopt(self, made: Sequence[jax.Array]) -> None:
        if threading.get_ident() == self.thread:
            self.heard += ["array"] * len(made)

    def note(self, kind: str, made: Sequence[jax.Array], facts: Facts, **fields: Any) -> None:
        if threading.get_ident() == self.thread:
            self.heard.append(f"implicit {kind}" if fields.get("implicit") else kind)
            if "the shape of x" in fields.get("detail", ""):
                self.heard.append("cause")
            if "argument n went from 1 to 2" in fields.get("detail", ""):
                self.heard.append("static")
            if facts.constant:
                self.heard.append("constant")
            if "program" in fields and fields["program"].kernels > 0:
                self.heard.append("kernels")


def _guarded_read(f: Any, x: jax.Array) -> None:
    with jax.transfer_guard("disallow"):
        np.array_equal(x, 0)


def _change_a_static(f: Any, x: jax.Array) -> None:
    power = jax.jit(lambda x, n: x**n, static_argnums=1)
    for n in (1, 2):
        power.lower(x, n).compile()


def _close_over_an_array(f: Any, x: jax.Array) -> None:
    table = np.zeros(2**18, np.float32)
    jax.jit(lambda x: x + jax.numpy.asarray(table)[0]).lower(x).compile()


_HOST = np.ones(2, np.float32)
# Each takes a warm jitted function and a fresh array.
_CONTROLS: dict[str, tuple[Callable[[Any, jax.Array], object], str]] = {
    "device_put": (lambda f, x: jax.device_put(_HOST), "upload, array"),
    "a host argument": (lambda f, x: f(_HOST), "implicit upload, execution, kernels"),
    "a copy": (lambda f, x: jax.device_put(x, may_alias=False), "copy, array"),
    "device_get": (lambda f, x: jax.device_get(x), "readback"),
    "tolist": (lambda f, x: x.tolist(), "implicit readback"),
    "np.asarray": (lambda f, x: np.asarray(x), "implicit readback"),
    "a guarded read": (_guarded_read, "guarded"),
    "a wait": (lambda f, x: x.block_until_ready(), "sync"),
    "a wait for two": (lambda f, x: jax.block_until_ready([x, x]), "sync"),
    "warm calls": (lambda f, x: f(f(x)), "execution, kernels, execution, kernels"),
    "a loop": (lambda f, x: [f(x) for _ in range(12)], ", ".join(["execution, kernels"] * 12)),
    "a recompile": (lambda f, x: f.lower(_HOST[:1]).compile(), "compile, cause"),
    "a static argument": (_change_a_static, "compile, compile, static"),
    "a large constant": (_close_over_an_array, "implicit upload, constant, compile"),
}


def _run_controls(hooks: Any) -> None:
    witness = _Witness()
    function = jax.jit(lambda x: -x)
    with jax.transfer_guard("allow"), jax.disable_jit(False):
        before = hooks.live_buffers().keys()
        arrays = jax.block_until_ready([function(_HOST) for _ in _CONTROLS])
        if not hooks.live_buffers().keys() - before:
            raise LookupError("new arrays showed no new buffers")
        function(arrays[0])
        with hooks.installed(witness):
            for (name, (plant, expected)), array in zip(_CONTROLS.items(), arrays, strict=True):
                witness.heard.clear()
                plant(function, array)
                if (heard := ", ".join(witness.heard)) != expected:
                    raise LookupError(f"for {name} it saw [{heard}] and not [{expected}]")
