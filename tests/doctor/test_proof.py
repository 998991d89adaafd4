import json
import os
import time
from pathlib import Path

import pytest

from nnjax.bench.row_format import skip
from nnjax.doctor import proof
from nnjax.doctor.report import CheckResult, Proof
from tests import platforms
from tests.helpers import ROOT, needs_kernels, run_nnjax

pytestmark = pytest.mark.optimized
# Python runs this in each process that a proof starts. It spoils the norm's kernel alone.
PLANTED = """
import os, sys
if "nnjax.bench._kernel_trials" in sys.orig_argv:
    from pallas_kernels import norm
    right = norm.norm
    norm.norm = lambda *a, **k: {}
"""
WRONG = '__import__("jax").tree.map(lambda y: y * 1.1, right(*a, **k))'


def only(monkeypatch, *names, cases=()):
    """Of the real steps. With `cases`, the kernels' step takes just those, quickly."""
    every = proof.steps

    def narrowed(step):
        return step._replace(arguments=lambda seconds: [*step.arguments(seconds), *cases])

    monkeypatch.setattr(
        proof, "steps", lambda *x: [narrowed(s) for s in every(*x) if s.name in names]
    )


def test_the_main_job_and_the_answers_are_proved_and_written_as_they_come(tmp_path, monkeypatch):
    only(monkeypatch, "train", "generate", "answers")
    out, earlier = tmp_path / "proof.json", []
    found = proof.prove("cpu", out, None, lambda _: earlier.append(Proof.read(out)))
    assert found.verdict == "passed", found.table()
    assert Proof.read(out) == found
    assert [(each.verdict, len(each.findings)) for each in earlier] == [
        ("incomplete", n) for n in range(3)
    ]
    assert "decoding in int8" in {finding.name for finding in found.findings}
    assert "| train | 1 ok | held-out loss: " in found.table()


@needs_kernels
@pytest.mark.parametrize(("fault", "words"), [(WRONG, "error is above"), ("os.abort()", "died")])
def test_a_wrong_or_crashing_kernel_fails_the_proof_and_the_rest_goes_on(
    tmp_path, monkeypatch, fault, words
):
    (tmp_path / "sitecustomize.py").write_text(PLANTED.format(fault))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (tmp_path, ROOT))))
    only(monkeypatch, "kernels", cases=("--case", "rms_norm", "--quick"))
    found = proof.prove("cpu", tmp_path / "proof.json", None, lambda _: None)
    failed = [finding for finding in found.findings if finding.status == "failed"]
    assert found.verdict == "failed"
    assert all("_interpret" in finding.name and words in finding.detail for finding in failed)
    assert "| failed | rms_norm: conformance, pallas_interpret" in found.table()
    assert (found.findings[-1].step, found.finished) == ("kernels", True)
    assert any(f.status == "ok" and f.detail.endswith("of the ceiling") for f in found.findings)


SAYS = """print('{"name": "one", "status": "ok"}', flush=True)\n"""


@pytest.mark.parametrize(
    ("script", "optional", "last"),
    [
        (SAYS + "import os; os.abort()", False, "failed"),
        (SAYS + "raise SystemExit('no luck')", False, "failed"),
        ("pass", False, "failed"),
        (SAYS + "import os; os.system('sleep 600')", False, "late"),
        (SAYS + "import os; os.system('sleep 600')", True, "skipped"),
    ],
)
def test_a_step_that_dies_says_nothing_or_hangs(tmp_path, monkeypatch, script, optional, last):
    (tmp_path / "step.py").write_text(script)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    step = proof.Step("step", 1, lambda seconds: ["step"], lambda x: CheckResult(**x), optional)
    started = time.monotonic()
    statuses = [
        each.status for each in proof.run_step(step, 1, 2 if "sleep" in script else 60, tmp_path)
    ]
    assert statuses == ["ok"] * ("print" in script) + [last]
    assert time.monotonic() - started < 300  # its own child was stopped too


def test_a_gpus_timings_are_stored_and_a_tpu_has_no_kernels():
    [kernels] = [step for step in proof.steps("cuda", Path()) if step.name == "kernels"]
    assert "--save" in kernels.arguments(60)
    assert "kernels" not in [step.name for step in proof.steps("tpu", Path())]


def test_a_measurement_that_broke_off_is_no_pass():
    [step] = [step for step in proof.steps("cuda", Path()) if step.name == "1B decoding"]
    rows = [skip("bandwidth", name, "cuda", "Why not.") for name in ("nnjax", "torch")]
    assert [step.read(row.to_json()).status for row in rows] == ["failed", "skipped"]


def test_a_failures_text_stays_in_its_cell():
    finding = CheckResult("a|b", "failed", "<img>\n| c", "step")
    table = Proof("cpu", ["x"], {}, "", findings=[finding]).table()
    assert table.splitlines()[-1] == r"|  | failed | a\|b: \<img> \| c |"


def test_the_command_keeps_an_earlier_report_and_says_when_time_ran_out(tmp_path):
    command = "doctor", "--prove", "--backend", "cpu", "--minutes", 0.001, "--json"
    assert json.loads(run_nnjax(*command, cwd=tmp_path, status=1).stdout)["verdict"] == "incomplete"
    again = run_nnjax(*command, "--out", "runs/proof-1.json", cwd=tmp_path, status=1)
    assert "exists" in again.stderr


def test_the_platform_table_says_only_what_the_committed_reports_do():
    assert platforms.table() in platforms.README.read_text(encoding="utf-8"), (
        "python -m tests.platforms"
    )
    assert "| `cpu` | passed |" in platforms.table()


def test_the_notebook_runs_the_command(tmp_path, monkeypatch, capsys):
    cells = json.loads((ROOT / "examples/prove_a_gpu.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    monkeypatch.chdir(tmp_path)
    exec(code.replace('"cuda", 25', '"cpu", 0.001'), {})
    assert "**incomplete** on cpu" in capsys.readouterr().out
