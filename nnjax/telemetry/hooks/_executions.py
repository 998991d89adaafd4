"""Seeing each run of a program: its arguments, its donations and its results."""

import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from jax._src.interpreters import pxla

from nnjax.telemetry._events import WATCHED_RUNS, Call, Facts, Passed
from nnjax.telemetry._programs import Program
from nnjax.telemetry.hooks._fast_path import hide_warm_calls
from nnjax.telemetry.hooks._lowering import Lowering
from nnjax.telemetry.hooks._patching import (
    Hooks,
    address,
    disallowed,
    physical,
    shards_of,
)
from nnjax.telemetry.non_finite import INFINITY, NAN, UNKNOWN, Origin, first_non_finite, flaw_of


@dataclass
class _Executable:
    program: Program
    eager: bool
    runs: int = 0
    makes_infinity: bool = False  # on purpose, as a mask does


class Executions(Hooks):
    def install(self) -> None:
        self.watch_executions()
        self.place_constants_once()

    def watch_executions(self) -> None:
        executables: weakref.WeakKeyDictionary[Any, _Executable] = weakref.WeakKeyDictionary()

        @self.around(pxla.ExecuteReplicated, "__call__")
        def execute(original: Any, call: Any, *arguments: Any) -> Any:
            lowering = self.lowering_of(call.name)
            self.thread.lowering = None
            self.thread.report = None
            if self.muted:
                return original(call, *arguments)
            if (known := executables.get(call)) is None:
                program = Program(call.name, call.xla_executable)
                known = executables[call] = _Executable(program, bool(lowering and lowering.eager))
            callback = f"a host callback in {call.name}"
            if call.has_host_callbacks and disallowed("readback"):
                self.observer.permit("readback", callback, 0)

            known.runs += 1
            watched = known.runs <= WATCHED_RUNS and not known.eager
            seeks = self.observer.seeks_nans
            passed: list[Passed] = []
            if inspects := watched or seeks or self.observer.counts_donations:
                passed = _passed(call, arguments, lowering, known.program, named=watched or seeks)
            donated = [{*map(address, shards_of(p.array))} if p.donated else set() for p in passed]
            inputs = self.spare_copies(passed) if seeks else []

            self.thread.transferred = False
            started = time.perf_counter()
            results = original(call, *arguments)
            seconds = time.perf_counter() - started

            made = [physical(x) for x in results if shards_of(x)]
            shards = [shard for x in made for shard in x._arrays]
            offered = set().union(*donated)
            # Asking for an address waits for the program, so it is done only after a donation.
            taken = offered & {*map(address, shards)} if offered else offered
            new = [shard for shard in shards if address(shard) not in taken] if taken else shards
            facts = Facts(seconds, eager=known.eager)
            if watched:
                pairs = zip(passed, donated, strict=True)
                passed = [p._replace(reused=bool(own & taken)) for p, own in pairs]
                facts = facts._replace(call=Call(passed, results))
            if seeks:
                facts = facts._replace(
                    non_finite=self.seek(known, lowering, passed, inputs, results)
                )
            self.observer.note(
                "execution",
                made,
                facts,
                detail=call.name,
                program=known.program,
                bytes=sum(shard.nbytes for shard in new) if passed else 0,
                allocations=len(new),
                donated=len(offered),
                reused=len(shards) - len(new),
            )
            if call.has_host_callbacks:
                self.observer.note("readback", (), Facts(), detail=callback, implicit=True)
            # Transfers in the fast path would go unseen, so a call that makes any stays out of it.
            if not (inspects or known.eager or self.thread.transferred or call.has_host_callbacks):
                self.thread.report = partial(self.note_warm_run, known.program, seconds)
            elif watched and known.runs == WATCHED_RUNS:
                hide_warm_calls()  # JAX has settled on Python for this call, until the key changes
            return results

    def note_warm_run(self, program: Program, seconds: float, results: Sequence[Any]) -> None:
        """Its start is not seen, so it counts as taking as long as the last one that was."""
        if not self.muted:
            facts = Facts(seconds)
            self.observer.note("execution", results, facts, detail=program.name, program=program)

    def spare_copies(self, passed: Sequence[Passed]) -> list[Any]:
        """The arguments, as they will still be after the call."""
        with self.muting(), jax.transfer_guard("allow"):
            return [
                jax.device_put(p.array, may_alias=False) if p.donated else p.array for p in passed
            ]

    def seek(
        self,
        known: _Executable,
        lowering: Lowering | None,
        passed: Sequence[Passed],
        inputs: Sequence[Any],
        results: Sequence[Any],
    ) -> Origin | None:
        """The origin of a NaN or an infinity in the results, unless it is the program's own."""
        with self.muting(), jax.transfer_guard("allow"):
            # Copies are read, since on a CPU a read can keep an array from being donated later.
            readable = (x for x in results if shards_of(x) and x.is_fully_addressable)
            flaws = {flaw_of(jax.device_put(x, may_alias=False)) for x in readable}
            if not flaws - {None, INFINITY if known.makes_infinity else None}:
                return None
            unknown = Origin(NAN if NAN in flaws else INFINITY, UNKNOWN)
            if lowering is None or lowering.has_refs:
                return unknown
            try:
                names = [each.name for each in passed]
                origin = first_non_finite(
                    lowering.jaxpr, inputs, names, own=self.observer.own, outputs=results
                )
            except Exception:  # the program must go on, whatever the replay meets
                return unknown
        known.makes_infinity = origin is None
        if origin and known.eager:  # its trace is an earlier caller's
            return replace(origin, source=None)
        return origin or (unknown if NAN in flaws else None)

    def place_constants_once(self) -> None:
        # From jax 0.12.2 a program's constants are arguments. The fast path uploads them only once.
        constants: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

        @self.around(pxla.MeshExecutable, "shard_const_args")
        def place_constants(original: Any, executable: Any, arrays: Any) -> Any:
            if not arrays or all(map(shards_of, arrays)):
                return original(executable, arrays)
            if executable not in constants:
                with self.muting():  # the large ones were counted when it compiled
                    constants[executable] = original(executable, arrays)
            return constants[executable]


def _passed(
    call: Any, arguments: Sequence[Any], lowering: Lowering | None, program: Program, named: bool
) -> list[Passed]:
    kept = [arguments[i] for i in sorted(call.kept_var_idx)]
    if lowering is None:  # compiled ahead of time
        aliased = program._aliased_arguments
        return [Passed(f"argument {n}", x, n in aliased, False) for n, x in enumerate(kept)]
    donated = lowering.donated
    arrays = kept if lowering.pruned else arguments
    arrays = arrays[len(arrays) - len(donated) :]  # the flags leave out constants, which come first
    names = lowering.names if named else [""] * len(donated)
    return [Passed(*each, False) for each in zip(names, arrays, donated, strict=True)]
