"""The kernels lower for CUDA and ROCm anywhere, and compile to machine code where the plugin is."""

import json
import re
from functools import partial

import jax
import pytest

from nnjax._conformance import CASES, ordinary_cases
from nnjax.ops.catalog import OPERATIONS, WITH_KERNELS
from tests.helpers import A100, H100, MI300X, ROOT, needs_plugin, needs_triton, pretend, run_python

ATTENTION = {"attention", "attention_dq", "attention_dkv"}
NORM = {"norm", "norm_backward"}
TRAINING = ATTENTION | NORM | {"linear", "cross_entropy", "cross_entropy_backward"}
DECODING = {"decode_attention", "norm", "linear"}


def mosaic(names):
    return {f"{name}_mosaic_gpu_kernel" for name in names}


@needs_triton
@pytest.mark.parametrize(("platform", "kind"), [("cuda", H100), ("rocm", MI300X)])
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=str(case), marks=[pytest.mark.core] * (case in ordinary_cases()))
        for case in CASES
        if case.op in WITH_KERNELS
    ],
)
def test_triton_kernels_lower(case, platform, kind):
    inputs = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in case.shapes]
    dy = jax.eval_shape(partial(case.forward, "xla"), case.arrays, *inputs)
    with pretend(kind):
        traced = jax.jit(partial(case.both_ways, "triton")).trace(case.arrays, dy, *inputs)
        assert "triton" in traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.core
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="Older ones are compiled whole")
@pytest.mark.parametrize(("kind", "capability"), [(A100, (8, 0)), (H100, (9, 0))])
def test_mosaic_kernels_lower_on_the_newest_jax(kind, capability, monkeypatch):
    from jax.experimental.mosaic.gpu import utils

    monkeypatch.setattr(utils, "_infer_arch", lambda: capability)
    for case in ordinary_cases():
        if "mosaic" in OPERATIONS[case.op].names:
            inputs = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in case.shapes]
            dy = jax.eval_shape(partial(case.forward, "xla"), case.arrays, *inputs)
            with pretend(kind):
                traced = jax.jit(partial(case.both_ways, "mosaic")).trace(case.arrays, dy, *inputs)
                assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def compile_for(program, gpu="h100"):
    """Each program's report, and for each kernel the most registers and spilled bytes."""
    verbose = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "subprocess_compilation=3"}
    env = verbose | {"MOSAIC_GPU_DUMP_PTXAS": "1", "JAX_DEFAULT_MATMUL_PRECISION": "default"}
    done = run_python("-m", "tests.kernels.offline", program, gpu, env=env, cwd=ROOT)
    reports = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    pattern = r"properties for (\w+)\n.* (\d+) bytes spill stores.*\n.*Used (\d+) registers"
    kernels = {}
    for name, spilled, registers in re.findall(pattern, done.stdout + done.stderr):
        name = re.sub(r"_+\d+$", "", name)
        kernels[name] = max(kernels.get(name, (0, 0)), (int(spilled), int(registers)))
    assert "Potential Performance Loss" not in done.stdout + done.stderr  # serialized wgmma
    return reports, kernels


TRITON_PROGRAMS = {
    "gpt2-triton-f32": TRAINING | {"embed_backward"},
    "llama-triton": TRAINING | {"embed_backward"},
    "decode-triton": DECODING | {"top_k"},
    "widest-triton": ATTENTION | NORM | {"decode_attention"},
    "functions-triton": ATTENTION,
    "primitives-triton": set(),
}
MOSAIC_PROGRAMS = {
    "gpt2-mosaic-two-gpus": mosaic(TRAINING),
    "llama-mosaic": mosaic(TRAINING),
    "decode-mosaic": mosaic(DECODING),
    "widest-mosaic": mosaic(ATTENTION | NORM | {"decode_attention"}),
    "functions-mosaic": mosaic(ATTENTION),
}


def programs():
    slow = [pytest.mark.acceptance]
    for program, expected in TRITON_PROGRAMS.items():
        yield pytest.param(program, "h100", expected)
    yield pytest.param("primitives-mosaic", "h100", set())
    yield pytest.param("benchmark-triton", "h100", TRAINING - {"linear"}, marks=slow)
    for card in ("a100", "rtx4090", "h100", "b200", "rtx5090"):
        for program, expected in MOSAIC_PROGRAMS.items():
            yield pytest.param(program, card, expected, marks=slow * (card not in ("a100", "h100")))
        # Every tiling must fit the shared memory. One that spills is left to lose its race.
        yield pytest.param("benchmark-mosaic", card, set(), marks=slow)


@needs_plugin
@needs_triton
@pytest.mark.offline
@pytest.mark.parametrize(
    ("program", "card", "expected"),
    list(programs()),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_whole_models_compile_without_spills_or_gathers(program, card, expected):
    reports, kernels = compile_for(program, card)
    assert reports
    assert {name: kernels[name][0] for name in expected} == dict.fromkeys(expected, 0)
    if card == "h100":
        # With fewer to start from, the computing warpgroups would wait for registers for ever.
        assert all(kernels[name][1] == 168 for name in expected & mosaic(ATTENTION))
    for report in reports:
        sums_a_gradient = "two-gpus" in program or report["label"] == "learned"
        assert report["collectives"] == (["all-reduce"] if sums_a_gradient else [])


@needs_plugin
@needs_triton
@pytest.mark.offline
@pytest.mark.acceptance
@pytest.mark.parametrize(("program", "most"), [("1b-fsdp", 6e9), ("7b-fsdp", 25e9)])
def test_a_fully_sharded_step_fits_and_gathers_only_weights(program, most):
    [report], _ = compile_for(program)
    assert report["bytes"] < most
    assert report["collectives"] == ["all-gather", "all-reduce", "reduce-scatter"]
    assert not [
        shape for shape in report["gathered"] if sum(n > 1 for n in shape) > 2 or 8192 in shape
    ]
