import itertools
from functools import partial

import jax
import numpy as np
import pytest

from nnjax.decoding import translate
from nnjax.errors import InputError
from nnjax.models import Encoder, Seq2Seq
from tests.helpers import assert_close, random_params, random_tokens

MODEL = Seq2Seq(Encoder(vocab=17, width=8, depth=1, heads=2, context=6), 4, depth=2, context=3)
PARAMS = random_params(MODEL)
SOURCE, TARGET = random_tokens(2, 6), random_tokens(2, 3, vocab=4)
MASK = np.arange(6) < np.array([[6], [2]])
START, END = 0, 1
apply = jax.jit(MODEL.apply)


@pytest.fixture(autouse=True)
def _exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def pytorch_block(torch, block):
    peer = torch.nn.TransformerDecoderLayer(
        8, 2, 32, 0.0, "gelu", batch_first=True, norm_first=True
    )
    own, cross, feed = (block[name] for name in ("attention", "cross_attention", "feed_forward"))
    joined = jax.tree.map(lambda *x: np.concatenate(x, -1), cross["query"], cross["key_value"])
    linears = {
        "self_attn.in_proj_": own["qkv"],
        "self_attn.out_proj.": own["out"],
        "multihead_attn.in_proj_": joined,
        "multihead_attn.out_proj.": cross["out"],
        "linear1.": feed["up"],
        "linear2.": feed["down"],
        "norm1.": block["attention_norm"],
        "norm2.": block["cross_attention_norm"],
        "norm3.": block["feed_forward_norm"],
    }
    peer.load_state_dict(
        {
            name + ("bias" if leaf == "bias" else "weight"): torch.tensor(x.T)
            for name, leaves in linears.items()
            for leaf, x in leaves.items()
        }
    )
    return peer.requires_grad_(False)


def test_logits_and_alignment_equal_pytorchs_decoder(backend):
    torch = pytest.importorskip("torch")
    memory = torch.tensor(np.array(MODEL.encoder.apply(PARAMS["encoder"], SOURCE, mask=MASK)))
    x = torch.tensor(PARAMS["tokens"]["embedding"][TARGET] + PARAMS["positions"]["embedding"])
    future, padding, weights = torch.ones(3, 3).triu(1).bool(), torch.tensor(~MASK), []
    for n in range(MODEL.depth):
        peer = pytorch_block(torch, jax.tree.map(lambda leaf, n=n: leaf[n], PARAMS["blocks"]))
        asked = peer.norm2(x + peer.self_attn(*[peer.norm1(x)] * 3, attn_mask=future)[0])
        looked = peer.multihead_attn(asked, memory, memory, padding, average_attn_weights=False)
        weights.append(looked[1].numpy())
        x = peer(x, memory, future, memory_key_padding_mask=padding)
    norm, head = PARAMS["final_norm"], PARAMS["head"]
    x = torch.layer_norm(x, [8]).numpy() * norm["scale"] + norm["bias"]
    assert_close(apply(PARAMS, SOURCE, TARGET, mask=MASK), x @ head["kernel"] + head["bias"])
    assert_close(jax.jit(MODEL.alignment)(PARAMS, SOURCE, TARGET, mask=MASK), np.stack(weights))


@pytest.mark.core
def test_cached_steps_equal_one_pass(backend):
    encoded, decode = jax.jit(MODEL.encode)(PARAMS, SOURCE, mask=MASK), jax.jit(MODEL.decode)
    first, cache = decode(PARAMS, encoded, TARGET[:, :2], MODEL.init_cache(2))
    second, cache = decode(PARAMS, encoded, TARGET[:, 2:], cache)
    assert_close(np.hstack([first, second]), apply(PARAMS, SOURCE, TARGET, mask=MASK))
    assert np.isnan(decode(PARAMS, encoded, TARGET[:, 2:], cache)[0]).all()


def every_target(row):
    """The log-probability of each target, from uncached passes over the source without padding."""
    targets = np.array(list(itertools.product(range(4), repeat=3)))
    over = np.cumsum(targets == END, axis=1) - (targets == END) > 0
    inputs = np.pad(targets[:, :-1], [(0, 0), (1, 0)], constant_values=START)
    logits = apply(PARAMS, np.tile(SOURCE[row, MASK[row]], (64, 1)), inputs)
    steps = np.take_along_axis(np.array(jax.nn.log_softmax(logits)), targets[..., None], 2)[..., 0]
    whole = ((targets == END) | ~over).all(axis=1)
    return targets[whole], np.where(over, 0, steps)[whole], (~over)[whole].sum(axis=1)


def search(**options):
    run = jax.jit(partial(translate, MODEL, start=START, end=END, **options))
    return jax.device_get(run(PARAMS, SOURCE, mask=MASK))


def test_enough_beams_rank_every_target(backend):
    found, scores = search(beams=40, length_penalty=0.7)
    for row in range(2):
        targets, steps, lengths = every_target(row)
        expected = steps.sum(axis=1) / lengths**0.7
        assert_close(scores[row], np.sort(expected)[::-1])
        assert found[row, :5].tolist() == targets[np.argsort(-expected)[:5]].tolist()


@pytest.mark.core
def test_one_beam_is_greedy(backend):
    found = search()[0][:, 0]
    inputs = np.pad(found[:, :-1], [(0, 0), (1, 0)], constant_values=START)
    best, over = apply(PARAMS, SOURCE, inputs, mask=MASK).argmax(-1), inputs == END
    assert found.tolist() == np.where(over, END, best).tolist()


def test_bad_input_is_named():
    with pytest.raises(InputError, match="The target must be"):
        apply(PARAMS, SOURCE, np.zeros((2, 4), int))
    with pytest.raises(InputError, match="end must be"):
        translate(MODEL, PARAMS, SOURCE, start=0, end=4)
    with pytest.raises(InputError, match="encoder must be"):
        Seq2Seq("bert", 4, 1, 3)
