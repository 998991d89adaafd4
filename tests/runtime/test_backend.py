import jax
import pytest

from nnjax.errors import BackendError, InputError
from nnjax.runtime import select_backend
from tests.helpers import ROOT, run_python

pytestmark = pytest.mark.core

EXTRAS = {"cuda": "cuda", "rocm": "rocm", "metal": "mps", "tpu": "tpu"}


def pretend(monkeypatch, *plugins):
    """A machine with these plugins, whose devices are the CPU's."""
    cpu = jax.local_devices(backend="cpu")

    def devices(backend):
        if backend not in ("cpu", *plugins):
            raise RuntimeError(f"Unknown backend {backend}")
        return cpu

    monkeypatch.setattr(jax, "devices", devices)


def test_a_named_backend_holds_what_is_put(backend):
    chosen = select_backend(backend)
    (device,) = jax.device_put(1.0, chosen.replicated).devices()
    platforms = {"cuda": ["gpu"], "rocm": ["gpu"], "metal": ["METAL", "mps"]}
    assert chosen.name == backend
    assert device.platform in platforms.get(backend, [backend])


@pytest.mark.parametrize(
    ("plugin", "name"),
    [("cuda", "cuda"), ("rocm", "rocm"), ("METAL", "metal"), ("mps", "metal"), ("tpu", "tpu")],
)
def test_auto_prefers_a_gpu_and_no_gpu_stands_in_for_another(monkeypatch, plugin, name):
    pretend(monkeypatch, plugin)
    assert select_backend("auto").name == name
    assert select_backend("auto").donates == (name != "metal")
    for other in EXTRAS.keys() - {name}:
        with pytest.raises(
            BackendError, match=rf"(?s){other} backend is not .*pip install .*\[{EXTRAS[other]}\]"
        ):
            select_backend(other)


def test_auto_says_that_it_fell_back(monkeypatch):
    pretend(monkeypatch)
    assert str(select_backend("auto")) == "cpu (1 x host device); no GPU or TPU found"
    assert not select_backend("cpu").reason


def test_a_machine_without_the_tpu_library_is_not_told_of_it():
    script = "import nnjax; print(nnjax.runtime.select_backend().reason)"
    assert "libtpu" not in run_python("-c", script, env={"JAX_PLATFORMS": ""}).stdout


BROKEN_PLUGIN = """
import jax, jax.extend.backend, nnjax
def fail(): raise RuntimeError("driver too old")
jax.extend.backend.register_backend_factory("cuda", fail, priority=400, fail_quietly=False)
try:
    print(nnjax.runtime.select_backend("{}"))
except nnjax.errors.BackendError as error:
    print("refused:", error)
"""


@pytest.mark.parametrize(("name", "start"), [("auto", "cpu"), ("cuda", "refused")])
def test_a_broken_plugin_is_reported_in_its_own_words(name, start):
    script = "import jax._src.hardware_utils as h; h.has_visible_nvidia_gpu = lambda: True\n"
    output = run_python("-c", script + BROKEN_PLUGIN.format(name), env={"JAX_PLATFORMS": ""}).stdout
    assert output.startswith(start)
    assert "driver too old" in output


def test_unknown_names_and_missing_devices_are_refused():
    with pytest.raises(InputError, match="auto, cpu, cuda, rocm, metal, tpu; got 'gpu'"):
        select_backend("gpu")
    with pytest.raises(BackendError, match=r'there are 2.*"jax_num_cpu_devices", 3'):
        select_backend("cpu", 3)


def test_importing_changes_nothing():
    script = """
import sys, nnjax
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
for name in nnjax.__all__:
    getattr(nnjax, name)
assert before.items() <= jax.config.values.items()
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
print(len(jax.devices("cpu")))
"""
    assert run_python("-c", script).stdout == "3\n"


def test_pytest_skips_an_absent_backend_unless_it_is_asked_for():
    arguments = ("-m", "pytest", "-rs", f"{__file__}::test_a_named_backend_holds_what_is_put")
    options = {"cwd": ROOT, "env": {"JAX_PLATFORMS": "cpu"}}
    output = run_python(*arguments, **options).stdout
    assert "1 passed, 4 skipped" in output
    assert "The cuda backend is not available" in output
    refused = run_python(*arguments, "--backend", "cuda", status=4, **options)
    assert "The cuda backend is not available" in refused.stderr
