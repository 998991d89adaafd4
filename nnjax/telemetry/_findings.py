"""The rules that turn a tally into findings. Each is a function that yields some."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from nnjax.telemetry._donation import HELD, Waste
from nnjax.telemetry._tally import Site, Tally
from nnjax.telemetry.counts import format_bytes, format_seconds
from nnjax.telemetry.sources import Source

LEAST_RUNS = 5  # of a function, for it to be a loop's step
_BURST, _BURST_WITHOUT_JIT = 200, 20  # repeats that make a loop with no step in it
_NEGLIGIBLE = 0.001  # of the time
_WASTED_BYTES, _EXCHANGED_BYTES = 10**6, 2**14
_MANY_ARRAYS = 16
_LARGE_BATCH_BYTES = 10**6
_SLOW_UPLOADS = 0.1
# For each cause: how many recompiles make a finding, and the remedy. A last short batch, a test
# set and a flag for training are normal.
_RECOMPILES = {
    "remade": (2, "Make the jitted function once, outside the loop, and pass in what varies."),
    "static": (2, "Pass a value that varies as an array, and not as a static argument or field."),
    "shape": (3, "Pad to a few fixed shapes, and mask the padding."),
    "structure": (3, "Give the arguments the same tree on every call."),
    "setting": (2, "Change it once, before the first call."),
    "type": (1, "Give it one dtype from the start, as with jnp.zeros((), jnp.float32)."),
    "placement": (
        1,
        "Place it before the first call, with jax.device_put, where the step puts it.",
    ),
    "unknown": (3, "Set jax_explain_cache_misses for JAX's own account."),
}


@dataclass(frozen=True)
class Finding:
    """Something to mend.

    Attributes:
        kind: `readback`, `upload`, `eager`, `recompile`, `constant`, `donation`, `growth`,
            `non_finite`, `collective` or `resharding`.
        count: how often it happened.
        seconds, bytes: what it cost, as time lost or as memory taken or moved. One may be 0.
        share: that cost as a part of the run's time or of its peak of memory.
    """

    kind: str
    source: Source
    message: str
    remedy: str
    count: int
    seconds: float = 0
    bytes: int = 0
    share: float = 0

    @property
    def cost(self) -> str:
        parts = [f"{self.count:,} times" if self.count > 1 else "once"]
        parts += [format_bytes(self.bytes)] if self.bytes else []
        if self.seconds:
            parts.append(f"{format_seconds(self.seconds)}, {self.share:.1%} of the run")
        elif self.bytes and self.kind != "collective":
            parts.append(f"{self.share:.0%} of the memory")
        return ", ".join(parts)


class FindingRules:
    def __init__(self, tally: Tally) -> None:
        self.tally = tally
        self.seconds = max(tally.ended - tally.started, 1e-9)

    def findings(self) -> list[Finding]:
        """The costliest first, after a result that is not finite."""
        rules = (
            *(self._non_finite, self._reads, self._uploads, self._eager, self._recompiles),
            *(self._constants, self._donations, self._growth, self._exchanges),
        )
        found = [finding for rule in rules for finding in rule()]
        return sorted(found, key=lambda each: (each.kind != "non_finite", -each.share))

    @cached_property
    def step(self) -> Site | None:
        """The jitted function that ran most often, if that makes a loop."""
        most = max(self.tally.functions, key=lambda site: site.count, default=None)
        return most if most and most.count >= LEAST_RUNS else None

    @cached_property
    def loop_seconds(self) -> float:
        if self.step is None:
            return self.seconds
        function = self.tally.functions[self.step]
        return function.last_run - function.second_run

    def looping(self, *kinds: str) -> list[Site]:
        """The sites of these kinds that are in a steady loop."""
        burst = _BURST if self.step else _BURST_WITHOUT_JIT
        sites = (site for site in self.tally.sites.values() if site.kind in kinds)
        return [site for site in sites if site.in_a_row >= LEAST_RUNS - 1 or site.burst >= burst]

    def _in_time(self, kind: str, site: Site, message: str, remedy: str, seconds: float) -> Finding:
        moved = site.bytes if site.kind in ("readback", "upload", "copy") else 0
        share = seconds / self.seconds
        return Finding(kind, site.source, message, remedy, site.count, seconds, moved, share)

    def _in_memory(
        self, kind: str, at: Source, message: str, remedy: str, count: int, size: int
    ) -> Finding:
        peaks = (function.program.peak_bytes for function in self.tally.functions.values())
        peak = max(peaks, default=0)
        if kind in ("constant", "growth"):  # which no program's peak includes
            peak += size
        share = size / max(peak, size)
        return Finding(kind, at, message, remedy, count, 0, size, share)

    def _non_finite(self) -> Iterator[Finding]:
        if self.tally.non_finite:
            origin, site, run = self.tally.non_finite
            when = f" in run {run:,} of {site.name}" if site.name else ""
            message = f"{origin}{when}, the first to reach a result."
            yield Finding(
                "non_finite", origin.source or site.source, message, origin.remedy, 1, share=1
            )

    def _reads(self) -> Iterator[Finding]:
        for site in self.looping("readback", "sync"):
            message = f"The loop reads {_details(site)} back, so the device waits for the host."
            remedy = (
                "Unless the next step needs it, keep it on the device and read every few steps."
            )
            if site.kind == "sync":
                message = "The loop waits for the device, which then waits for the host."
                remedy = "Wait once, after the loop."
            elif "callback" in _details(site):
                message = f"Every step makes {_details(site)}."
                remedy = "Return the value from the function, and read it every few steps."
            if not site.bytes or site.seconds >= _NEGLIGIBLE * self.loop_seconds:
                yield self._in_time("readback", site, message, remedy, site.seconds)

    def _uploads(self) -> Iterator[Finding]:
        """A new batch has to be uploaded, so alone that is no finding."""
        eager = {site.source for site in self.looping("eager")}
        for site in self.looping("upload"):
            is_slow = site.seconds >= _SLOW_UPLOADS * self.loop_seconds
            if site.repeated_bytes > site.bytes / 4:
                message = f"Every step uploads the same data again: {_details(site)}."
                remedy = "Put it on the device once, before the loop, with jax.device_put."
            elif site.count >= _MANY_ARRAYS * site.visits and site.source not in eager:
                message = (
                    f"Every step uploads {site.count // site.visits} arrays: {_details(site)}."
                )
                remedy = "Keep state on the device between steps, and stack a batch's rows first."
            elif site.bytes >= _LARGE_BATCH_BYTES * site.visits and is_slow and self.step:
                message = f"Every step waits to upload {_details(site)}."
                remedy = (
                    "Upload in a narrower dtype, prefetch in a thread, or keep it on the device."
                )
            else:
                continue
            yield self._in_time("upload", site, message, remedy, site.seconds)

    def _eager(self) -> Iterator[Finding]:
        """One a step, such as adding to a total, has nothing to be fused with."""
        for site in self.looping("eager"):
            if site.count < 2 * site.visits:
                continue
            scalars = self.tally.sites.get((site.source, "upload", ""))
            names = _details(site).replace("jit(", "").replace(")", "")
            each = f", {site.count / site.visits:.0f} a step" if site.in_a_row else ""
            message = f"The loop runs operations outside jit{each}: {names}."
            remedy = "Move them into a jitted function, which fuses them and starts them once."
            seconds = site.seconds + (scalars.seconds if scalars else 0)
            yield self._in_time("eager", site, message, remedy, seconds)

    def _recompiles(self) -> Iterator[Finding]:
        looping = self.looping("compile")
        for site in self.tally.sites.values():
            if site.kind != "compile" or not (site.name or site in looping):
                continue  # setting up runs each of JAX's own operations on many shapes
            causes = Counter({k: n for k, n in site.causes.items() if k != "first"})
            for kind, count in causes.most_common(1):
                least, remedy = _RECOMPILES[kind]
                if count >= least:
                    what = site.name or "An operation outside jit"
                    message = f"{what} was compiled again: {site.latest_cause[kind]}."
                    seconds = site.seconds * causes.total() / site.count
                    share = seconds / self.seconds
                    yield Finding(
                        "recompile", site.source, message, remedy, causes.total(), seconds, 0, share
                    )

    def _constants(self) -> Iterator[Finding]:
        lines = defaultdict(list)
        for site in self.tally.sites.values():
            if site.kind == "constant":
                lines[site.source].append(site)
        for source, sites in lines.items():
            largest = max(sites, key=lambda site: site.bytes)
            more = f", and so are {len(sites) - 1} more" if len(sites) > 1 else ""
            message = f"{largest.name}{more}. It is fixed into the program, with a copy of its own."
            size = sum(site.bytes for site in sites)
            remedy = "Pass it as an argument."
            yield self._in_memory("constant", source, message, remedy, largest.count, size)

    def _donations(self) -> Iterator[Finding]:
        for site, function in self.tally.functions.items():
            failed = [each for each in function.unreused if each.reason != HELD or site.count > 1]
            if (size := _total(failed)) >= _WASTED_BYTES:
                name, _, reason = max(failed, key=lambda waste: waste.bytes)
                more = len(failed) - 1
                message = f"{site.name} did not reuse the donated {name}: {reason}."
                message += f" Nor {more} more." if more else ""
                remedy = "Return it with the same shape and dtype, or do not donate it."
                if reason == HELD:
                    remedy = (
                        "Drop any NumPy view of it first: np.array copies, np.asarray does not."
                    )
                yield self._in_memory("donation", site.source, message, remedy, site.count, size)
            if (size := _total(function.donatable)) >= _WASTED_BYTES and site.count >= LEAST_RUNS:
                names = ", ".join(dict.fromkeys(waste.argument for waste in function.donatable))
                message = f"{site.name} holds two copies of {names}, of which only the new is used."
                remedy = "Donate it: give jit donate_argnames, or your library's option for that."
                yield self._in_memory("donation", site.source, message, remedy, site.count, size)

    def _growth(self) -> Iterator[Finding]:
        for source, (size, rate) in self.tally.leaks.items():
            message = f"Arrays made here pile up on the device, by {format_bytes(rate)} a step."
            remedy = "Find the list or closure that keeps them. Keep a summary, or a host copy."
            yield self._in_memory("growth", source, message, remedy, round(size / rate), size)

    def _exchanges(self) -> Iterator[Finding]:
        """A sharded step has to sum its gradients, so a reduction is no finding."""
        for site in self.looping("copy"):
            if site.bytes >= _EXCHANGED_BYTES * site.visits:
                message = f"Every step moves {_details(site)} between devices, outside the program."
                remedy = (
                    "Place it once as the step takes it, and give the step out_shardings to match."
                )
                yield self._in_time("resharding", site, message, remedy, site.seconds)
        for site, function in self.tally.functions.items():
            if site.count < LEAST_RUNS or function.program._devices == 1:
                continue
            moves = [each for each in function.program.collectives if "reduce" not in each.kind]
            if (size := sum(each.bytes for each in moves)) >= _EXCHANGED_BYTES:
                largest = max(moves, key=lambda each: each.bytes)
                message = f"Every run of {site.name} does an {largest.kind} of {largest.arrays[0]}"
                message += f", for {largest.origin}" if largest.origin else ""
                message += f", and {len(moves) - 1} more like it." if len(moves) > 1 else "."
                remedy = (
                    "Unless weights are sharded on purpose, split that array as the operation "
                    "needs it, by its sharding or by with_sharding_constraint."
                )
                yield self._in_memory("collective", site.source, message, remedy, site.count, size)


def _details(site: Site) -> str:
    shown = list(site.details)
    return ", ".join(shown[:3]) + (" and more" if len(shown) > 3 else "")


def _total(wastes: Sequence[Waste]) -> int:
    return sum(waste.bytes for waste in wastes)
