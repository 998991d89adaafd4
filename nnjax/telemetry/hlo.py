"""Reading XLA's optimized HLO: which kernels a program launches, and what each reads and writes."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?: .*\n)*)", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\s+(ROOT )?%(\S+) = (.*?) ([a-z][a-z\d-]*)\((.*)", re.MULTILINE)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")
_CALLEES = re.compile(r"\b(?:calls|body|condition|to_apply|\w+_computations?)=(\{.*?\}|\S+)")
_CONTROL = {"async-start", "call", "conditional", "while"}
_BOOKKEEPING = {
    *("add-dependency", "after-all", "bitcast", "constant", "get-tuple-element"),
    *("opt-barrier", "parameter", "tuple"),
}
_COLLECTIVE = re.compile(
    r"((?:ragged-)?all-(?:gather|reduce|to-all)|reduce-scatter|collective-[a-z]+)(?:-start)?"
)
# ROCm's GEMMs go by cuBLAS's name too.
_VENDOR = re.compile(r'"__(cublas|onednn|xnn|ynn)')


class Shape(NamedTuple):
    """An array's type, with XLA's name for its dtype."""

    dtype: str
    dims: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8) // 8


@dataclass(eq=False)
class Instruction:
    """One line of HLO."""

    opcode: str
    results: list[Shape]
    text: str = field(repr=False)  # its operands and attributes
    operands: list["Instruction"] = field(repr=False)
    callees: list["Computation"] = field(repr=False)

    @property
    def target(self) -> str:
        """The function that a custom call runs."""
        return "".join(re.findall(r'custom_call_target="(.*?)"', self.text)[:1])

    @property
    def multiplies(self) -> bool:
        library = re.match(r"__(cublas|onednn)\$(gemm|(lt\$)?matmul)", self.target)
        return self.opcode == "dot" or library is not None

    @property
    def parts(self) -> list["Instruction"]:
        """Itself, and whatever is fused into it. On a GPU that may be a library's call."""
        callees = self.callees if self.opcode.startswith("fusion") else []
        return [self, *(part for c in callees for each in c.instructions for part in each.parts)]

    @property
    def is_control(self) -> bool:
        return self.opcode in _CONTROL

    @property
    def is_kernel(self) -> bool:
        waits = self.opcode.endswith(("-done", "async-update"))
        return not (self.is_control or self.opcode in _BOOKKEEPING or waits)

    @property
    def trips(self) -> int:
        """How often a loop runs, if XLA knows; otherwise 1."""
        known = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.text)
        return int(known[1]) if known else 1


class Collective(NamedTuple):
    """An exchange between devices. Each gives `arrays`, and that happens `times` in a call."""

    kind: str  # XLA's name, such as all-reduce
    arrays: tuple[Shape, ...]
    times: int
    origin: str  # the operation that it serves, as JAX names it

    @property
    def bytes(self) -> int:
        return self.times * sum(array.bytes for array in self.arrays)


class Computation(NamedTuple):
    instructions: list[Instruction]
    root: Instruction


class Hlo:
    """What can be counted in a program's HLO text, whether or not its device is present."""

    @property
    def hlo(self) -> str:
        """The program's text after XLA's optimizations."""
        raise NotImplementedError

    @property
    def kernels(self) -> int:
        """Instructions that do work: fusions, products, copies, collectives, custom calls."""
        return len(self._launches)

    @property
    def gemms(self) -> int:
        """The kernels that hold a matrix product."""
        return len(self._gemms)

    @property
    def vendor_gemms(self) -> int:
        """The products that go to cuBLAS, rocBLAS, oneDNN, XNNPACK or YNNPACK."""
        return sum(any(_VENDOR.search(part.text) for part in parts) for parts in self._gemms)

    @property
    def custom_kernels(self) -> dict[str, int]:
        """Other calls out of XLA, by their target: Pallas, cuDNN, LAPACK, FFI, host callbacks."""
        parts = (part for kernel, _ in self._launches for part in kernel.parts)
        return dict(Counter(part.target for part in parts if part.target and not part.multiplies))

    @cached_property
    def collectives(self) -> list[Collective]:
        """In the order of the program."""
        found = []
        for kernel, times in self._launches:
            for part in kernel.parts:
                if kind := _COLLECTIVE.fullmatch(part.opcode):
                    arrays = tuple(array for each in part.operands for array in each.results)
                    origin = "".join(re.findall(r'op_name="(.*?)"', part.text)[:1])
                    found.append(Collective(kind[1], arrays, times, origin))
        return found

    @cached_property
    def _launches(self) -> list[tuple[Instruction, int]]:
        """Each kernel, and how often the loops around it are known to run it."""

        def walk(computation: Computation, times: int) -> Iterator[tuple[Instruction, int]]:
            for instruction in computation.instructions:
                if instruction.is_kernel:
                    yield instruction, times
                for callee in instruction.callees if instruction.is_control else ():
                    yield from walk(callee, times * instruction.trips)

        return list(walk(self._entry, 1))

    @cached_property
    def _gemms(self) -> list[list[Instruction]]:
        kernels = (kernel.parts for kernel, _ in self._launches)
        return [parts for parts in kernels if any(part.multiplies for part in parts)]

    @cached_property
    def _entry(self) -> Computation:
        """XLA prints each computation, and each instruction, before its first use."""
        computations: dict[str, Computation] = {}
        for entry, name, body in _COMPUTATION.findall(self.hlo):
            computations["ENTRY" if entry else name] = _parse(body, computations)
        return computations["ENTRY"]


def _parse(body: str, computations: dict[str, Computation]) -> Computation:
    made: dict[str, Instruction] = {}
    for is_root, name, types, opcode, text in _INSTRUCTION.findall(body):
        results = [
            Shape(dtype, tuple(int(n) for n in dims.split(",") if n))
            for dtype, dims in _ARRAY.findall(types)
        ]
        operands = [made[each] for each in _NAME.findall(text.partition(")")[0]) if each in made]
        called = _NAME.findall(" ".join(_CALLEES.findall(text)))
        callees = [computations[each] for each in called if each in computations]
        made[name] = Instruction(opcode, results, text, operands, callees)
        if is_root:
            root = made[name]
    return Computation(list(made.values()), root)
