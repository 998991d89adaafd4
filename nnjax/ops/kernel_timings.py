"""What `nnjax bench kernels --save` verified and timed: the evidence that `auto` goes by."""

import json
import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

import jax

from nnjax._cache import cache_folder
from nnjax.errors import InputError
from pallas_kernels.launch import power_of_two

_VERSION = 1
_SHIPPED = Path(__file__).with_name("timings.json")
_REACH = 4  # a timing speaks for sizes up to this many times smaller or larger


@dataclass(frozen=True)
class Work:
    """What decides an operation's fastest implementation. Tiles are cut to fit the `width`."""

    op: str
    dtype: str = ""
    width: int = 1
    size: int = 1
    variant: str = ""

    @property
    def family(self) -> "Work":
        """The same for all sizes, and for all widths up to one power of two."""
        return replace(self, width=power_of_two(self.width), size=1)


@dataclass(frozen=True)
class KernelTiming:
    """The implementations that gave right results for some work on one kind of device."""

    device: str
    jax: str  # the series, such as 0.11: another may compile a kernel differently, or not at all
    work: Work
    microseconds: dict[str, float]


def jax_series() -> str:
    """As in `KernelTiming`."""
    return "{}.{}".format(*jax.__version_info__)


def user_file() -> Path:
    """Where this user's timings are kept."""
    return Path(os.environ.get("NNJAX_KERNEL_TIMINGS") or cache_folder() / "timings.json")


def ranking(work: Work, device: str) -> list[str]:
    """The implementations for the nearest work that was timed, fastest first."""

    def distance(record: KernelTiming) -> float:
        return abs(math.log2(record.work.size / max(work.size, 1)))

    for records in _known(user_file()):
        near = [
            record
            for record in records
            if (record.device, record.jax, record.work.family)
            == (device, jax_series(), work.family)
            and distance(record) <= math.log2(_REACH)
        ]
        if near:
            times = min(near, key=distance).microseconds
            return sorted(times, key=times.__getitem__)
    return []


@cache
def _known(path: Path) -> tuple[list[KernelTiming], ...]:
    """Read once, since a function that is already compiled would not see a change."""
    try:
        return read(path), read(_SHIPPED)
    except InputError as error:
        warnings.warn(f"{error} Until then it is ignored.", stacklevel=2)
        return (read(_SHIPPED),)


def read(path: Path) -> list[KernelTiming]:
    """The records in a file, or none if there is no file."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != _VERSION:
            raise ValueError(
                f"its version is {stored['version']!r}, and this nnjax reads {_VERSION}"
            )
        return [_parse(**record) for record in stored["records"]]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} is not a file of kernel timings ({error}). "
            "Move it away, and run `nnjax bench kernels --save`."
        ) from None


def _parse(device: str, jax: str, work: dict, microseconds: dict) -> KernelTiming:
    parsed = Work(**work)
    if not all(isinstance(number, int) and number > 0 for number in (parsed.width, parsed.size)):
        raise ValueError("a width or a size is not a positive whole number")
    return KernelTiming(
        device, jax, parsed, {name: float(time) for name, time in microseconds.items()}
    )


def save(new: Sequence[KernelTiming]) -> None:
    """Add records to the user's file. Each replaces an older one for the same work."""
    from filelock import FileLock

    path = user_file()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            records = {(r.device, r.jax, r.work): asdict(r) for r in (*read(path), *new)}
            partial = Path(f"{path}.partial")
            partial.write_text(
                json.dumps({"version": _VERSION, "records": [*records.values()]}, indent=1)
            )
            partial.replace(path)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Set NNJAX_KERNEL_TIMINGS to another file."
        ) from None
    _known.cache_clear()
