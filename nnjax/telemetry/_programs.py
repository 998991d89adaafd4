"""A program that ran, and its executable."""

import re
from functools import cached_property
from typing import Any

from nnjax.telemetry.hlo import Hlo


class Program(Hlo):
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
    def temporary_bytes(self) -> int:
        """The scratch memory that XLA plans for one run."""
        return self._memory.temp_size_in_bytes

    @property
    def argument_bytes(self) -> int:
        return self._memory.argument_size_in_bytes

    @property
    def result_bytes(self) -> int:
        return self._memory.output_size_in_bytes

    @property
    def peak_bytes(self) -> int:
        """Its arguments, its scratch, and the results that take no donated argument's place."""
        reused = self._memory.alias_size_in_bytes
        return self.argument_bytes + self.result_bytes - reused + self.temporary_bytes

    @cached_property
    def _memory(self) -> Any:
        return self._executable.get_compiled_memory_stats()

    @property
    def _devices(self) -> int:
        return len(self._executable.local_devices())

    @cached_property
    def _aliased_arguments(self) -> set[int]:
        """The arguments whose memory the compiler planned to use for a result."""
        header = self.hlo.partition("\n")[0]
        return set(map(int, re.findall(r"\((\d+), \{[\d,]*\}, \w+-alias\)", header)))
