"""A named implementation runs or raises, and `auto` goes by what was timed."""

import json
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from nnjax import ops, reference
from nnjax.errors import BackendError, InputError
from nnjax.losses import next_token_loss
from nnjax.ops import kernel_timings
from nnjax.ops.kernel_timings import KernelTiming, Work
from tests.helpers import (
    A100,
    GPT2,
    H100,
    MI300X,
    assert_close,
    needs_kernels,
    needs_triton,
    normal,
    pretend,
    random_params,
)

pytestmark = needs_kernels
NORM = Work("rms_norm", "float32", 768, 1024)
FAST, SLOW = "triton:2x1024w8s1", "triton:2x1024w4s1"


@pytest.fixture
def timings(tmp_path, monkeypatch):
    monkeypatch.setenv("NNJAX_KERNEL_TIMINGS", str(tmp_path / "new folder" / "timings.json"))
    monkeypatch.setattr(kernel_timings, "_SHIPPED", tmp_path / "shipped.json")

    def store(times, work=NORM, **changes):
        kernel_timings.save(
            [replace(KernelTiming(H100, kernel_timings.jax_series(), work, times), **changes)]
        )

    return store


def norm_gets(implementation="auto", shape=(1024, 768), dtype="float32", kind=H100):
    with pretend(kind):
        call = partial(ops.rms_norm, implementation=implementation)
        return ops.explain(call, jax.ShapeDtypeStruct(shape, dtype))[0].implementation


def attention_gets(implementation, kind=H100, dtype="bfloat16", dim=64, keys=256, **options):
    q, k = (jax.ShapeDtypeStruct((1, length, 2, dim), dtype) for length in (256, keys))
    with pretend(kind):
        call = partial(ops.attention, implementation=implementation, **options)
        (choice,) = ops.explain(call, q, k, k)
    return choice.implementation.partition(":")[0]


@needs_triton
def test_auto_takes_no_kernel_on_trust(timings):
    assert (norm_gets(), norm_gets("triton"), norm_gets(FAST)) == ("xla", SLOW, FAST)


@needs_triton
def test_auto_takes_the_fastest_that_was_timed_on_like_work(timings):
    timings({"xla": 10, SLOW: 9, FAST: 8})
    assert norm_gets() == norm_gets("triton") == norm_gets(shape=(2, 2000, 1000)) == FAST
    unlike = [{"shape": (5000, 768)}, {"shape": (1024, 1025)}, {"dtype": "float16"}, {"kind": A100}]
    assert [norm_gets(**other) for other in unlike] == ["xla"] * 4

    timings({"xla": 1, FAST: 2}, replace(NORM, size=256))  # nearer to 300 rows, where XLA won
    assert (norm_gets(shape=(300, 768)), norm_gets("pallas", (300, 768))) == ("xla", FAST)
    assert norm_gets() == FAST


def test_auto_ignores_another_jax_a_retired_tiling_and_the_interpreter(timings):
    timings({"xla": 10, FAST: 1}, jax="0.9")
    assert norm_gets() == "xla"
    timings({"xla": 10, "triton:7x7w7s7": 1, "pallas_interpret:2x1024w4s1": 2, "mosaic": 3})
    assert norm_gets() == "xla"


@needs_triton
def test_your_timings_come_before_the_shipped_ones(timings):
    timings({"xla": 10, FAST: 1})
    kernel_timings.user_file().rename(kernel_timings._SHIPPED)
    assert norm_gets() == FAST
    timings({"xla": 1, FAST: 10})
    assert norm_gets() == "xla"


@needs_triton
def test_auto_lowers_to_the_kernel_on_a_gpu_and_still_runs_on_the_cpu(timings, monkeypatch):
    timings({"xla": 10, FAST: 1})
    x = normal(1024, 768)
    with pretend(H100):
        traced = jax.jit(lambda x: ops.rms_norm(x)).trace(x)
        assert "triton" in traced.lower(lowering_platforms=("cuda",)).as_text()
        target = ops.choice.current_target()
    monkeypatch.setattr(ops.choice, "current_target", lambda: target)
    with jax.default_device(jax.devices("cpu")[0]):
        y, pull_back = jax.vjp(jax.jit(lambda x: ops.rms_norm(x)), x)
        expected, backward = reference.rms_norm(x, np.ones(768))
        assert_close((y, pull_back(x[::-1])[0]), (expected, backward(x[::-1])[0]))


