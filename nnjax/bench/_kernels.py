"""The kernels suite: the conformance cases on this device, then every tiling beside its peers."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import product
from queue import SimpleQueue
from typing import Any

import jax.numpy as jnp

from nnjax import _conformance
from nnjax._conformance import TOLERANCES, ordinary_cases
from nnjax.bench import _long_attention
from nnjax.bench._workers import Message, Worker
from nnjax.bench._workloads import Workload, workloads
from nnjax.bench.plan import BenchPlan
from nnjax.bench.row_format import Row, skip
from nnjax.ops import kernel_timings
from nnjax.ops.catalog import OPERATIONS, WITH_KERNELS
from nnjax.ops.kernel_timings import KernelTiming, Work, jax_series
from nnjax.runtime import Backend

_LONG = "long_attention"
CASES = (*WITH_KERNELS, _LONG)
QUICK_CASES = ("rms_norm",)
_MINUTES = 7.5
_ON_A_GPU = ("xla", "cudnn", "triton", "mosaic")
_SIMULATED = ("pallas_interpret", "mosaic_interpret")
_MOST_WORKERS = 8  # each holds about half a gigabyte of a GPU
_PATIENCE = 90  # seconds for one task


def run(plan: BenchPlan, backend: Backend, cases: Sequence[str]) -> Iterator[list[Row]]:
    """With the plan's `save`, the timings are then stored for `auto`."""
    if backend.name == "tpu":  # which the workers could not share with this process either
        yield [skip(case, "nnjax", "tpu", "There are no kernels for a TPU.") for case in cases]
        return
    ops = [case for case in cases if case != _LONG]
    suite = Suite(backend, ops, plan.quick, plan.minutes or _MINUTES, plan.cores, plan.say)
    if ops:
        yield from suite.run()
    if _LONG in cases and backend.name == "cpu":
        plan.say("Timing long attention")
        yield from _long_attention.run(plan.threads)
    if plan.save:
        kernel_timings.save(suite.records)
        plan.say(f"Stored {len(suite.records)} timings in {kernel_timings.user_file()}")


