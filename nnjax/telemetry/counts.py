"""The light counters that a batch boundary keeps."""

from dataclasses import astuple, dataclass


@dataclass
class Counts:
    """The arrays that went through `put` and `fetch`, and the waits for the backend.

    Each count rises where the transfer is made. An array counts once, however many devices it
    goes to. A transfer that bypasses the boundary, such as `float(x)`, is not seen.
    """

    uploads: int = 0
    upload_bytes: int = 0
    readbacks: int = 0
    readback_bytes: int = 0
    syncs: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __str__(self) -> str:
        return (
            f"put {self.uploads:,} arrays ({format_bytes(self.upload_bytes)}), "
            f"fetched {self.readbacks:,} ({format_bytes(self.readback_bytes)}), "
            f"synchronizations {self.syncs:,}"
        )


def format_seconds(seconds: float) -> str:
    """A duration, such as `1.5 ms`."""
    if seconds >= 1 or not seconds:
        return f"{seconds:,.1f} s"
    return f"{1e3 * seconds:.1f} ms" if seconds >= 1e-3 else f"{1e6 * seconds:.0f} us"


def format_bytes(size: float) -> str:
    """A size in decimal units, such as `1.5 MB`."""
    for power, unit in ((12, "TB"), (9, "GB"), (6, "MB"), (3, "kB")):
        if size >= 10**power:
            return f"{size / 10**power:,.1f} {unit}"
    return f"{size:.0f} B"
