"""Where a NaN or an infinity arose, found by running a program again, an operation at a time.

Many are harmless, such as a mask's -inf. So each value carries the origin of what is not finite in
it, and the answer is an origin that reaches a result.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxpr_as_fun

from nnjax.telemetry.sources import Source, is_users_file, package_of

NAN, INFINITY = "NaN", "infinity"
UNKNOWN = "an operation that cannot be replayed"
_OUT_OF_DOMAIN = {"acos", "acosh", "asin", "atanh", "div", "log", "log1p", "pow", "rsqrt", "sqrt"}
_OPAQUE = {"pallas_call", "shard_map", "while"}  # their bodies do not take the operands as they are


@dataclass(frozen=True)
class Origin:
    """An operation that made a value from finite ones, or else an `argument` that held it."""

    value: str
    operation: str = ""
    argument: str = ""
    source: Source | None = None
    function: str = ""  # of JAX's, if the operation is a step of one
    scope: str = ""  # from `jax.named_scope` and the transforms
    rank: tuple[bool, int] = (False, -1)  # what was computed comes before a constant, then by time

    def __str__(self) -> str:
        if self.argument:
            return f"{self.value} came in with {self.argument}"
        within = f" (in {self.function})" if self.function else ""
        backward = " in the backward pass" if "transpose(" in self.scope else ""
        named = "/".join(part for part in self.scope.split("/") if "(" not in part)
        under = f", under {named}" if named else ""
        return f"{self.operation}{within} gave {self.value}{backward}{under}"

    @property
    def remedy(self) -> str:
        if self.argument:
            return "Check the data, or whatever made that array."
        if self.operation in (UNKNOWN, *_OPAQUE):
            return "To look inside it, run that part without jit and with jax_debug_nans."
        if self.operation in _OUT_OF_DOMAIN:
            return (
                "Keep that operand in the function's domain and away from 0, as by adding an "
                "epsilon. Guard it before the call: a where afterwards still spoils the gradient."
            )
        if self.operation == "gather" or self.rank[0]:
            return "It stands for an index out of range. Check the ids and the labels."
        return "Its operands were too large. Lower the learning rate, or use a stable form of it."


class _Value(NamedTuple):
    array: Any
    flaw: str | None
    origin: Origin | None  # None for an infinity that was written in the program, or passed to it


def flaw_of(array: Any) -> str | None:
    """`NAN`, `INFINITY`, or None if it is finite."""
    if not (hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.inexact)):
        return flaw_of(np.float64(array)) if isinstance(array, float) else None
    host = np.asarray(jax.device_get(array))
    with np.errstate(invalid="ignore"):
        return None if np.isfinite(host).all() else NAN if np.isnan(host).any() else INFINITY


def first_non_finite(
    jaxpr: Any,
    arguments: Sequence[Any],
    names: Sequence[str],
    *,
    results: Sequence[int] | None = None,
    own: Collection[str] = (),
    outputs: Sequence[Any] | None = None,
) -> Origin | None:
    """Of a closed jaxpr's `results`, by default all. It prints nothing that the jaxpr would.

    Given its `outputs`, a lone operation is not run again, which JAX refuses during its own call.
    """
    inputs = []
    for array, name in zip(arguments, names, strict=True):
        flaw = flaw_of(array)
        inputs.append(_Value(array, flaw, Origin(NAN, argument=name) if flaw == NAN else None))
    is_lone = (
        len(jaxpr.eqns) == 1 and jaxpr.eqns[0].outvars == getattr(jaxpr, "jaxpr", jaxpr).outvars
    )
    known = {id(jaxpr.eqns[0]): outputs} if is_lone and outputs else {}
    with jax.transfer_guard("allow"), jax.debug_nans(False):
        return _earliest(_Replay(own, known).run(jaxpr, inputs, results))


def _earliest(values: Sequence[_Value]) -> Origin | None:
    return min((v.origin for v in values if v.origin), key=lambda o: o.rank, default=None)


class _Replay:
    def __init__(self, own: Collection[str], known: dict[int, Sequence[Any]]) -> None:
        self._own = own
        self._known = known
        self._clock = itertools.count()

    def run(self, closed: Any, inputs: list[_Value], results: Any = None) -> list[_Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        wanted = jaxpr.outvars if results is None else [jaxpr.outvars[n] for n in results]
        constants = map(_given, getattr(closed, "consts", ()))
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(atom: Any) -> _Value:
            return _given(atom.val) if isinstance(atom, Literal) else values[atom]

        for equation, last_read in _needed(jaxpr.eqns, wanted):
            outputs = self._apply(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, outputs, strict=True))
            for variable in last_read:
                del values[variable]
        return list(map(read, wanted))

    def _apply(self, equation: Any, inputs: list[_Value]) -> list[_Value]:
        arrays = self._known.get(id(equation)) or _evaluate(equation, inputs)
        flaws = list(map(flaw_of, arrays))
        origin = None
        if any(flaws):
            origin = self._blame(equation, inputs, NAN if NAN in flaws else INFINITY)
        return [_Value(x, f, origin if f else None) for x, f in zip(arrays, flaws, strict=True)]

    def _blame(self, equation: Any, inputs: list[_Value], flaw: str) -> Origin | None:
        started = next(self._clock)
        frames = getattr(equation.source_info.traceback, "frames", ())
        lines = (Source(f.file_name, f.line_num) for f in frames)
        source = next((line for line in lines if is_users_file(line.file, self._own)), None)
        scope = str(equation.source_info.name_stack)

        if (inside := _body_of(equation, inputs)) is not None:
            origin = self._within(equation, inside, inputs)
            if origin is None or origin.rank[1] < started:
                return origin
            # JAX traces a function of its own once, so a line inside may be any earlier caller's.
            if name := _jax_function(inside):
                origin = replace(origin, source=None, function=name)
            return replace(
                origin, source=origin.source or source, scope=f"{scope}/{origin.scope}".strip("/")
            )

        inherited = _earliest(inputs)
        flaws = {value.flaw for value in inputs}
        if inherited or (flaw == INFINITY and any(flaws)):
            return inherited
        rank = NAN in flaws, started
        return Origin(flaw, equation.primitive.name, source=source, scope=scope, rank=rank)

    def _within(self, equation: Any, body: Any, inputs: list[_Value]) -> Origin | None:
        if equation.primitive.name == "cond":  # its first input chose the branch
            return _earliest(self.run(body, inputs[1:]))
        if equation.primitive.name != "scan":
            return _earliest(self.run(body, inputs))
        fixed, carried = _scan_sizes(equation.params)
        constants = inputs[:fixed]
        carry = inputs[fixed:][:carried]
        stacks = inputs[fixed + carried :]
        step = jax.jit(jaxpr_as_fun(body))
        order = range(equation.params["length"])
        for n in reversed(order) if equation.params["reverse"] else order:
            slices = [_given(stack.array[n], stack.origin) for stack in stacks]
            given = [*constants, *carry, *slices]
            outputs = list(map(_given, step(*(value.array for value in given))))
            if any(v.flaw for v in outputs) and (origin := _earliest(self.run(body, given))):
                return origin
            carry = outputs[:carried]
        return None


def _evaluate(equation: Any, inputs: list[_Value]) -> Sequence[Any]:
    bound = equation.primitive.get_bind_params(equation.params)
    functions, params = bound if isinstance(bound, tuple) else ((), bound)
    with equation.ctx.manager:
        out = equation.primitive.bind(*functions, *(value.array for value in inputs), **params)
    return out if equation.primitive.multiple_results else [out]


def _given(array: Any, origin: Origin | None = None) -> _Value:
    flaw = flaw_of(array)
    return _Value(array, flaw, origin if flaw else None)


def _needed(equations: Sequence[Any], wanted: Sequence[Any]) -> Iterator[tuple[Any, set[Any]]]:
    """Those on which the wanted values depend, each with the variables that it reads last."""
    live = {atom for atom in wanted if not isinstance(atom, Literal)}
    kept = []
    for equation in reversed(equations):
        if not live.isdisjoint(equation.outvars):
            read = {atom for atom in equation.invars if not isinstance(atom, Literal)}
            kept.append((equation, read - live))
            live |= read
    return reversed(kept)


def _body_of(equation: Any, inputs: list[_Value]) -> Any:
    """The jaxpr that a call, a scan or a conditional runs."""
    if equation.primitive.name == "cond":
        return equation.params["branches"][int(inputs[0].array)]
    bodies = [value for value in equation.params.values() if hasattr(value, "eqns")]
    if len(bodies) != 1 or equation.primitive.name in _OPAQUE:
        return None
    return bodies[0] if _takes(bodies[0], inputs, equation) else None


def _takes(body: Any, inputs: list[_Value], equation: Any) -> bool:
    """A scatter has a jaxpr too, which only combines two numbers."""
    jaxpr = getattr(body, "jaxpr", body)
    return len(jaxpr.invars) == len(inputs) and equation.primitive.multiple_results


def _jax_function(body: Any) -> str:
    """Its name, if JAX itself defines it."""
    where = getattr(getattr(body, "jaxpr", body).debug_info, "func_src_info", None) or ""
    name, _, file = where.partition(" at ")
    return name.lstrip("_") if package_of(file) == "jax" else ""


def _scan_sizes(params: dict[str, Any]) -> tuple[int, int]:
    """How many operands are constant, and how many are carried."""
    if "num_consts" in params:  # before jax 0.11
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)
