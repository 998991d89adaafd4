"""What a compiled program holds, read from the optimized HLO of the executable that ran."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?: .*\n)*)", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%\S+ = .*? ([a-z][a-z\d-]*)\((.*)", re.MULTILINE)
_CALLEES = re.compile(r"\b(?:calls|body|condition|to_apply|\w+_computations?)=(\{.*?\}|\S+)")
_CONTROL = {"async-start", "call", "conditional", "while"}
_BOOKKEEPING = {
    *("add-dependency", "after-all", "bitcast", "constant", "get-tuple-element"),
    *("opt-barrier", "parameter", "tuple"),
}
# ROCm's GEMMs go by cuBLAS's name too.
_VENDOR = re.compile(r'"__(cublas|onednn|xnn|ynn)')


class _Instruction(NamedTuple):
    opcode: str
    rest: str  # operands and attributes

    @property
    def callees(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", " ".join(_CALLEES.findall(self.rest)))

    @property
    def target(self) -> str:
        """The function that a custom call runs."""
        return "".join(re.findall(r'custom_call_target="(.*?)"', self.rest)[:1])

    @property
    def multiplies(self) -> bool:
        library = re.match(r"__(cublas|onednn)\$(gemm|(lt\$)?matmul)", self.target)
        return self.opcode == "dot" or library is not None


class Program:
    """A compiled program, as one device runs it.

    Its counts are static: a loop's body counts once however often it runs, and every branch of a
    conditional counts.
    """

    def __init__(self, name: str, executable: Any) -> None:
        self.name, self._executable = name, executable

    def __repr__(self) -> str:
        return f"Program({self.name!r})"

    @cached_property
    def hlo(self) -> str:
        """The program's text after XLA's optimizations."""
        return self._executable.hlo_modules()[0].to_string()

    @property
    def kernels(self) -> int:
        """Instructions that do work: fusions, products, copies, collectives, custom calls."""
        return len(self._kernels)

    @property
    def gemms(self) -> int:
        """The kernels that hold a matrix product."""
        return len(self._gemms)

    @property
    def vendor_gemms(self) -> int:
        """The products that go to cuBLAS, rocBLAS, oneDNN, XNNPACK or YNNPACK."""
        return sum(any(_VENDOR.search(part.rest) for part in parts) for parts in self._gemms)

    @property
    def custom_kernels(self) -> dict[str, int]:
        """Other calls out of XLA, by their target: Pallas, cuDNN, LAPACK, FFI, host callbacks."""
        parts = (part for kernel in self._kernels for part in self._parts(kernel))
        return dict(Counter(part.target for part in parts if part.target and not part.multiplies))

    @property
    def temporary_bytes(self) -> int:
        """The scratch memory that XLA plans for one run."""
        return self._executable.get_compiled_memory_stats().temp_size_in_bytes

    @cached_property
    def _aliased_arguments(self) -> set[int]:
        """The arguments whose memory the compiler planned to use for a result."""
        header = self.hlo.partition("\n")[0]
        return set(map(int, re.findall(r"\((\d+), \{[\d,]*\}, \w+-alias\)", header)))

    @cached_property
    def _computations(self) -> dict[str, list[_Instruction]]:
        return {
            "ENTRY" if entry else name: [_Instruction(*i) for i in _INSTRUCTION.findall(body)]
            for entry, name, body in _COMPUTATION.findall(self.hlo)
        }

    @cached_property
    def _kernels(self) -> list[_Instruction]:
        def walk(computation: str) -> Iterator[_Instruction]:
            for instruction in self._computations[computation]:
                if instruction.opcode in _CONTROL:
                    for callee in instruction.callees:
                        yield from walk(callee)
                elif not (
                    instruction.opcode in _BOOKKEEPING
                    or instruction.opcode.endswith(("-done", "async-update"))
                ):
                    yield instruction

        return list(walk("ENTRY"))

    def _parts(self, kernel: _Instruction) -> list[_Instruction]:
        """A kernel, and whatever is fused into it. On a GPU that may be a library's call."""
        callees = kernel.callees if kernel.opcode.startswith("fusion") else []
        fused = (i for callee in callees for i in self._computations[callee])
        return [kernel, *(part for instruction in fused for part in self._parts(instruction))]

    @cached_property
    def _gemms(self) -> list[list[_Instruction]]:
        kernels = map(self._parts, self._kernels)
        return [parts for parts in kernels if any(part.multiplies for part in parts)]
