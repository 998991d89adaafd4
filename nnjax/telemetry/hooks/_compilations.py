"""Seeing compilations, their causes, and the constants in them."""

from collections import defaultdict, deque
from dataclasses import replace
from typing import Any

import jax
from jax._src import pjit
from jax._src.interpreters import partial_eval

from nnjax.telemetry._constants import large_constants, size_of, variable_holding
from nnjax.telemetry._events import Facts
from nnjax.telemetry._recompiles import Cause, Signature, Trace, explain
from nnjax.telemetry.hooks._lowering import Lowering
from nnjax.telemetry.hooks._patching import (
    Hooks,
    disallowed,
)

_COMPILED = "/jax/core/compile/backend_compile_duration"
_PREPARED = (
    "/jax/core/compile/jaxpr_trace_duration",
    "/jax/core/compile/jaxpr_to_mlir_module_duration",
)
_NO_TRACE = "", None
_REMEMBERED = 16  # compilations of each function


class Compilations(Hooks):
    def install(self) -> None:
        self.watch_compilations()

    def watch_compilations(self) -> None:
        lower = pjit._pjit_lower
        compiled_here: dict[Any, deque[Signature]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))

        @self.around(pjit, "_trace_for_jit")
        def traces(original: Any, function: Any, jit: Any, *others: Any) -> Any:
            if self.muted or getattr(self.thread, "tracing", False):
                return original(function, jit, *others)
            trace = _describe(function, jit, *others)
            self.thread.tracing = True
            try:
                traced = original(function, jit, *others)
            finally:
                self.thread.tracing = False
            self.thread.trace = traced.params["name"], trace
            return traced

        @self.around(pjit, "_pjit_lower")
        def lowers(original: Any, jaxpr: Any, *options: Any, **k: Any) -> Any:
            lowered = original(jaxpr, *options, **k)
            self.thread.lowering = Lowering(jaxpr, options, k)
            return lowered

        def cause(new: Lowering, trace: Trace | None) -> Cause:
            # JAX's cache knows the calls from before the hooks, but not their static arguments.
            signature = replace(new.signature, trace=trace)
            known = compiled_here[signature.function, trace and trace.code]
            earlier = [*known]
            if not (trace and known):
                cached = (Lowering(key(), options, k) for key, _, options, k in lower.cache_keys())
                namesakes = (
                    old for old in cached if old.jaxpr is not None and old.name == new.name
                )
                earlier += [old.signature for old in namesakes if old != new]
            known.appendleft(signature)
            return explain(signature, earlier)

        def compiles(event: str, duration_secs: float, **labels: Any) -> None:
            if self.muted or event not in (*_PREPARED, _COMPILED):
                return
            self.thread.compiling = getattr(self.thread, "compiling", 0) + duration_secs
            if event != _COMPILED:
                return
            seconds = self.thread.compiling
            self.thread.compiling = 0
            traced_name, trace = getattr(self.thread, "trace", _NO_TRACE)
            self.thread.trace = _NO_TRACE
            why = Cause("first", "lowered earlier")
            lowering = self.lowering_of(labels["fun_name"])
            if lowering is not None:
                trace = trace if traced_name == lowering.name else None
                why = cause(lowering, trace)
                self.note_constants(lowering, trace)
            facts = Facts(seconds, eager=bool(lowering and lowering.eager), cause=why)
            self.observer.note("compile", (), facts, detail=f"{labels['fun_name']}: {why.text}")

        jax.monitoring.register_event_duration_secs_listener(compiles)
        self.undo.callback(jax.monitoring.unregister_event_duration_listener, compiles)

    def note_constants(self, lowering: Lowering, trace: Trace | None) -> None:
        """Each is an upload that JAX's guard does not see."""
        for constant in large_constants(lowering.jaxpr):
            variable = trace and variable_holding(constant, trace.functions[-1]())
            array = f"{constant.dtype}{list(constant.shape)}"
            what = f"{variable}, a {array}," if variable else array
            detail = f"{what} is closed over by jit({lowering.name})"
            if disallowed("upload"):
                self.observer.permit("upload", detail, size_of(constant))
            fields = {"detail": detail, "bytes": size_of(constant), "implicit": True}
            self.observer.note("upload", (), Facts(constant=True), **fields)


def _describe(
    function: Any, jit: Any, mesh: Any, info: Any, avals: Any, args: Any, kwargs: Any
) -> Trace:
    """From the arguments of `_trace_for_jit`."""
    places = {n % len(args) for n in jit.static_argnums if -len(args) <= n < len(args)}
    parameters = jit.fun_signature.parameters.values() if jit.fun_signature else ()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    statics = {names[n] if n < len(names) else f"number {n}": args[n] for n in sorted(places)}
    statics |= {name: kwargs[name] for name in jit.static_argnames if name in kwargs}
    dynamic = [x for n, x in enumerate(args) if n not in places]
    structure = jax.tree.structure((dynamic, {k: v for k, v in kwargs.items() if k not in statics}))
    before = any(key() is function for key, *_ in partial_eval.trace_to_jaxpr.cache_keys())
    return Trace.of(function, statics, structure, jax.config.values | {"mesh": mesh}, before)
