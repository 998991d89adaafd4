"""The README's table of platforms, from docs/reports. `python -m tests.platforms` writes it."""

import re

from nnjax._backends import BACKENDS
from nnjax.doctor.report import Proof
from tests.helpers import ROOT

README = ROOT / "README.md"
HEADER = "| Backend | `nnjax doctor --prove` | On |\n| --- | --- | --- |\n"


def table():
    proofs = {path: Proof.read(path) for path in sorted(ROOT.glob("docs/reports/*.json"))}
    rows = []
    for backend in BACKENDS:
        own = [
            f"| `{backend}` | {proof.verdict} | [{proof.hardware}]({path.relative_to(ROOT)}); "
            f"{proof.versions['system']}, jax {proof.versions['jax']} |\n"
            for path, proof in proofs.items()
            if proof.backend == backend
        ]
        rows += own or [f"| `{backend}` | never run | |\n"]
    return HEADER + "".join(rows) + "\n"


if __name__ == "__main__":
    old = re.escape(HEADER) + r"(\|.*\n)*\n"
    README.write_text(re.sub(old, table(), README.read_text(encoding="utf-8")), encoding="utf-8")
