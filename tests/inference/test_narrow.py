"""What a session does on an accelerator, run on the CPU."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnjax
from nnjax import ops
from nnjax._conformance import CASES, TOLERANCES, error
from nnjax.data import ByteTokenizer, read_corpus
from nnjax.errors import OutOfMemoryError
from nnjax.inference import _packer
from nnjax.ops import _decode_attention, _linear, _top_k, cached_attention
from nnjax.ops.narrow import narrowed
from nnjax.runtime import Backend, memory
from pallas_kernels.target import Target
from tests.helpers import GPT2, H100, LLAMA, assert_close, needs_telemetry, normal, random_params


def rounded(x):
    return np.asarray(x).astype(jnp.bfloat16).astype(np.float64)


@needs_telemetry
@pytest.mark.parametrize(("kind", "precision"), [(H100, "bf16"), ("Tesla T4", "f32")])
@pytest.mark.parametrize("weights", ["bf16", "int8"])
def test_products_and_rows_are_those_of_the_rounded_matrix(monkeypatch, weights, kind, precision):
    monkeypatch.setattr(_linear, "current_target", lambda: Target("cuda", kind))
    table, x, bias = normal(9, 70) * np.logspace(-3, 3, 9)[:, None], normal(2, 2, 70), normal(9)
    table[4] = 0
    steps = np.maximum(np.abs(table).max(axis=1, keepdims=True) / 127, 1e-30)
    exact = rounded(table) if weights == "bf16" else np.rint(table / steps) * steps
    expected = (rounded(x) if precision == "bf16" else x) @ exact.T + bias

    as_table = narrowed(table, weights, True, precision)
    for matrix in (as_table.T, narrowed(table.T, weights, False, precision)):
        assert_close(jax.jit(ops.linear)(x, matrix, bias), expected)
    rows = ops.embed(as_table, jnp.array([8, 0, 9, -1]))
    assert_close(rows[:2], exact[[8, 0]])
    assert np.isnan(rows[2:]).all()


@pytest.fixture
def accelerator(monkeypatch):
    """The CPU's device under an accelerator's name, with an accelerator's choices."""
    for module in (_decode_attention, _top_k, cached_attention):
        monkeypatch.setattr(module, "current_target", lambda: Target("cuda", H100))
    return Backend("tpu", tuple(jax.devices("cpu")[:1]))


@needs_telemetry
@pytest.mark.parametrize("model", [GPT2, LLAMA], ids=["gpt2", "llama"])
def test_a_bf16_file_stays_narrow_and_close_to_f32(accelerator, model):
    model = replace(model, vocab=256, context=13)  # which no other test has traced for a CPU
    loaded = nnjax.formats.Loaded(model, random_params(model), ByteTokenizer())
    published = replace(loaded, metadata={"dtype": "bfloat16"})
    exact = nnjax.TextSession(published, "cpu")
    assert (exact.weights, nnjax.TextSession(loaded, accelerator).weights) == ("f32", "f32")
    for asked, weights in (("auto", "bf16"), ("int8", "int8")):
        session = nnjax.TextSession(published, accelerator, asked)
        found = session.complete([1, 2, 3], max_tokens=8, seed=0, log_probabilities=True)
        expected = exact.log_probabilities([1, 2, 3, *found.ids])[2:]
        assert 1e-5 < np.abs(found.log_probabilities - expected).max() < 0.15
        cache = jax.tree.leaves(session._generator._kept.engine.state.cache)
        head = session.resident.params["tokens"]["embedding"].values
        assert (session.weights, cache[0].dtype) == (weights, jnp.bfloat16)
        assert head.dtype == {"bf16": jnp.bfloat16, "int8": jnp.int8}[weights]


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"], ids=["llama", "gpt2"]
)
def test_a_gpus_arithmetic_keeps_a_real_models_perplexity(accelerator, name):
    text = "".join(read_corpus().chunks())
    passages = [text[start : start + 1500] for start in range(0, len(text), len(text) // 12)][:12]

    def loss(backend, weights):
        session = nnjax.TextSession(name, backend, weights)
        return -np.concatenate([session.log_probabilities(each) for each in passages]).mean()

    exact = loss("cpu", "f32")
    for weights in ("bf16", "int8"):
        change = np.expm1(loss(accelerator, weights) - exact)
        print(f"{name} in {weights}: {change:+.2%}")
        assert 0 < abs(change) < 0.02


@pytest.mark.parametrize("case", [c for c in CASES if c.op == "decode_attention"], ids=str)
def test_a_gpus_xla_decoding_gives_the_reference(accelerator, case):
    assert error(case, "xla") < TOLERANCES["float32"]


@settings(max_examples=30)
@given(st.sampled_from([1, 5, 17]), st.sampled_from([1, 3, 1000]), st.integers(0, 2**32 - 1))
def test_top_k_by_blocks_is_a_stable_sort(k, levels, seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(-levels, levels, (3, 1101)).astype(np.float32)
    for special in (np.inf, -np.inf, np.nan):
        x[0, rng.integers(1101, size=2)] = special
    x[1] = -np.inf
    keys = np.where(np.isnan(x), -np.inf, -np.clip(x, -1e9, 1e9))
    assert (BY_BLOCKS(x, k) == np.argsort(keys, axis=1, kind="stable")[:, :k]).all()


BY_BLOCKS = jax.jit(_top_k.by_blocks, static_argnums=1)


def test_a_model_that_will_not_fit_is_refused_before_a_weight_is_read(monkeypatch, accelerator):
    model = replace(LLAMA, vocab=256)
    open_it = partial(
        nnjax.TextSession, (model, random_params(model), ByteTokenizer()), accelerator
    )
    monkeypatch.setattr(_packer.Packer, "put", lambda *_: pytest.fail("a weight was read"))
    for module in (_packer, memory):
        monkeypatch.setattr(module, "device_memory", lambda backend: 20_000)
    with pytest.raises(OutOfMemoryError, match=r"57\.7 kB .* Use --weights int8 .* --placement"):
        open_it()
