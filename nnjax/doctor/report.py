"""What `nnjax doctor --prove` found on one machine, as a file and as a table."""

import json
import os
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from nnjax.errors import InputError

VERSION = 1
_LONGEST_CELL = 300  # characters


@dataclass
class CheckResult:
    """`status` is `ok`, `failed`, `skipped`, or `late` for a check that the time did not allow."""

    name: str
    status: str
    detail: str = ""
    step: str = ""
    headline: bool = False  # shown in the table even if it is ok


@dataclass
class Proof:
    """`finished` stays False in the file of a run that was cut off."""

    backend: str
    devices: list[str]
    versions: dict[str, str | None]
    date: str
    seconds: int = 0
    finished: bool = False
    findings: list[CheckResult] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        statuses = {finding.status for finding in self.findings}
        if "failed" in statuses:
            return "failed"
        return "passed" if self.finished and "late" not in statuses else "incomplete"

    @property
    def hardware(self) -> str:
        return ", ".join(f"{count} x {kind}" for kind, count in Counter(self.devices).items())

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, "verdict": self.verdict} | asdict(self)

    @classmethod
    def read(cls, path: Path) -> Self:
        stored = json.loads(path.read_bytes())
        findings = [CheckResult(**each) for each in stored.pop("findings")]
        del stored["version"], stored["verdict"]
        return cls(**stored, findings=findings)

    def write(self, path: Path) -> None:
        """The file is whole at every moment."""
        partial = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps(self.to_json(), indent=1) + "\n", encoding="ascii")
            partial.replace(path)
        except OSError as error:
            raise InputError(
                f"Cannot write {path}: {error.strerror}. Choose another --out."
            ) from None

    def table(self) -> str:
        """In Markdown: each step's tally and main figures, and everything that went wrong."""
        rows = [("Step", "Result", "Detail"), ("---",) * 3]
        for step in dict.fromkeys(finding.step for finding in self.findings):
            own = [finding for finding in self.findings if finding.step == step]
            counts = Counter(finding.status for finding in own)
            shown = [f"{f.name}: {f.detail}" for f in own if f.headline and f.status != "failed"]
            rows.append(
                (step, ", ".join(f"{n} {status}" for status, n in counts.items()), "; ".join(shown))
            )
            rows += [("", f.status, f"{f.name}: {f.detail}") for f in own if f.status == "failed"]
        software = ", ".join(f"{name} {v}" for name, v in self.versions.items() if v)
        title = f"**{self.verdict}** on {self.backend} ({self.hardware}) in {self.seconds} s"
        return "\n".join(
            [f"{title}; {software}", "", *(f"| {' | '.join(map(_cell, row))} |" for row in rows)]
        )


def _cell(text: str) -> str:
    return " ".join(text[:_LONGEST_CELL].split()).replace("|", "\\|").replace("<", "\\<")
