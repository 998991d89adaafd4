"""Choosing an implementation: a named one runs or raises, and `auto` goes by evidence.

Each operation keeps a table of its own candidates. Nothing here knows any of them by name, but for
`xla`, which every operation has and which `auto` falls back to.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.export

from nnjax.errors import BackendError
from nnjax.ops import kernel_timings
from nnjax.ops._forward_mode import with_forward_mode
from nnjax.ops.cpu.fitness import unbuilt, unpromising
from nnjax.ops.kernel_timings import Work
from pallas_kernels.target import Target, current_target

# What a user may ask of a model.
IMPLEMENTATIONS = (
    *("auto", "plain", "xla", "pallas", "triton", "pallas_interpret"),
    *("cudnn", "mosaic", "mosaic_interpret"),
)


@dataclass(frozen=True, eq=False)
class Implementation:
    """A request for one, parsed from a name such as `xla` or `triton:1x4096w8s1`.

    It equals that name, so that a part can compare its `implementation` field with a string.
    """

    name: str
    tiling: str = ""
    threads: int = 1  # of a CPU kernel
    # Asked of a whole model or layer, so an operation that has no such implementation runs as auto.
    inherited: bool = False

    def __str__(self) -> str:
        return f"{self.name}:{self.tiling}" if self.tiling else self.name

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Implementation):
            return vars(self) == vars(other)
        return str(self) == other

    def __hash__(self) -> int:
        return hash(str(self))


Requested = str | Implementation


def parse(requested: Requested) -> Implementation:
    """A request as a typed value."""
    if isinstance(requested, Implementation):
        return requested
    name, _, tiling = str(requested).partition(":")
    return Implementation(name, tiling)


def inherit(requested: Requested) -> Implementation:
    """What a model or a layer passes on to its operations. A mistyped name stays an error."""
    parsed = parse(requested)
    return replace(parsed, inherited=True) if parsed.name in IMPLEMENTATIONS else parsed


def native(threads: int) -> Implementation:
    """The sessions' CPU kernels, which are forward only."""
    return Implementation("native", threads=threads, inherited=True)


@dataclass(frozen=True)
class Candidate:
    """A row of an operation's table. `run` and `obstacle` take the operation's arguments."""

    run: Callable[..., Any]
    obstacle: Callable[..., str | None] = lambda *arrays, **options: None
    needs_gpu: bool = False  # `auto` takes it where it was timed fastest
    trusted: bool = False  # and, if nothing was timed, wherever it can run
    for_cpu: bool = False  # `auto` takes it on a CPU, wherever it can run
    reverse_only: bool = False  # its derivative is a `custom_vjp`
    family: str = ""  # a name that stands for the first candidate of the family that can run

    @property
    def retired(self) -> bool:
        """Whether this jax has dropped its backend."""
        return False

    def unavailable(self, work: Work, target: Target) -> str | None:
        """Why no call of this kind could run here."""
        return None

    def refusal(self, *arrays: Any, **options: Any) -> str | None:
        """Why this call could not run, where one of its kind could."""
        return self.obstacle(*arrays, **options)

    def tilings(self, work: Work) -> list[str]:
        """The default comes first."""
        return [""]

    def bind(self, chosen: Implementation, work: Work) -> Callable[..., Any]:
        """The function to call."""
        return self.run


class Native(Candidate):
    """A CPU kernel. `run` takes its threads first."""

    def bind(self, chosen: Implementation, work: Work) -> Callable[..., Any]:
        return partial(self.run, chosen.threads)


@dataclass(frozen=True)
class ForGradients(Candidate):
    """A CPU kernel that `auto` takes where a call is differentiated. Other calls need no build."""

    for_cpu: bool = True

    def refusal(self, *arrays: Any, **options: Any) -> str | None:
        return super().refusal(*arrays, **options) or unpromising()


@dataclass(frozen=True)
class Choice:
    """The implementation that one call of an operation got, and why."""

    work: Work
    implementation: str
    reason: str

    def __str__(self) -> str:
        return f"{self.work.op}: {self.implementation} ({self.reason})"


_made: ContextVar[list[Choice] | None] = ContextVar("choices", default=None)


def explain(function: Callable[..., Any], *arguments: Any) -> list[Choice]:
    """Which implementation each operation takes, and why.

    Args:
        function: it is traced, and not run. A jitted function that it calls, and that JAX has
            traced before, adds nothing.
        *arguments: for `function`: arrays, or their shapes.

    Returns:
        The distinct choices, each of which prints as a line.

    >>> from nnjax.ops import gelu
    >>> print(*explain(gelu, jax.numpy.ones(3)))
    gelu: xla (its only fast implementation)
    """
    made: list[Choice] = []
    _noting(made, jax.eval_shape, lambda *arguments: function(*arguments), *arguments)
    return list(dict.fromkeys(made))


