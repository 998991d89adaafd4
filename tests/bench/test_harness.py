import time

import jax
import numpy as np
import pytest

from nnjax import telemetry
from nnjax.bench import _harness
from nnjax.bench._harness import Contestant, Pace, Timing, contest
from nnjax.bench.row_format import Row
from nnjax.bench.runner import add_speedups
from tests.helpers import needs_telemetry


def test_a_timing_is_numpys_median_and_interquartile_range():
    times = np.random.default_rng(0).exponential(size=41).tolist()
    low, middle, high = np.percentile(times, [25, 50, 75])
    as_time, as_rate = (Timing.of(times).fields(unit, 8) for unit in ("ms/token", "tokens/s"))
    assert (as_time["value"], as_time["spread"]) == pytest.approx(
        (125 * middle, 125 * (high - low))
    )
    assert (as_rate["value"], as_rate["samples"]) == (pytest.approx(8 / middle), 41)
    assert Timing.of([2.0]).fields("s")["spread"] is None


@needs_telemetry
def test_compiling_warming_up_and_counting_stay_out_of_the_timings(monkeypatch):
    clock, calls, x = [0.0], [], np.ones(3, np.float32)
    monkeypatch.setattr(_harness, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))

    def call():
        calls.append(bool(telemetry.scopes._scopes._open))
        clock[0] += 100 if len(calls) == 1 else 50 if calls[-1] or len(calls) % 2 == 0 else 2
        jax.device_get(jax.device_put(x))

    (row,) = contest("case", "cpu", {"ours": Contestant(call, "s")}, {}, Pace(3, 0))
    assert (row.value, row.spread, row.samples, row.compile_seconds) == (2, 0, 3, 98)
    assert calls == [False] * 7 + [True] * 2
    assert (row.counters["upload_bytes"], row.counters["readbacks"]) == (12, 1)


def test_what_is_wrong_or_absent_is_not_timed():
    def broken():
        raise OSError("no compiler\nand much else")

    errors = {"right": 1e-3, "wrong": 0.5, "nan": np.nan}
    ours = {n: Contestant(time.time, error=x.__float__, tolerance=0.1) for n, x in errors.items()}
    peers = {"absent": "not installed", "broken": Contestant(broken)}
    rows = contest("case", "cpu", ours, peers, Pace(2, 0))
    assert [(row.status, row.reason, row.value is None, row.peer) for row in rows] == [
        ("ok", "", False, False),
        ("failed", "the error is above 0.1", True, False),
        ("failed", "a result is not finite", True, False),
        ("skipped", "not installed", True, True),
        ("skipped", "no compiler", True, True),
    ]
    with pytest.raises(OSError, match="no compiler"):
        contest("case", "cpu", {"ours": Contestant(broken)}, {}, Pace())


@pytest.mark.parametrize(("unit", "value"), [("ms", lambda t: t), ("tokens/s", lambda t: 1 / t)])
def test_speedups_are_over_the_cpu_and_over_the_peers_of_the_same_backend(unit, value):
    def rows(backend, **times):
        made = [Row("c", name, backend, value=value(t), unit=unit) for name, t in times.items()]
        for row in made:
            row.peer = row.subject == "torch"
        return made

    cpu, gpu = rows("cpu", f32=12, bf16=8, torch=24), rows("cuda", f32=3, fp16=1, torch=2)
    cpu.append(Row("c", "memory reads", "cpu", value=30, unit="GB/s", peer=True))
    add_speedups(cpu, [])
    only_on_cpu = Row("c", "NumPy", "cpu", value=1, unit=unit, peer=True)
    add_speedups(gpu, [Row("another", "f32", "cpu", value=1, unit=unit), only_on_cpu, *cpu])
    assert [row.speedup_over_cpu for row in cpu + gpu] == pytest.approx([1, 1, 1, 1, 4, 8, 12])
    assert [row.speedup_over_peers for row in cpu[:3] + gpu[1:]] == [
        *({"torch": pytest.approx(2)}, {"torch": pytest.approx(3)}, {}),
        *({"torch": pytest.approx(2)}, {}),
    ]
