import json
import os

import jax
import pytest

from nnjax import ops
from nnjax._conformance import Case
from nnjax.doctor import _machine, _numerics, examine
from nnjax.ops import gelu
from nnjax.runtime import BACKENDS
from tests.helpers import ROOT, pretend_nvidia_smi, run_nnjax


def doctor(*arguments, **options):
    return json.loads(run_nnjax("doctor", "--json", *arguments, **options).stdout)


@pytest.mark.core
def test_a_working_backend_passes(backend):
    report = doctor("--backend", backend)
    assert (report["ok"], report["backend"]) == (True, backend)
    assert report["versions"]["jax"] == jax.__version__
    assert report["backends"][backend]["status"] == "available"
    assert all(check["error"] < 1e-4 for check in report["ops"])
    assert all(check["error"] > 0 for check in report["ops"] if check["op"] != "top_k")
    fast = {name for name in ops.__all__ if "implementation" in getattr(ops, name).__annotations__}
    assert report["kernels"].keys() == fast - {"search"}  # whose kernel is top_k's
    if jax.__version_info__ < (0, 10):
        assert "needs jax 0.10" in report["telemetry"]["reason"]
    elif backend != "metal":
        assert report["telemetry"]["status"] == "ok"
    assert f'make test ARGS="--backend {backend}"' in report["verify"]


def test_the_page_for_people():
    page = run_nnjax("doctor", "--backend", "cpu", env={"CXX": "no-such-compiler"}).stdout
    assert "CPU: off; the C++ compiler no-such-compiler was not found" in page
    assert all(part in page for part in ("cpu    available", "attention", "self-test", "make test"))


@pytest.fixture
def no_gpu():
    if any(_machine.plugins(name) or _machine.hardware(name) for name in BACKENDS[1:]):
        pytest.skip("This machine has a real GPU or plugin")


def test_a_named_backend_that_is_absent_fails_with_its_install_command(no_gpu):
    report = doctor("--backend", "rocm", status=1)
    assert (report["ok"], report["backend"], report["ops"]) == (False, "rocm", [])
    assert '[rocm]"' in report["backends"]["rocm"]["remedy"]


@pytest.mark.parametrize(
    ("fault", "reason", "cpu"),
    [
        ("raise OSError('libcudnn.so.9 is missing')", "libcudnn.so.9 is missing", "available"),
        ("import os; os._exit(70)", "ended with status 70", "broken"),
    ],
)
def test_a_broken_plugin_is_named_with_its_fault(no_gpu, tmp_path, fault, reason, cpu):
    files = {
        "jax_cuda13_plugin-1.0.dist-info/METADATA": "Name: jax_cuda13_plugin\nVersion: 1.0\n",
        "jax_plugins/xla_cuda13/__init__.py": f"def initialize():\n    {fault}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    path = os.pathsep.join(map(str, (ROOT, tmp_path)))
    report = doctor(env={"PYTHONPATH": path}, status=int(cpu == "broken"))
    cuda = report["backends"]["cuda"]
    assert (cuda["status"], report["backends"]["cpu"]["status"]) == ("broken", cpu)
    assert cuda["reason"].startswith("jax-cuda13-plugin 1.0 did not start")
    assert reason in cuda["reason"]


def test_a_gpu_without_its_plugin_is_noticed(no_gpu, tmp_path, monkeypatch):
    for name, vendor, kind in (("gpu", "0x10de", "0x030200"), ("audio", "0x1002", "0x040300")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "vendor").write_text(vendor + "\n")
        (tmp_path / name / "class").write_text(kind + "\n")
    monkeypatch.setattr(_machine, "_PCI", tmp_path)
    cuda = examine.try_backend("cuda")
    assert (cuda["status"], examine.try_backend("rocm")["status"]) == ("no plugin", "absent")
    assert "an NVIDIA GPU" in cuda["reason"]
    assert "[cuda]" in cuda["remedy"]


@pytest.mark.parametrize(
    ("line", "extra", "cause"),
    [
        ("Tesla V100-SXM2-16GB, 7.0, 580.65.06", "cuda12", "this Tesla V100"),
        ("Tesla P100-PCIE-16GB, 6.0, 560.35.03", "cuda12", "this Tesla P100"),
        ("Tesla T4, 7.5, 550.54.15", "cuda12", "driver 550"),
        ("Tesla T4, 7.5, 580.65.06", "cuda", "an NVIDIA GPU"),
        ("Failed to initialize NVML", "cuda", "an NVIDIA GPU"),
    ],
)
def test_the_extra_that_is_named_supports_the_card(
    no_gpu, tmp_path, monkeypatch, line, extra, cause
):
    monkeypatch.setenv("PATH", pretend_nvidia_smi(tmp_path, line))
    remedy = examine.try_backend("cuda")["remedy"]
    assert remedy.endswith(f'[{extra}]"')
    assert cause in remedy


@pytest.mark.parametrize(("device", "status"), [("0x0063", "no plugin"), ("0x0042", "absent")])
def test_a_tpu_is_told_from_googles_network_card(no_gpu, tmp_path, monkeypatch, device, status):
    (tmp_path / "slot").mkdir()
    for name, text in {"vendor": "0x1ae0", "device": device, "class": "0xff0000"}.items():
        (tmp_path / "slot" / name).write_text(text + "\n")
    monkeypatch.setattr(_machine, "_PCI", tmp_path)
    found = examine.try_backend("tpu")
    assert (found["status"], found["remedy"][-6:]) == (status, '[tpu]"')


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: gelu(x, approximate=True),
        lambda x: jax.lax.stop_gradient(gelu(x)),
        lambda x: gelu(x) * float("nan"),
        lambda x: x.no_such_operation,
    ],
    ids=["value", "gradient", "nan", "error"],
)
def test_the_numerical_check_can_fail(monkeypatch, wrong):
    monkeypatch.setattr(_numerics, "ordinary_cases", lambda: [Case("gelu", "", [(16, 64)])])
    monkeypatch.setattr(ops, "gelu", lambda x, implementation: wrong(x))
    assert [check.status for check in _numerics.check_ops()] == ["failed"]
