import contextlib
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from nnjax.models import Decoder
from nnjax.reference import Network

ROOT = Path(__file__).parent.parent
SHAPE = {"vocab": 17, "width": 16, "depth": 2, "heads": 4, "context": 12}
GPT2 = Decoder.gpt2(**SHAPE)
LLAMA = Decoder.llama(**SHAPE, kv_heads=2)
_WORDS = ("the", "quick", "brown", "fox", "naps", "by", "a", "café", "door.\n")
TEXT = " ".join(np.random.default_rng(0).choice(_WORDS, 600))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def random_params(model, seed=0):
    """Weights in which every leaf matters, which fresh biases and norms do not."""
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0)))
    return jax.tree.map(lambda leaf: rng.normal(0, 0.4, leaf.shape).astype(np.float32), shapes)


def lively_params(model):
    """Random weights whose greedy text depends on the whole window, rather than settling."""
    params = random_params(model)
    for norm in (
        params["final_norm"],
        *(params["blocks"][f"{n}_norm"] for n in ("attention", "feed_forward")),
    ):
        norm["scale"] += 2
    return params


def random_tokens(*shape, vocab=SHAPE["vocab"], seed=0):
    return np.random.default_rng(seed).integers(vocab, size=shape, dtype=np.int32)


def assert_close(actual, expected, tolerance=1e-4):
    def check(a, b):
        assert np.shape(a) == np.shape(b)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)

    jax.tree.map(check, actual, expected)


def assert_identical(actual, expected):
    def bits(x):
        x = np.asarray(x)
        return x.dtype, x.shape, x.tobytes()

    assert jax.tree.map(bits, actual) == jax.tree.map(bits, expected)


_compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: event.endswith("backend_compile_duration") and _compiled.append(event)
)


@contextlib.contextmanager
def compilations():
    """Yields a function that counts the compilations since the block began."""
    before = len(_compiled)
    yield lambda: len(_compiled) - before


def start_python(*arguments, cwd=None, env=None, stdin=None):
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONIOENCODING": "utf-8"} | (env or {})
    pipes = {
        "stdin": stdin,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "encoding": "utf-8",
    }
    return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=cwd, env=env, **pipes)


def run_python(*arguments, status=0, **options):
    with start_python(*arguments, **options) as process:
        output, errors = process.communicate()
    assert process.returncode == status, output + errors
    return subprocess.CompletedProcess(arguments, status, output, errors)


def run_nnjax(*arguments, **options):
    return run_python("-m", "nnjax", *arguments, **options)


@contextlib.contextmanager
def two(*arguments, second=(), out="run"):
    """`nnjax train` as two real processes, over loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = ("-m", "nnjax", "train", *arguments, "--out", out, "--backend", "cpu", "--json")
    command += ("--coordinator", address, "--processes", 2, "--process")
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(start_python(*command, *own, cwd="."))
            for own in ([0], [1, *second])
        ]
        for process in processes:
            stack.callback(process.kill)
        yield processes


def outside_data(variable, what):
    if not (path := os.environ.get(variable)):
        pytest.skip(f"Set {variable} to {what}")
    return Path(path).absolute()


def shakespeare():
    return outside_data("NNJAX_SHAKESPEARE", "the file of Tiny Shakespeare")


def need_nnx():
    if jax.__version_info__ >= (0, 12, 2):  # where Flax 0.12.12 cannot import its own NNX
        return pytest.importorskip("flax.nnx", exc_type=ImportError)
    return importlib.import_module("flax.nnx")


def need_compiler():
    return shutil.which("c++") or pytest.skip("The native kernels need a C++ compiler")


needs_telemetry = pytest.mark.skipif(
    jax.__version_info__ < (0, 10), reason="Telemetry needs jax 0.10 or newer"
)

NETWORKS = {  # between them, every activation and every loss
    "squared_error": ("relu", "glu", "sigmoid", "softmax"),
    "binary_cross_entropy": ("swiglu", "tanh", "identity"),
    "cross_entropy": ("gelu", "silu", "identity"),
}


def network_and_data(loss):
    activations = NETWORKS[loss]
    network = Network([4, *[6] * (len(activations) - 1), 3], activations, loss=loss)
    y = random_tokens(8, vocab=3) if loss == "cross_entropy" else np.abs(np.sin(normal(8, 3)))
    return network, normal(8, 4), y


A100 = "NVIDIA A100-SXM4-80GB"
H100, MI300X = "NVIDIA H100 80GB HBM3", "gfx942"


def pretend(kind):
    """A context in which JAX traces and lowers for a GPU that need not be here."""
    device = jax.sharding.AbstractDevice(kind, 132, "gpu")
    mesh = jax.sharding.AbstractMesh((1,), ("only",), abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


def pretend_nvidia_smi(folder, *lines):
    """A PATH on which the driver's program prints these."""
    (folder / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{x}'\n" for x in lines))
    (folder / "nvidia-smi").chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def on_hopper(dim):
    """The interpreter, on the tiling that Hopper's own attention pipeline has by default."""
    from pallas_kernels.mosaic import tilings

    with pretend(H100):
        return f"mosaic_interpret:{tilings.attention(dim, 'float16')[0]}"


def skip_unless_it_can_run(implementation, backend):
    """Judged by jax's version and the device alone, so that a kernel that is broken fails."""
    version, kind = jax.__version_info__, jax.devices()[0].device_kind
    needs = {
        "pallas_interpret": ("jax 0.10", version >= (0, 10)),
        "mosaic_interpret": ("jax 0.12", version >= (0, 12)),
        "triton": (
            "a GPU, and jax 0.10 to 0.12.1",
            backend in ("cuda", "rocm") and (0, 10) <= version < (0, 12, 2),
        ),
        "mosaic": ("an NVIDIA GPU, and jax 0.11", backend == "cuda" and version >= (0, 11)),
        "cudnn": ("an NVIDIA GPU", backend == "cuda"),
    }
    what, met = needs.get(implementation.split()[0], ("", True))
    if not met:
        pytest.skip(f"{implementation} needs {what}; this is {kind} with jax {jax.__version__}")


needs_kernels = pytest.mark.skipif(
    jax.__version_info__ < (0, 10), reason="The kernels need jax 0.10 or newer"
)
needs_triton = pytest.mark.skipif(
    not (0, 10) <= jax.__version_info__ < (0, 12, 2), reason="Triton needs jax 0.10 to 0.12.1"
)
needs_plugin = pytest.mark.skipif(
    jax.__version_info__ < (0, 11) or not importlib.util.find_spec("jax_cuda13_plugin"),
    reason="Needs jax 0.11 or newer, and the plan extra",
)


def named_leaves(tree):
    def name(path):
        return "/".join(jax.tree_util.keystr([step]).strip(".[]'") for step in path)

    return {name(path): x for path, x in jax.tree_util.tree_leaves_with_path(tree)}
