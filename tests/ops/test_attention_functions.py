"""`window`, `scale`, `mask_fn` and `score_fn` in every implementation, against NumPy float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnjax import ops, reference
from nnjax.errors import BackendError, InputError
from nnjax.ops import _blockwise
from nnjax.runtime.compiling import hasty_compilation
from tests import oracles
from tests.helpers import assert_close, normal, on_hopper, random_tokens, skip_unless_it_can_run

DOCUMENTS = np.sort(random_tokens(2, 200, vocab=3))
# Each takes NumPy or jax.numpy first. A score function also takes a learned table [heads, 9].
MASKS = {
    "none": None,
    "sinks": lambda xp, b, h, q, k: (abs(q - k) < 20) | (k < 3),
    "strided by head": lambda xp, b, h, q, k: (q - k) % (h + 2) == 0,
    "documents": lambda xp, b, h, q, k: xp.asarray(DOCUMENTS)[b, q] == xp.asarray(DOCUMENTS)[b, k],
    "blind rows": lambda xp, b, h, q, k: (q % 5 > 0) & (k > q - 70) & (b + k != 7),
}
SCORES = {
    "none": None,
    "cap": lambda xp, table, s, b, h, q, k: 2 * xp.tanh(s / 2),
    "slopes": lambda xp, table, s, b, h, q, k: s - table[h, 0] * (q - k) / 20,
    "gain": lambda xp, table, s, b, h, q, k: s * table[b, q % 9] + table[0, k % 9],
    "relative": lambda xp, table, s, b, h, q, k: s + table[h, xp.clip(q - k, -4, 4) + 4],
}
FORMS = ["plain", "xla", "tiled", "pallas_interpret", "triton", "mosaic_interpret", "mosaic"]
FORMS += ["mosaic_interpret on Hopper"]
SIMULATED = [pytest.param(form, marks=pytest.mark.core) for form in FORMS if "mosaic_i" in form]


def exact(q, k, v, table, mask, score, causal=False, window=None, scale=None, last=None):
    (batch, queries, heads, dim), keys = q.shape, k.shape[1]
    k, v = (np.repeat(x, heads // x.shape[2], axis=2) for x in (k, v))
    b, h, i, j = np.ogrid[:batch, :heads, keys - queries : keys, :keys]
    i = i if last is None else last[:, None, None, None]
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) * (scale or dim**-0.5)
    scores = score(np, table, scores, b, h, i, j) if score else scores
    visible = ((j <= i) | (not causal)) & (abs(i - j) < (window or np.inf))
    visible = np.broadcast_to(visible & (mask(np, b, h, i, j) if mask else True), scores.shape)
    weights = np.exp(np.where(visible, scores - np.where(visible, scores, 0).max(), -np.inf))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return np.einsum("bhqk,bkhd->bqhd", weights, v)


def functions(mask, score, table):
    return {
        "mask_fn": mask and partial(mask, jnp),
        "score_fn": score and partial(score, jnp, table),
    }


def conform(form, mask, score, queries, keys, **options):
    """The result, and the slope along a random direction for each input."""
    dtype, tolerance = (np.float16, 1e-2) if "mosaic" in form else (np.float32, 1e-4)
    q, k, v = (
        normal(2, n, h, 8, seed=h + n).astype(dtype) for n, h in [(queries, 4), *[(keys, 2)] * 2]
    )
    inputs, dy = [q, k, -v[:, ::-1], normal(4, 9)], normal(*q.shape, seed=9).astype(dtype)

    name = on_hopper(8) if "Hopper" in form else form.replace("tiled", "xla")

    def ours(*inputs):
        named = functions(mask, score, inputs[3]) | options
        return ops.attention(*inputs[:3], implementation=name, **named)

    def both_ways(*inputs):
        y, pull_back = jax.vjp(ours, *inputs)
        return y, pull_back(jnp.asarray(dy))

    with pytest.MonkeyPatch.context() as patch, jax.default_matmul_precision("highest"):
        patch.setattr(_blockwise, "tile_size", lambda *_: 24 if form == "tiled" else None)
        y, grads = jax.jit(both_ways, compiler_options=hasty_compilation())(*inputs)
    wide = oracles.wide(inputs)
    assert_close(y, exact(*wide, mask, score, **options), tolerance)
    for n, grad in enumerate(oracles.wide(grads)):

        def total(x, n=n):
            return np.sum(exact(*wide[:n], x, *wide[n + 1 :], mask, score, **options) * dy)

        direction = normal(*grad.shape, seed=3)
        gap = np.vdot(grad, direction) - oracles.slope(total, wide[n], direction)
        assert abs(gap) < tolerance * (1 + np.linalg.norm(grad)), n


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("mask", "score", "options"),
    [
        pytest.param("sinks", "cap", {"causal": True, "scale": 0.7}, marks=pytest.mark.core),
        ("documents", "slopes", {"window": 50}),
        ("blind rows", "gain", {"causal": True}),
        ("strided by head", "relative", {}),
    ],
)
def test_values_and_gradients(backend, form, mask, score, options):
    skip_unless_it_can_run(form, backend)
    if "mosaic" in form and score == "relative":
        with pytest.raises(BackendError, match="score_fn <lambda> looks up a table"):
            conform(form, None, SCORES[score], 8, 8)
        score = "none"
    conform(form, MASKS[mask], SCORES[score], 130, 150, **options)


@pytest.mark.parametrize(
    "form", ["xla", "tiled", "pallas_interpret", "triton", "mosaic", *SIMULATED]
)
@settings(max_examples=4)
@given(st.data())
def test_any_mask_with_any_score(backend, form, data):
    skip_unless_it_can_run(form, backend)
    rng = np.random.default_rng([FORMS.index(form), data.draw(st.integers(0, 999))])
    keys = int(rng.integers(1, 150))
    scores = [name for name in SCORES if "mosaic" not in form or name != "relative"]
    options = {"causal": bool(rng.integers(2)), "window": rng.choice([None, 1, 9, 70])}
    mask, score = MASKS[rng.choice(list(MASKS))], SCORES[rng.choice(scores)]
    conform(form, mask, score, int(rng.integers(keys)) + 1, keys, **options)


@pytest.mark.parametrize("form", FORMS)
def test_a_function_may_be_nan_where_it_is_hidden(backend, form):
    skip_unless_it_can_run(form, backend)

    def damped(xp, table, s, b, h, q, k):
        return s / xp.sqrt(q - k + 1.0)

    with np.errstate(all="ignore"):
        conform(form, None, damped, 30, 30, causal=True)


@pytest.mark.parametrize("form", ["xla", "pallas_interpret", "triton"])
@pytest.mark.parametrize(
    ("mask", "score", "window"),
    [("none", "cap", 70), ("strided by head", "relative", None), ("documents", "gain", 500)],
)
def test_decoding(backend, form, mask, score, window):
    skip_unless_it_can_run(form, backend)
    q, k, v, table = (
        normal(2, 1, 6, 8),
        normal(2, 200, 2, 8),
        normal(2, 200, 2, 8, seed=1),
        normal(6, 9),
    )
    lengths, options = np.array([200, 37]), {"window": window, "scale": 0.5}
    named = functions(MASKS[mask], SCORES[score], jnp.asarray(table)) | options
    found = jax.jit(partial(ops.decode_attention, implementation=form, **named))(q, k, v, lengths)
    inputs = *oracles.wide([q, k, v, table]), MASKS[mask], SCORES[score]
    assert_close(found, exact(*inputs, causal=True, last=lengths - 1, **options))


def test_the_reference_takes_a_window_a_scale_a_mask_and_a_cap():
    qkv, dy = oracles.wide([normal(2, 40, 2, 8, seed=n) for n in range(3)]), normal(2, 40, 2, 8)
    options, mask = {"window": 9, "scale": 0.9}, MASKS["blind rows"]
    y, backward = reference.attention(*qkv, mask_fn=partial(mask, np), cap=2, **options)

    def expected(qkv):
        return exact(*qkv, None, mask, SCORES["cap"], **options)

    assert_close(y, expected(qkv), 1e-9)
    slope = oracles.slope(lambda qkv: np.sum(expected(qkv) * dy), qkv, [dy] * 3)
    assert_close(sum(np.vdot(grad, dy) for grad in backward(dy)), slope, 1e-6)


@pytest.mark.parametrize("heads", [8, 12])
def test_alibis_slopes_are_blooms(heads):
    torch = pytest.importorskip("torch")
    bloom = pytest.importorskip("transformers.models.bloom.modeling_bloom")
    slopes = bloom.build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    assert_close(ops.ALiBi(heads)(jnp.zeros(()), 0, np.arange(heads), 5, 2), -3 * slopes, 1e-5)


def test_the_shipped_masks_and_the_relative_bias():
    def row(function, query):
        return np.flatnonzero(function(0, 0, query, np.arange(12))).tolist()

    assert row(ops.WindowWithSinks(2, 1), 6) == [0, 5, 6, 7]
    assert (row(ops.PrefixMask(3), 0), row(ops.PrefixMask(3), 4)) == ([0, 1, 2], [0, 1, 2, 3, 4])
    assert row(ops.Neighbourhood2D(4, 1), 3) == [2, 3, 6, 7]
    table = {"bias": np.arange(6.0).reshape(2, 3)}
    assert ops.RelativeBias(2, 1)(0, 0, 1, 2, np.arange(5), params=table).tolist() == [
        3,
        3,
        4,
        5,
        5,
    ]


def test_the_plot_counts_the_skipped_tiles():
    pytest.importorskip("matplotlib")
    (axes,) = ops.plot_mask(40, causal=True, mask_fn=ops.WindowWithSinks(8, 1), tile=8).axes
    assert axes.get_title().startswith("13 of 25")
    last_row = axes.images[0].get_array()[-1].tolist()
    assert last_row == [0, *[1] * 7, *[2] * 16, *[1] * 8, *[0] * 8]


def numbers(b, h, q, k):
    return q - k


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_fn": numbers}, r"mask_fn numbers must return one bool.*int32\[\]"),
        ({"mask_fn": lambda b, h, q, k: None}, "it gave None"),
        ({"mask_fn": lambda b, h, q, k: jnp.ones(3, bool)}, r"it gave bool\[3\]"),
        ({"mask_fn": lambda b, h, q, k: q > k and k > 0}, "Use &"),
        ({"mask_fn": lambda b, h, q, k: DOCUMENTS[b, q] > 0}, "jnp.asarray on any table"),
        ({"mask_fn": ops.PrefixMask}, "a callable instance"),
        ({"mask_fn": np.ones((3, 3), bool)}, "must be a function"),
        ({"score_fn": numbers}, r"score_fn numbers fails on the scalars \(score, batch"),
        ({"score_fn": lambda s, *_: s > 0}, "must return one float"),
        ({"window": 0}, "window must be"),
        ({"scale": -1.0}, "scale must be"),
        ({"window": 2, "positions": np.arange(3)}, r"positions must be integers of shape \[1, 3\]"),
    ],
)
def test_mistakes_are_named_in_a_line(options, message):
    with pytest.raises(InputError, match=message) as caught:
        ops.attention(*[normal(1, 3, 1, 4)] * 3, **options)
    assert "\n" not in str(caught.value)


def test_a_named_kernel_refuses_what_it_cannot_trace_and_xla_runs_it():
    skip_unless_it_can_run("pallas_interpret", "cpu")

    def bessel(score, *_):
        return jax.scipy.special.i0e(score)

    attend = partial(ops.attention, *[normal(1, 3, 1, 4)] * 3, score_fn=bessel)
    with pytest.raises(BackendError, match="score_fn bessel applies bessel_i0e"):
        attend(implementation="pallas_interpret")
    assert_close(attend(), attend(implementation="plain"))
