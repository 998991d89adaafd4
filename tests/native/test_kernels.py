import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnjax.ops.packed import WEIGHT_FORMATS, pack
from tests.helpers import (
    ROOT,
    assert_close,
    assert_identical,
    need_compiler,
    needs_kernels,
    normal,
    run_python,
)
from tests.native import checks

widths, few = st.sampled_from(WEIGHT_FORMATS), settings(max_examples=20)
REFUSED = (jax.errors.JaxRuntimeError, ValueError)


def test_each_form_agrees_with_float64_and_with_itself_on_more_tiles(each_build):
    checks.check_all(each_build)


@few
@given(widths, st.integers(1, 30), st.integers(1, 200), st.integers(1, 100), st.booleans())
def test_products_of_any_shape(kernels, width, rows, inputs, outputs, extras):
    checks.check_linear(kernels, width, rows, inputs, outputs, extras)


@few
@given(
    st.lists(st.integers(0, 150), min_size=1, max_size=3),
    st.sampled_from([1, 1, 3, 33]),
    *[st.integers(1, 3)] * 2,
    st.integers(1, 70),
    st.integers(1, 150),
)
def test_attention_of_any_shape(kernels, starts, time, kv_heads, share, dim, capacity):
    checks.check_attention(kernels, starts, time, kv_heads, share, dim, capacity)


@pytest.mark.parametrize("width", WEIGHT_FORMATS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_spoils_its_own_row_or_column_and_no_other(each_build, width, bad):
    x, matrix = normal(3, 70), normal(70, 5)
    x[1, 66] = matrix[2, 4] = bad
    x[2] = 0
    found = checks.product(each_build, x, pack(matrix, width, each_build.layout))
    spoiled = (np.arange(3) == 1)[:, None] | (np.arange(5) == 4)
    assert np.array_equal(~np.isfinite(found), spoiled)
    assert not found[2, :4].any()


def test_int8_keeps_small_inputs_beside_a_huge_one(each_build):
    x, matrix = normal(1, 128), normal(128, 8)
    x[0, 0], matrix[0] = 300, 0
    found = checks.product(each_build, x, pack(matrix, "int8", each_build.layout))
    assert_close(found, x @ checks.rounded(matrix, "int8"), 0.05)


def test_callers_on_several_threads_share_the_helpers(kernels):
    packed, rows = pack(normal(256, 512), "int8", kernels.layout), normal(64, 2, 256)
    expected = [checks.product(kernels, x, packed) for x in rows]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(partial(checks.product, kernels, packed=packed, tiles=64), rows)
    assert_identical(list(found), expected)


LINEAR = {
    "shaped\\(weights": [{"x": normal(2, 65)}, {"outputs": 33}],
    "type ==": [{"values": np.zeros((1, 32, 32, 2), np.int32)}],
    "shaped\\(scales": [{"scales": None}],
    "shaped\\(bias": [{"bias": normal(4)}],
    "size\\(gate": [{"gate": normal(1, 5)}],
    "tiles": [{"tiles": 0}, {"tiles": 65}],
}
ATTENTION = {
    "kLargestHead": [{"qkv": normal(1, 1, 3, 514), "keys": normal(1, 1, 4, 1, 514)}],
    "kv_heads ==": [{"qkv": normal(1, 1, 7, 8), "keys": normal(1, 1, 4, 2, 8)}],
    "shaped\\(qkv": [{"keys": normal(1, 1, 4, 1, 6)}],
    "cache_rows": [
        {"keys": normal(1, 2, 4, 1, 8)},
        {"rows": [1]},
        {"rows": [-1]},
        {"rows": [0, 0]},
    ],
    "shaped\\(positions": [{"positions": np.zeros((1, 2), np.int32)}],
    "shaped\\(cos": [{"angles": (normal(1, 1, 5),) * 2}],
    "!ring": [{"ring": True}],
    "size\\(sin": [{"angles": (normal(1, 1, 4), normal(1, 1, 3))}],
    "layers": [{"layer": 1}, {"layer": -1}],
}


def test_the_edge_refuses_what_does_not_fit(kernels):
    packed = pack(normal(8, 5), "int8", kernels.layout)

    def linear(x=normal(2, 8), **changes):  # noqa: B008
        arrays = {"values": packed.values, "scales": packed.scales, "bias": None, "gate": None}
        return kernels.linear(x, **arrays | {"outputs": 5, "tiles": 1} | changes, activation="relu")

    def attention(keys=normal(1, 1, 4, 1, 8), **changes):  # noqa: B008
        given = {
            "qkv": normal(1, 1, 3, 8),
            "angles": None,
            "positions": [[0]],
            "layer": 0,
        } | changes
        return kernels.attention(**given, keys=keys, values=keys, tiles=1)

    def norm(scale=None, bias=None):
        return kernels.norm(normal(2, 8), scale, bias, epsilon=1, center=True, tiles=1)

    vectors = {f"shaped\\({name}": [{name: normal(9)}] for name in ("scale", "bias")}
    for call, mistakes in ((linear, LINEAR), (attention, ATTENTION), (norm, vectors)):
        jax.block_until_ready(call())
        for cause, cases in mistakes.items():
            for changes in cases:
                with pytest.raises(REFUSED, match=f"native {call.__name__} needs .*{cause}"):
                    jax.block_until_ready(call(**changes))


@pytest.mark.parametrize(
    ("kind", "module"),
    [("inference", "checks"), pytest.param("training", "training_checks", marks=needs_kernels)],
)
def test_the_address_sanitizer_finds_nothing_but_a_planted_fault(kernels, kind, module):
    ask = partial(subprocess.check_output, text=True)
    names = "libasan.so", "libstdc++.so"
    runtimes = [ask([need_compiler(), f"-print-file-name={name}"]).strip() for name in names]
    if runtimes[0] == names[0]:
        pytest.skip("The compiler has no AddressSanitizer")
    flags = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    env = {"CXXFLAGS": flags, "NNJAX_NATIVE": kernels.instruction_set, "JAX_PLATFORMS": "cpu"}
    build = f"from nnjax.native._build import build; build({kind!r}, {kernels.instruction_set!r})"
    run_python("-c", build, env=env)
    env |= {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    done = run_python("-m", f"tests.native.{module}", "control", cwd=ROOT, env=env, status=1)
    assert done.stdout == "clean\n", done.stderr
    assert "heap-buffer-overflow" in done.stderr
    assert "nnjax" in done.stderr.partition("#0")[2].partition("#2")[0]