def _noting(made: list[Choice] | None, function: Callable[..., Any], *arguments: Any) -> Any:
    token = _made.set(made)
    try:
        return function(*arguments)
    finally:
        _made.reset(token)


def _if_built(native: Callable[..., Any], xla: Callable[..., Any], *arrays: Any) -> Any:
    return xla(*arrays) if unbuilt() else native(*arrays)


@dataclass(frozen=True)
class Operation:
    """An operation's implementations, by name and in order of preference."""

    table: Mapping[str, Candidate]

    @property
    def names(self) -> tuple[str, ...]:
        """Those that a user may give."""
        families = (candidate.family for candidate in self.table.values())
        known = {"auto", *self.table, *families}
        return tuple(name for name in IMPLEMENTATIONS if name in known)

    def __call__(self, work: Work, requested: Requested, *arrays: Any, **options: Any) -> Any:
        """Choose, and run. `arrays` are pytrees of arrays, and `options` are static."""
        request = self._understood(work, requested)
        target = current_target()

        def obstacle(name: str) -> str | None:
            candidate = self.table[name]
            reason = candidate.unavailable(work, target) or candidate.refusal(*arrays, **options)
            empty = candidate.reverse_only and not work.size * work.width
            return reason or ("it is empty" if empty else None)

        chosen, reason = self._choose(work, request, target, obstacle)
        if (made := _made.get()) is not None:
            made.append(Choice(work, str(chosen), reason))

        candidate, fallback = self.table[chosen.name], partial(self.table["xla"].run, **options)
        run: Callable[..., Any] = partial(candidate.bind(chosen, work), **options)
        if candidate.reverse_only:
            run = with_forward_mode(run, fallback)
        elif isinstance(candidate, ForGradients):
            run = with_forward_mode(partial(_if_built, run, fallback), fallback, fallback)
        if request.name == "auto" and candidate.needs_gpu:  # the arrays may be on the CPU after all
            run = partial(jax.lax.platform_dependent, default=fallback, **{target.platform: run})
        return _noting(None, run, *arrays)  # `explain` leaves out what an implementation is made of

    def _understood(self, work: Work, requested: Requested) -> Implementation:
        request = parse(requested)
        family = [each for each in self.table.values() if each.family == request.name]
        gone = family and all(each.retired for each in family)
        if request.inherited and (gone or request.name not in (*self.names, *self.table)):
            return Implementation("auto")
        candidate = self.table.get(request.name)
        known = request.inherited or request.name in self.names
        if not known or (request.tiling and not (candidate and candidate.reverse_only)):
            raise BackendError(
                f"{work.op} has no implementation {requested and str(requested)!r}. "
                f"Use one of {', '.join(self.names)}."
            )
        return request

    def _choose(
        self,
        work: Work,
        request: Implementation,
        target: Target,
        obstacle: Callable[[str], str | None],
    ) -> tuple[Implementation, str]:
        """`auto` takes a CPU kernel that can run; then timings decide; then the table's order."""
        if request.name == "auto":
            for_gpu = [name for name, candidate in self.table.items() if candidate.needs_gpu]
            for name, candidate in self.table.items():
                if candidate.for_cpu and target.platform == "cpu" and not obstacle(name):
                    if isinstance(candidate, ForGradients):
                        return Implementation(name), "under a derivative, on a CPU; else xla"
                    return Implementation(name), "the fastest on a CPU"
            if not for_gpu:
                return Implementation("xla"), "its only fast implementation"
            if not target.is_gpu:
                return Implementation("xla"), "no GPU"
            if jax.export.is_symbolic_dim(work.size):
                return Implementation("xla"), "a symbolic shape"
            allowed = [*for_gpu, "xla"]
            preferred = [*(name for name in for_gpu if self.table[name].trusted), "xla"]
        else:
            allowed = preferred = [
                name for name, each in self.table.items() if request.name in (name, each.family)
            ]

        if not request.tiling and any(self.table[name].reverse_only for name in allowed):
            for timed in map(parse, kernel_timings.ranking(work, target.kind)):
                usable = timed.name in allowed and not obstacle(timed.name)
                if usable and timed.tiling in self.table[timed.name].tilings(work):
                    return timed, f"timed fastest on {target.kind}"
        reasons = {}
        for name in preferred:
            if reason := obstacle(name):
                reasons[name] = reason
            else:
                tiling = request.tiling or self.table[name].tilings(work)[0]
                why = "named" if name == request.name else f"untimed on {target.kind}"
                return replace(request, name=name, tiling=tiling), why
        if len(set(reasons.values())) > 1:
            reason = "; ".join(f"as {name}, {why}" for name, why in reasons.items())
        simulated = self.table[preferred[-1]].family and not target.is_gpu
        remedy = ", or pallas_interpret to simulate a kernel" if simulated else ""
        raise BackendError(f"{work.op} cannot run as {request.name!r}: {reason}. Use auto{remedy}.")
