from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nnjax.runtime import select_backend
from nnjax.telemetry import Program, Runs, live_buffers, record
from tests.helpers import needs_telemetry, normal

pytestmark = [needs_telemetry, pytest.mark.core]
W, X = normal(3), normal(2, 3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: {"x": X[:1]}, "the shape of x went from [2, 3] to [1, 3]"),
        (
            lambda: {"params": {"w": W.astype(np.float16)}},
            "the type of params['w'] went from float32 to float16",
        ),
        (
            lambda: {"rate": np.float32(1)},
            "the type of rate went from weak float32 (a Python number) to float32",
        ),
        (
            lambda: {"x": jax.device_put(X, jax.devices("cpu")[1])},
            "the placement of x went from uncommitted to cpu:1",
        ),
        (lambda: {"params": {"w": W, "b": W}}, "params['b'] is new"),
        (lambda: {"power": 3}, "the static argument power went from 2 to 3"),
    ],
)
@pytest.mark.parametrize("warmed", ["before the scope", "inside"])
def test_a_recompile_names_its_argument(change, cause, warmed):
    def step(params, x, rate, power):
        return rate * (x @ params["w"]) ** power

    step.__name__ = name = f"step_{abs(hash((cause, warmed)))}"  # no earlier namesake
    step = jax.jit(step, static_argnames="power")
    usual = {"params": {"w": W}, "x": X, "rate": 1.0, "power": 2}
    if warmed != "inside":
        step(*usual.values())
    with record() as seen:
        step(*usual.values())
        step(*(usual | change()).values())
        step(*usual.values())
    details = [event.detail for event in seen.of("compile")]
    assert details[:-1] == [f"jit({name}): first compilation"] * (warmed == "inside")
    if warmed != "inside" and "static" in cause:  # JAX's cache gives only the earlier arrays
        cause = "a static argument or a setting changed; now power is 3"
    assert details[-1].startswith(f"jit({name}): {cause}")


def test_a_function_that_is_remade_in_a_loop_is_told_so(backend):
    with record() as seen:
        for _ in range(2):
            jax.jit(lambda x: -x)(X)
    assert "remade" in seen.of("compile")[1].detail


def test_warm_eager_and_precompiled_executions_all_count(backend):
    x, double = jnp.ones(3), jax.jit(lambda x: x + x)
    ahead = jax.jit(lambda x: x * x).lower(x).compile()
    calls = [double, ahead, jnp.sin, jax.vmap(double)]
    for call in calls * 2:
        call(x)
    with record() as seen:
        for call in calls * 3:
            call(x)
    assert [runs.executions for runs in seen.programs.values()] == [3, 3, 3, 3]
    assert (seen.compiles, seen.allocations, seen.allocated_bytes) == (0, 12, 12 * 12)


def test_arguments_that_are_not_plain_arrays(backend):
    token, key, ref = jax.lax.create_token(), jax.random.key(0), jax.new_ref(jnp.zeros(2))

    def bump(token, key, ref):
        ref[...] += 1
        return token, jax.random.fold_in(key, 1)

    with record() as seen:
        jax.jit(bump, donate_argnums=1)(token, key, ref)
    assert (seen.compiles, seen.executions, ref[...].tolist()) == (1, 1, [1, 1])


def only_program(function, *arguments):
    with record() as seen:
        jax.jit(function)(*arguments)
    (program,) = seen.programs
    return program


def test_static_counts(backend):
    a = normal(256, 256)
    fused = only_program(lambda a: jnp.tanh(a) * 2 + 1, a)
    assert (fused.kernels, fused.gemms, fused.custom_kernels, fused.temporary_bytes) == (
        1,
        0,
        {},
        0,
    )
    chain = only_program(lambda a: jnp.tanh(a @ a) @ a, a)
    assert chain.kernels >= chain.gemms == 2 >= chain.vendor_gemms
    assert chain.temporary_bytes >= a.nbytes
    assert only_program(lambda a: jax.lax.fori_loop(0, 9, lambda _, b: b @ a, a), a).gemms == 1
    assert only_program(jnp.linalg.cholesky, a).custom_kernels


GPU_PROGRAM = """HloModule jit_f, is_scheduled=true

%gemm (a: f32[8,8]) -> f32[8,8] {
  %a = f32[8,8]{1,0} parameter(0)
  ROOT %dot = f32[8,8]{1,0} dot(%a, %a), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}

%branch (b: f32[8,8]) -> f32[8,8] {
  %b = f32[8,8]{1,0} parameter(0)
  ROOT %f = f32[8,8]{1,0} fusion(%b), kind=kCustom, calls=%gemm, backend_config={"kind":"__triton"}
}

%sliced (c: f32[8,8]) -> f32[8,8] {
  %c = f32[8,8]{1,0} parameter(0)
  ROOT %m = f32[8,8]{1,0} custom-call(%c, %c), custom_call_target="__cublas$gemm"
}

ENTRY %main (x: f32[8,8], i: s32[]) -> f32[8,8] {
  %x = f32[8,8]{1,0} parameter(0)
  %i = s32[] parameter(1)
  %c = (f32[8,8]{1,0}, s8[64]{0}) custom-call(%x, %x), custom_call_target="__cublas$lt$matmul"
  %y = f32[8,8]{1,0} get-tuple-element(%c), index=0
  %z = f32[8,8]{1,0} fusion(%y), kind=kCustom, calls=%sliced
  %p = f32[8,8]{1,0} custom-call(%z), custom_call_target="mosaic_gpu_v2"
  %s = f32[8,8]{1,0} all-reduce-start(%p), to_apply=%add
  %d = f32[8,8]{1,0} all-reduce-done(%s)
  ROOT %r = f32[8,8]{1,0} conditional(%i, %d, %d), branch_computations={%branch, %branch}
}
"""


def test_the_calls_in_a_program_for_a_gpu_are_told_apart():
    module = SimpleNamespace(to_string=lambda: GPU_PROGRAM)
    program = Program("f", SimpleNamespace(hlo_modules=lambda: [module]))
    assert (program.kernels, program.gemms, program.vendor_gemms) == (6, 4, 2)
    assert program.custom_kernels == {"mosaic_gpu_v2": 1}


@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
@pytest.mark.parametrize("ahead", [False, True])
def test_donation_is_observed_and_not_assumed(ahead):
    cpu = jax.devices("cpu")[0]

    def runs(function, view=False):
        x = jax.jit(jnp.negative)(jax.device_put(normal(64), cpu))
        held = np.asarray(x) if view else None  # a NumPy view keeps the buffer from being given up
        function = jax.jit(function, donate_argnums=1)
        function = function.lower(0, x, 0).compile() if ahead else function
        with record() as seen:
            function(0, x, 0)
        del held
        return *seen.programs.values(), seen.allocations - seen.uploads

    assert runs(lambda unused, x, spare: x + 1) == (Runs(1, 1, 1), 0)
    assert runs(lambda unused, x, spare: x + 1, view=True) == (Runs(1, 1, 0), 1)
    assert runs(lambda unused, x, spare: x.sum()) == (Runs(1, int(not ahead), 0), 1)


def test_live_buffers_count_memory_once_however_many_arrays_share_it():
    cpu = select_backend("cpu", 2)
    before = live_buffers()
    x = jax.device_put(np.arange(256, dtype=np.float32)[::-1], cpu.split)
    views = [jax.device_put(x, cpu.split), x.addressable_shards]
    grown = live_buffers()
    assert (grown.buffers - before.buffers, grown.bytes - before.bytes) == (2, 1024)
    del x, views
    assert live_buffers() == before
