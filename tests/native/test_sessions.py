"""Whole sessions at each width, against the plain forms on weights that were rounded by NumPy."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import nnjax
from nnjax import DenseSession, TextSession
from nnjax._tree import map_named
from nnjax.data import CharTokenizer
from nnjax.errors import BackendError, InputError, NonFiniteError
from nnjax.models import MLP
from nnjax.native.inference import Layout
from nnjax.ops.packed import WEIGHT_FORMATS, pack
from tests import oracles
from tests.helpers import (
    GPT2,
    LLAMA,
    assert_close,
    lively_params,
    needs_telemetry,
    normal,
    random_params,
    random_tokens,
)
from tests.native.checks import rounded

TOKENIZER = CharTokenizer("abcdefghijklmnopq")
QWEN = replace(LLAMA, qk_norm=True, qk_scale=True, qkv_bias=True, head_bias=True, head_dim=6)
DENSE = MLP((70, 40, 33, 20, 9, 3), ("relu", "swiglu", "gelu", "tanh", "softmax"))


def as_stored(params, width):
    def store(name, leaf):
        own = "int8" if width == "int4" and name in ("tokens/embedding", "head/kernel") else width
        if name == "tokens/embedding":
            return rounded(leaf.T, own).T.astype(np.float32)
        if name.endswith("kernel"):
            matrices = [rounded(each, own) for each in leaf.reshape(-1, *leaf.shape[-2:])]
            return np.reshape(matrices, leaf.shape).astype(np.float32)
        return leaf

    return map_named(store, params)


def tolerance(width, implementation):
    """The native kernels may round their inputs: to 8 bits for bf16 and int4, and 16 for int8."""
    native = {"bf16": 0.1, "int4": 0.1, "int8": 2e-3}
    return native.get(width, 1e-4) if implementation == "native" else 1e-4


@pytest.fixture
def opened(request, backend):
    def open_session(model, params, width="f32", implementation="native", **options):
        where = (
            request.getfixturevalue("kernels") and "cpu" if implementation == "native" else backend
        )
        kind, more = (DenseSession, ()) if isinstance(model, MLP) else (TextSession, (TOKENIZER,))
        session = kind(
            (model, params, *more), where, width, implementation=implementation, **options
        )
        assert session.implementation == implementation
        return session

    return open_session


@pytest.mark.parametrize(
    ("model", "width", "implementation"),
    [
        pytest.param(GPT2, "int8", "native", marks=pytest.mark.core),
        (LLAMA, "bf16", "native"),
        (QWEN, "f32", "native"),
        (GPT2, "bf16", "xla"),
        (QWEN, "int4", "native"),
        (GPT2, "int4", "xla"),
        pytest.param(LLAMA, "int8", "xla", marks=pytest.mark.core),
    ],
)
def test_a_decoder_scores_and_draws_as_the_plain_forms_do(opened, model, width, implementation):
    params = random_params(model)
    session, stored = opened(model, params, width, implementation), as_stored(params, width)
    plain = jax.jit(replace(model, implementation="plain").apply)
    prompts = [[3], random_tokens(7).tolist()]
    results = session.complete(prompts, max_tokens=5, seed=0, log_probabilities=True)
    for prompt, result in zip(prompts, results, strict=True):
        ids = prompt + result.ids
        scores = jax.nn.log_softmax(plain(stored, np.resize(ids, (1, 12)))[0])
        expected = np.asarray(scores)[np.arange(len(ids) - 1), ids[1:]]
        allowed = tolerance(width, implementation)
        assert_close(np.array(result.log_probabilities), expected[-5:], allowed)
        assert_close(session.log_probabilities(ids), expected, allowed)


def test_past_the_context_and_in_beams_native_draws_what_the_oracle_draws(opened):
    params = lively_params(LLAMA)
    session = opened(LLAMA, params)
    found = session.complete([1, 2], max_tokens=20, temperature=0).ids
    assert found == oracles.greedy(LLAMA, params, [1, 2], 20)
    expected = nnjax.decoding.beam_search(LLAMA, params, [1, 2], beams=3, max_tokens=4)
    beams = session.beam_search([1, 2], beams=3, max_tokens=4)
    assert beams == [(TOKENIZER.decode(ids), pytest.approx(x, abs=1e-4)) for ids, x in expected]


def test_any_number_of_tiles_gives_the_same_bits(opened):
    model = replace(LLAMA, width=256, depth=1, context=256)
    params, prompts = random_params(model), random_tokens(2, 150).tolist()
    options = {"max_tokens": 8, "seed": 1, "log_probabilities": True}
    one, five = (
        opened(model, params, "int8", tiles=n).complete(prompts, **options) for n in (1, 5)
    )
    assert one == five


@needs_telemetry
def test_in_steady_state_only_the_prompt_and_the_ids_move(opened):
    session = opened(GPT2, random_params(GPT2), "int8", tiles=2)
    session.generate("ab", max_tokens=8)
    with nnjax.telemetry.budget(uploads=1, readbacks=1, compiles=0, live_buffers=0):
        assert len(session.generate("cde", max_tokens=8)) == 8


def test_a_weight_that_is_not_finite_is_not_rounded_away(opened):
    params = random_params(GPT2)
    params["blocks"]["feed_forward"]["up"]["kernel"][0, 3, 5] = np.nan
    with pytest.raises(NonFiniteError):
        opened(GPT2, params, "int8", tiles=2).generate("ab", max_tokens=8)


@pytest.mark.parametrize("implementation", ["native", "xla"])
@pytest.mark.parametrize("width", WEIGHT_FORMATS)
def test_a_dense_network_predicts_as_the_plain_forms_do(opened, width, implementation):
    params, x = random_params(DENSE), normal(2, 7, 70) / 8
    expected = jax.jit(replace(DENSE, implementation="plain").apply)(as_stored(params, width), x)
    session = opened(DENSE, jax.device_put(params), width, implementation, tiles=2)
    assert_close(session.predict(x), expected, tolerance(width, implementation))


@pytest.mark.parametrize("layout", [None, Layout(8), Layout(8, int8_step=4)])
@pytest.mark.parametrize(("width", "error"), [("f32", 0), ("bf16", 2**-8), ("int8", 0.51 / 127)])
def test_packing_loses_at_most_half_a_step_and_a_table_reads_its_rows(width, error, layout):
    matrix = normal(130, 2100) * np.geomspace(1e-6, 1e6, 2100, dtype=np.float32)
    packed = jax.device_put(pack(matrix, width, layout))
    whole = np.asarray(jax.jit(type(packed).unpack)(packed))
    assert (np.abs(whole - matrix) <= error * np.abs(matrix).max(axis=0)).all()
    rows = jax.jit(nnjax.ops.embed)(packed.T, np.array([2099, 9, 2100, -1]))
    np.testing.assert_array_equal(rows[:2], whole.T[[2099, 9]])
    assert np.isnan(rows[2:]).all()


@pytest.mark.parametrize("width", ["bf16", "int8"])
def test_repeated_inputs_get_twice_the_bits(width):
    matrix = normal(130, 50)
    packed = jax.device_put(pack(matrix, width, Layout(8), repeated=np.arange(129, 65, -1)))
    errors = np.abs(packed.unpack() - matrix).max(axis=1)
    assert errors[-64:].max() < 1e-4 < errors[:-64].min()
    assert_close(nnjax.ops.embed(packed.T, [49, 0]), packed.unpack().T[np.array([49, 0])], 1e-6)


def test_auto_builds_for_a_large_model_only(kernels):
    for sizes, expected in (((3, 2), "xla"), ((1000, 1000), "native")):
        model = MLP(sizes)
        assert DenseSession((model, random_params(model)), "cpu").implementation == expected


@pytest.mark.parametrize(
    "options", [{"weights": "int2"}, {"tiles": 0}, {"tiles": 65}, {"implementation": "c"}]
)
def test_a_wrong_option_is_refused_before_the_source_is_opened(options):
    for kind in (TextSession, DenseSession):
        with pytest.raises(InputError, match=f"{next(iter(options))} must be"):
            kind("no such source", **options)


@pytest.mark.parametrize("changes", [{"implementation": "plain"}, {"head_dim": 514}])
def test_native_is_refused_for_a_model_that_it_does_not_fit(changes):
    model = replace(LLAMA, **changes)
    with pytest.raises(BackendError, match="Use auto"):
        TextSession((model, random_params(model), TOKENIZER), "cpu", implementation="native")


@pytest.mark.parametrize("implementation", ["native", "xla"])
@pytest.mark.parametrize("tied", [True, False])
def test_int8_is_not_thrown_by_a_few_huge_inputs_to_the_head(opened, implementation, tied):
    model = replace(GPT2, width=100, depth=1, tied_head=tied)
    params, ids = jax.tree.map(lambda x: x / 20, random_params(model)), random_tokens(12).tolist()
    params["final_norm"]["scale"][[3, 99]] = 300
    for branch in (params["blocks"]["attention"]["out"], params["blocks"]["feed_forward"]["down"]):
        branch["kernel"] *= 0
    # The head's input is the same, whatever the table's rounding.
    params["final_norm"]["bias"][[3, 99]], params["positions"]["embedding"][:, 0] = 300, 1e6
    scores = jax.nn.log_softmax(jax.jit(model.apply)(params, np.array([ids]))[0])
    session = opened(model, params, "int8", implementation)
    blocks = session.resident.params["blocks"]  # a stack for the native kernels, and else a list
    block = blocks if implementation == "native" else blocks[0]
    assert block["attention"]["qkv"]["kernel"].scales is None
    found = session.log_probabilities(ids)
    np.testing.assert_allclose(found, scores[np.arange(11), np.array(ids[1:])], atol=3e-3)