@dataclass
class Suite:
    """One run. Off a GPU it is a rehearsal: small sizes, with the interpreters for the kernels."""

    backend: Backend
    ops: Collection[str] = WITH_KERNELS
    quick: bool = False
    minutes: float = _MINUTES
    cores: int = 1
    say: Callable[[str], None] = lambda message: None
    # What `auto` may go by; filled by `run`.
    records: list[KernelTiming] = field(default_factory=list)

    @property
    def rehearsal(self) -> bool:
        """Whether no kernel can really run."""
        return self.backend.name not in ("cuda", "rocm")

    def run(self) -> Iterator[list[Row]]:
        """The rows, within `minutes`. Only what passed every case is timed."""
        start = time.monotonic()
        seconds = 60 * self.minutes
        if self.rehearsal:
            self.say("No NVIDIA or AMD GPU, so this is a rehearsal; its timings mean nothing.")
        passed: dict[str, list[str]] = defaultdict(list)
        for (op, name), answers in self._check_all(start + 0.6 * seconds).items():
            row = self._summary(op, name, answers)
            yield [row]
            if row.status == "ok" and name != "mosaic_interpret":  # that takes seconds a call
                passed[op].append(name)
        with self._worker() as worker:
            yield from self._time_all(worker, passed, start + seconds)

    def _worker(self) -> Worker:
        return Worker("nnjax.bench._kernel_trials", self.backend.name)

    def _check_all(self, deadline: float) -> dict[tuple[str, str], list[Message]]:
        cases = ordinary_cases() if self.quick else _conformance.CASES
        names = _ON_A_GPU + (_SIMULATED if self.rehearsal else ())
        answers: dict[tuple[str, str], list[Message]] = {}
        tasks: SimpleQueue[Any] = SimpleQueue()
        for case, name, dtype in product(cases, names, ["bfloat16"] if self.quick else TOLERANCES):
            if case.op in self.ops and name in OPERATIONS[case.op].names:
                tasks.put((case, name, dtype, answers.setdefault((case.op, name), [])))
        self.say(f"Checking {tasks.qsize()} cases against float64")

        def work() -> None:
            with self._worker() as worker:
                for case, name, dtype, so_far in iter(tasks.get, None):
                    if all(answer["status"] != "lost" for answer in so_far):  # it may hang again
                        index = _conformance.CASES.index(case)
                        task = {"case": index, "implementation": name, "dtype": dtype}
                        answer = worker.ask(
                            {"task": "check", **task}, patience=_PATIENCE, deadline=deadline
                        )
                        so_far.append(answer | {"case": f"{case.label}, {dtype}"})

        count = min(self.cores, _MOST_WORKERS, tasks.qsize())
        with ThreadPoolExecutor(count) as pool:
            for _ in range(count):
                tasks.put(None)
            try:
                for running in [pool.submit(work) for _ in range(count)]:
                    running.result()
            finally:
                deadline = 0  # after Ctrl-C, no further task starts
        return answers

    def _summary(self, op: str, name: str, answers: list[Message]) -> Row:
        row = Row(f"{op}: conformance", name, self.backend.name)
        counts = Counter(answer["status"] for answer in answers)
        row.error = max((answer["error"] for answer in answers if "error" in answer), default=None)
        if bad := [answer for answer in answers if answer["status"] in ("failed", "lost")]:
            row.status = "failed"
            row.reason = "; ".join(f"{answer['case']}: {answer['reason']}" for answer in bad[:3])
        elif counts["late"] or not counts["ok"]:
            row.status = "skipped"
            row.reason = "out of time" if counts["late"] else answers[0]["reason"]
        else:
            refused = f", {counts['skipped']} refused" if counts["skipped"] else ""
            row.note = f"{counts['ok']} passed{refused}"
        return row

    def _time_all(
        self, worker: Worker, passed: dict[str, list[str]], deadline: float
    ) -> Iterator[list[Row]]:
        answer = worker.ask({"task": "ceilings"}, patience=_PATIENCE, deadline=deadline)
        rates = answer.get("rates", {})
        for name, rate in rates.items():
            if name == "copy":
                yield [Row("ceiling", name, self.backend.name, value=rate / 1e9, unit="GB/s")]
            else:
                subject = f"{name} product"
                yield [
                    Row("ceiling", subject, self.backend.name, value=rate / 1e12, unit="TFLOP/s")
                ]

        for index, workload in self._in_turn():
            if "xla" not in (names := passed[workload.case.op]):
                answer = {
                    "status": "skipped",
                    "reason": "XLA's implementation, the yardstick, did not pass",
                }
            else:
                self.say(f"Timing {workload}")
                task = {"task": "measure", "index": index, "names": names}
                answer = worker.ask(task, patience=_PATIENCE, deadline=deadline)
            if "results" not in answer:
                status = "skipped" if answer["status"] in ("late", "skipped") else "failed"
                yield [
                    Row(str(workload), "all", self.backend.name, status, reason=answer["reason"])
                ]
                continue
            yield list(self._rows(workload, answer["results"], rates))
            times = {
                name: result["value"]
                for name, result in answer["results"].items()
                if "value" in result
            }
            times.pop("PyTorch", None)
            if "xla" in times and not self.rehearsal:
                device = self.backend.devices[0].device_kind
                self.records.append(
                    KernelTiming(device, jax_series(), Work(**answer["work"]), times)
                )

    def _in_turn(self) -> list[tuple[int, Workload]]:
        """Every operation's first workload, then every second one: a deadline starves none."""
        seen: Counter[str] = Counter()
        turns = []
        for index, workload in enumerate(workloads(small=self.rehearsal)):
            if (op := workload.case.op) in self.ops and not (self.quick and seen[op]):
                turns.append((seen[op], index, workload))
                seen[op] += 1
        return [(index, workload) for _, index, workload in sorted(turns)]

    def _rows(
        self, workload: Workload, results: dict[str, Message], rates: Message
    ) -> Iterator[Row]:
        amount = workload.flops or workload.entries * jnp.dtype(workload.dtype).itemsize
        ceiling = rates.get(workload.dtype if workload.flops else "copy")
        for name, result in results.items():
            row = Row(str(workload), name, self.backend.name, peer=name == "PyTorch", **result)
            if row.value and ceiling:
                row.share = amount / (1e-6 * row.value) / ceiling
            if row.value and name != "xla" and (xla := results["xla"].get("value")):
                row.note = f"{xla / row.value:.2f} times as fast as XLA"
            yield row
