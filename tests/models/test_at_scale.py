"""What saves memory or time must not change what a decoder computes."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest

from nnjax.data import PackedBatches
from nnjax.errors import InputError
from nnjax.losses import next_token_loss
from nnjax.models import Decoder, LoRA
from nnjax.runtime.memory import planned_bytes
from pallas_kernels.target import Target
from tests import oracles
from tests.helpers import GPT2, LLAMA, assert_close, random_params, random_tokens

both = pytest.mark.parametrize("model", [GPT2, LLAMA], ids=["gpt2", "llama"])


def gradients(model, **options):
    return jax.jit(jax.value_and_grad(next_token_loss(model, **options), has_aux=True))


def distance(a, b):
    a, b = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)]) for tree in (a, b))
    return np.linalg.norm(a - b) / np.linalg.norm(b)


@pytest.mark.parametrize(
    ("model", "precision", "limit"),
    [(GPT2, "bf16", 0.04), (replace(LLAMA, qk_norm=True, qk_scale=True), "fp16", 0.005)],
    ids=["bf16", "fp16"],
)
def test_16_bits_compute_and_32_keep(backend, monkeypatch, model, precision, limit):
    monkeypatch.setattr("nnjax.ops.precision.current_target", lambda: Target("cuda", "as on a GPU"))
    params, tokens, low = (
        random_params(model),
        random_tokens(4, 13),
        replace(model, precision=precision),
    )
    (loss, _), grads = gradients(low)(params, tokens)
    (exact, _), exact_grads = gradients(model)(params, tokens)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((loss, grads))} == {"float32"}
    assert abs(loss - exact) < limit / 4
    assert 1e-5 < distance(grads, exact_grads) < limit
    if backend == "cpu":  # where no kernel hides them
        text = gradients(low).lower(params, tokens).as_text()
        products = re.findall(r"dot_general(.*): \(tensor<\S*x(\w+)>", text)
        dense = {dtype for how, dtype in products if "batching_dims" not in how}
        assert dense == {{"bf16": "bf16", "fp16": "f16"}[precision]}
        assert dense <= {dtype for how, dtype in products if "batching_dims" in how}  # attention
        assert set(re.findall(r"rsqrt .*x(\w+)>", text)) == {"f32"}


@pytest.mark.core
def test_remat_and_chunks_give_the_same_gradients_under_dropout(backend):
    model = replace(GPT2, dropout=0.2)
    batch = {"tokens": random_tokens(3, 12), "mask": random_tokens(3, 12, vocab=2)}
    arguments = random_params(model), batch, jax.random.key(0)
    lean = gradients(replace(model, remat=True), chunk=4)  # 11 positions: the last chunk is short
    assert_close(lean(*arguments), gradients(model)(*arguments))


def test_remat_and_chunks_save_the_memory_that_they_promise(backend):
    def compiled(model, **options):
        shapes = jax.eval_shape(model.init, jax.random.key(0))
        return gradients(model, **options).lower(shapes, random_tokens(8, 257)).compile()

    deep = Decoder.gpt2(vocab=17, width=16, depth=16, heads=1, context=256)
    assert planned_bytes(compiled(replace(deep, remat=True))) < planned_bytes(compiled(deep)) / 3
    wide, logits = replace(deep, depth=1, vocab=5000), 4 * 8 * 256 * 5000
    assert planned_bytes(compiled(wide, chunk=16)) < logits / 2 < planned_bytes(compiled(wide))


@both
def test_a_packed_batch_has_the_loss_of_its_documents_alone(backend, model):
    params = random_params(model)
    documents = [random_tokens(n, seed=n) for n in (7, 5, 1, 13, 2, 3, 4)]
    masks = [random_tokens(len(ids), vocab=3, seed=1) > 0 for ids in documents]
    [batch] = PackedBatches(documents, masks=masks, lengths=[13], batch=4).once()
    alone = [
        oracles.cross_entropy(
            oracles.decoder(model, oracles.wide(params), ids[None, :-1]), ids[None, 1:]
        )[0][mask[1:]]
        for ids, mask in zip(documents, masks, strict=True)
        if len(ids) > 1
    ]
    loss, metrics = jax.jit(next_token_loss(model))(params, batch)
    assert batch["segment_ids"].max() > 2
    assert metrics["weight"] == len(np.concatenate(alone))
    assert_close(loss, np.concatenate(alone).mean())


def test_a_repeated_segment_id_starts_anew_and_padding_is_not_counted(backend):
    params, tokens = random_params(GPT2), random_tokens(1, 9)
    ids, mask = [[5, 5, 2, 2, 5, 5, 5, 5, 5]], np.array([[1, 1, 1, 1, 0, 1, 1, 1, 1]], bool)
    packed = jax.jit(GPT2.apply)(params, tokens, segment_ids=np.array(ids), mask=mask)
    assert_close(packed[:, 5:], oracles.decoder(GPT2, oracles.wide(params), tokens[:, 5:]))
    with pytest.raises(InputError, match="takes no segment_ids"):
        GPT2.apply(params, tokens, segment_ids=ids, cache=GPT2.init_cache(1))


@both
def test_lora_is_its_merged_decoder_and_starts_as_its_base(backend, model):
    lora, tokens = LoRA(model, rank=2, alpha=3), random_tokens(2, 9)
    params = random_params(lora)
    merged, up = lora.merge(params), params["lora"]["blocks"]["feed_forward"]["up"]
    change = (
        merged["blocks"]["feed_forward"]["up"]["kernel"]
        - params["base"]["blocks"]["feed_forward"]["up"]["kernel"]
    )
    assert_close(change[1], 1.5 * up["a"]["kernel"][1] @ up["b"]["kernel"][1])
    assert len(jax.tree.leaves(params["lora"])) == 2 * (4 + model.gated)
    assert_close(
        jax.jit(lora.apply)(params, tokens), oracles.decoder(model, oracles.wide(merged), tokens)
    )
    fresh = jax.jit(lora.adapt)(params["base"], jax.random.key(0))
    assert_close(lora.merge(fresh), params["base"], 0)