@needs_triton
def test_a_t4_is_refused_every_kernel_and_gets_xla(timings):
    assert (attention_gets("auto", kind="Tesla T4"), norm_gets(kind="Tesla T4")) == ("xla", "xla")
    for name in ("pallas", "triton", "cudnn"):
        with pytest.raises(
            BackendError, match="Ampere GPU or a later one, and the device is Tesla"
        ):
            attention_gets(name, kind="Tesla T4")


@pytest.mark.core
@pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="This jax still has Triton")
def test_a_jax_without_triton_refuses_it_with_a_remedy_and_keeps_mosaic(timings):
    timings({"xla": 10, FAST: 1})
    assert (norm_gets(), attention_gets("pallas")) == ("xla", "mosaic")
    for call in (partial(norm_gets, "triton"), partial(attention_gets, "pallas", dtype="float32")):
        with pytest.raises(BackendError, match=r"no Triton backend; install 'jax<0\.12\.2'"):
            call()

    model = replace(GPT2, implementation="pallas", precision="bf16")
    params, windows = random_params(GPT2), np.ones((2, 9), np.int32)
    with pretend(A100):
        made = ops.explain(next_token_loss(model), params, windows)
    by_mosaic = {choice.work.op for choice in made if choice.implementation.startswith("mosaic")}
    assert by_mosaic == {"attention", "cross_entropy", "layer_norm", "linear_gelu"}


@pytest.mark.core
@needs_triton
def test_pallas_is_mosaic_where_that_can_run(timings):
    first = "mosaic" if jax.__version_info__ >= (0, 11) else "triton"
    assert {attention_gets("pallas", kind) for kind in (H100, A100, "NVIDIA B200")} == {first}
    assert attention_gets("pallas", dtype="float32") == attention_gets("pallas", MI300X) == "triton"
    timings({"triton:64x64w4s2+64x64w4s2": 1}, Work("attention", "bfloat16", 64, 256, "full"))
    assert attention_gets("pallas") == "triton"


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (partial(attention_gets, "triton", dim=264), "up to 256 features, not 264"),
        (partial(attention_gets, "mosaic", kind=MI300X), "an NVIDIA GPU|jax 0.11"),
        (partial(norm_gets, "pallas", dtype="int32"), "not int32"),
        (partial(norm_gets, "pallas", shape=(0, 8)), "it is empty"),
        (partial(norm_gets, "cudnn"), "no implementation 'cudnn'.*auto, plain, xla, pallas"),
        (partial(norm_gets, "xla:1"), "no implementation"),
        (partial(norm_gets, None), "no implementation None"),
        (partial(norm_gets, "triton:3x3"), f"no tiling 'triton:3x3'. Use {SLOW}"),
        (lambda: ops.softmax(np.eye(2), implementation="pallas"), "auto, plain, xla.$"),
        (lambda: ops.top_k(normal(300), 257, implementation="pallas_interpret"), "k up to 256"),
        (
            lambda: replace(GPT2, implementation="tirton").apply(random_params(GPT2), [[1]]),
            "tirton",
        ),
    ],
)
@needs_triton
def test_a_named_implementation_raises_with_its_reason(call, reason):
    with pytest.raises(BackendError, match=reason):
        call()


@pytest.mark.parametrize("name", ["pallas", "triton"])
def test_a_cpu_never_falls_back_to_the_interpreter(name):
    with jax.default_device(jax.devices("cpu")[0]):
        with pytest.raises(BackendError, match=r"needs an NVIDIA or AMD GPU.*pallas_interpret"):
            ops.rms_norm(normal(4), implementation=name)
        assert ops.explain(ops.rms_norm, normal(4))[0].implementation == "xla"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace("1024,", "0,"),
        lambda text: text.replace("10", '"fast"', 1).replace('"xla": 10', '"xla": []'),
        lambda text: "[" * 100_000,
        lambda text: json.dumps({"version": 1, "records": [7]}),
    ],
)
def test_a_damaged_file_is_named_and_neither_used_nor_overwritten(timings, damage):
    timings({"xla": 10, FAST: 1})
    path = kernel_timings.user_file()
    path.write_text(damaged := damage(path.read_text()))
    with pytest.warns(UserWarning, match="timings.json is not a file of kernel timings"):
        assert norm_gets() == "xla"
    with pytest.raises(InputError, match="Move it away"):
        timings({"xla": 1})
    assert path.read_text() == damaged


def test_the_shipped_timings_can_be_read():
    assert kernel_timings._SHIPPED.exists()
    assert all(
        "xla" in record.microseconds for record in kernel_timings.read(kernel_timings._SHIPPED)
    )
