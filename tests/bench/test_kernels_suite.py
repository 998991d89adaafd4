import json
import time
from itertools import chain
from types import SimpleNamespace

import jax
import pytest

from nnjax import ops
from nnjax._conformance import CASES
from nnjax.bench import _kernel_trials, _kernels
from nnjax.bench._workers import Worker
from nnjax.bench._workloads import workloads
from nnjax.ops import kernel_timings
from nnjax.ops.catalog import variants
from nnjax.ops.gpu_kernels import Kernel
from nnjax.runtime import Backend
from pallas_kernels.target import Target
from tests.helpers import H100, needs_kernels, needs_triton, pretend, run_nnjax

pytestmark = needs_kernels


def test_a_rehearsal_checks_then_times_every_tiling_and_keeps_the_rows(tmp_path):
    flags = ("--quick", "--case", "rms_norm", "--backend", "cpu", "--minutes", 5)
    done = run_nnjax("bench", "kernels", *flags, cwd=tmp_path)
    rows = list(map(json.loads, (tmp_path / "runs/kernels.ndjson").read_text().splitlines()))
    rows = [row for row in rows if row["backend"] == "cpu"]
    assert "rehearsal" in done.stderr
    assert all(row["subject"] in done.stdout for row in rows)

    simulated = "ok" if jax.__version_info__ >= (0, 12) else "skipped"
    checked = {row["subject"]: row for row in rows if row["case"].endswith("conformance")}
    assert [row["status"] for row in checked.values()] == [
        "ok",
        "skipped",
        "skipped",
        "ok",
        simulated,
    ]
    assert "needs an NVIDIA or AMD GPU" in checked["triton"]["reason"]
    (copy,) = (row["value"] for row in rows if row["subject"] == "copy")
    timed = [row for row in rows if row["case"].endswith("bfloat16") and row["status"] == "ok"]
    assert sum(row["subject"].startswith("pallas_interpret:") for row in timed) == 3
    for row in timed:  # five passes over 16 x 4096 entries of two bytes
        assert row["share"] == pytest.approx(5 * 16 * 4096 * 2 / (1e3 * row["value"]) / copy)
        assert row["peer"] or row["counters"]["executions"] == 1
        assert 0 < row["error"] < 2e-2


def test_a_wrong_tiling_is_reported_and_not_timed(monkeypatch):
    bind = Kernel.bind

    def spoil(kernel, chosen, work):
        run = bind(kernel, chosen, work)
        factor = 1.1 if "w4" in chosen.tiling else 1
        return lambda *inputs, **options: factor * run(*inputs, **options)

    monkeypatch.setattr(Kernel, "bind", spoil)
    index = next(i for i, load in enumerate(workloads(True)) if load.case.op == "rms_norm")
    with jax.default_device(jax.devices("cpu")[0]):
        answer = _kernel_trials.measure(index, ["pallas_interpret"])
    kernels = [result for name, result in answer["results"].items() if ":" in name]
    assert answer["status"] == "failed"
    assert [(r["status"], "value" in r) for r in kernels] == [
        ("ok", True),
        ("failed", False),
        ("ok", True),
    ]


class ScriptedGpu:
    """Answers as a GPU would on which Triton's RMSNorm is fast and its LayerNorm is wrong."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def ask(self, task, **limits):
        if task["task"] == "check":
            op = CASES[task["case"]].op
            wrong = (op, task["implementation"], task["dtype"]) == (
                "layer_norm",
                "triton",
                "float16",
            )
            return {"status": "failed" if wrong else "ok", "error": 0.0, "reason": "wrong"}
        if task["task"] == "ceilings":
            return {"status": "ok", "rates": {"copy": 3e12}}
        load = workloads(False)[task["index"]]
        rows, width = load.case.shapes[0]
        work = ops.kernel_timings.Work(
            load.case.op, load.dtype, width, rows, "".join(load.case.named)
        )
        names = [
            each
            for name in task["names"]
            for each in variants(name, work, Target("cuda", H100))[-1:]
        ]
        names = [name for name in names if "mosaic" not in name] + ["PyTorch"]
        results = {name: {"value": 9.0 - i} for i, name in enumerate(names)}
        return {"status": "ok", "work": vars(work), "results": results}


@needs_triton
def test_only_what_passed_every_case_reaches_auto(tmp_path, monkeypatch):
    monkeypatch.setenv("NNJAX_KERNEL_TIMINGS", str(tmp_path / "timings.json"))
    monkeypatch.setattr(_kernels, "Worker", lambda *command: ScriptedGpu())
    gpu = Backend("cuda", (SimpleNamespace(device_kind=H100),))
    suite = _kernels.Suite(gpu, ["rms_norm", "layer_norm"])
    failed = [(row.case, row.subject) for row in chain(*suite.run()) if row.status == "failed"]
    assert failed == [("layer_norm: conformance", "triton")]

    kernel_timings.save(suite.records)
    with pretend(H100):
        (rms,) = ops.explain(ops.rms_norm, jax.ShapeDtypeStruct((8, 1024, 4096), "bfloat16"))
        (layer,) = ops.explain(ops.layer_norm, jax.ShapeDtypeStruct((65536, 768), "bfloat16"))
    assert (rms.implementation, layer.implementation) == ("triton:1x4096w16s1", "xla")


def test_a_worker_outlives_a_crash_and_a_hang(tmp_path, monkeypatch):
    (tmp_path / "child.py").write_text(
        "import json, os, sys, time\n"
        "for task in map(json.loads, sys.stdin):\n"
        "    task == 'crash' and sys.exit('illegal address')\n"
        "    task == 'hang' and time.sleep(600)\n"
        "    print(json.dumps({'status': 'ok', 'pid': os.getpid()}), flush=True)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Worker("child") as worker:

        def ask(task, patience=60, seconds=600):
            return worker.ask(task, patience=patience, deadline=time.monotonic() + seconds)

        assert (first := ask("work")) == ask("work")
        assert ask("crash") == {"status": "lost", "reason": "the process died: illegal address"}
        assert ask("hang", patience=1) == {"status": "lost", "reason": "no answer in 1 s"}
        assert ask("hang", seconds=0.3)["status"] == ask("work", seconds=0)["status"] == "late"
        assert ask("work")["pid"] != first["pid"]
