"""Mask and score functions through `SelfAttention`: one meaning in training and in decoding."""

from dataclasses import dataclass, replace

import jax
import numpy as np
import optax
import pytest

import nnjax
from nnjax import layers, ops
from nnjax.data import ByteTokenizer
from nnjax.errors import InputError
from nnjax.losses import next_token_loss
from nnjax.testing import check_model
from tests.helpers import LLAMA, assert_close, need_compiler, normal, random_params, random_tokens


def with_attention(model=LLAMA, **fields):
    block = model.block
    return model.with_blocks(replace(block, attention=replace(block.attention, **fields)))


def test_functions_of_absolute_positions_survive_padding_packing_the_cache_and_saving():
    functions = {"mask_fn": ops.WindowWithSinks(3, 2), "score_fn": ops.RelativeBias(4, 3)}
    model = with_attention(replace(LLAMA, depth=1), scale=0.8, **functions)
    assert set(check_model(model).values()) == {"passed"}
    assert nnjax.models.from_config(nnjax.models.to_config(model)) == model  # with no `parts`


def test_a_window_counts_real_tokens():
    layer = layers.SelfAttention(8, 2, causal=True, window=2)
    params, x, mask = random_params(layer), normal(1, 6, 8), np.array([[1, 0, 0, 1, 0, 1]], bool)
    apply = jax.jit(layer.apply)
    assert_close(apply(params, x, mask=mask)[mask], apply(params, x[mask][None])[0])


def test_the_relative_bias_is_learned():
    model = with_attention(score_fn=ops.RelativeBias(4, 2))
    params, batches = model.init(jax.random.key(0)), [random_tokens(2, 9)] * 2
    run = nnjax.fit(next_token_loss(model), params, optax.adam(0.1), batches, steps=2)
    bias = np.asarray(run.params["blocks"]["attention"]["score_fn"]["bias"])
    assert bias[..., :3].all()
    assert not bias[..., 3:].any()  # later keys are hidden


@pytest.mark.parametrize("window", [1, 70, None])
def test_the_native_kernel_takes_a_window_a_scale_and_a_cap(window):
    need_compiler()
    stock = replace(LLAMA, vocab=256, depth=1, context=220)
    model = with_attention(stock, window=window, scale=1.5, score_fn=ops.SoftCap(0.7))
    params, ids = random_params(model), random_tokens(190, vocab=128).tolist()
    session = nnjax.TextSession((model, params, ByteTokenizer()), "cpu", implementation="native")
    found = session.complete(ids, max_tokens=20, seed=0, log_probabilities=True)
    ids += found.ids
    logits = jax.jit(model.apply)(params, np.array([ids]))[0, :-1]
    expected = np.asarray(jax.nn.log_softmax(logits))[np.arange(209), ids[1:]]
    assert_close(np.array(found.log_probabilities), expected[-20:])
    assert_close(session.log_probabilities(ids), expected)

    generator = session.resident
    cache = jax.eval_shape(lambda: generator.model.init_cache(generator.params, 1, 8))
    step = jax.make_jaxpr(generator.model.step)(generator.params, np.ones((1, 1), int), None, cache)
    assert "-attention" in str(step)


@dataclass(frozen=True)
class ByRow:
    def __call__(self, batch, head, q_index, k_index):
        return q_index - k_index <= batch


def test_a_server_refuses_a_function_that_reads_the_row():
    pytest.importorskip("fastapi")
    from tests.serving.batchers import batching

    def slots(**functions):
        model = with_attention(replace(LLAMA, vocab=256, depth=1), **functions)
        with batching(
            nnjax.TextSession((model, random_params(model), ByteTokenizer())), 1, 8
        ) as made:
            return made.scheduler.sizes

    with pytest.raises(InputError, match="mask_fn ByRow reads `batch`"):
        slots(mask_fn=ByRow())
    assert slots(score_fn=ops.RelativeBias(4, 2)).rows == 1


def test_a_function_for_other_heads_and_one_that_cannot_be_stored_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"ALiBi\(heads=8\) is not for this layer's 4"):
        with_attention(score_fn=ops.ALiBi(8))
    model = with_attention(mask_fn=lambda batch, head, q, k: q - k < 2)
    with pytest.raises(InputError, match=r"'mask_fn'.*frozen dataclasses"):
        nnjax.save(tmp_path, model, random_params(model))
