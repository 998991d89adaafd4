import json
from dataclasses import dataclass, replace

import jax
import numpy as np
import optax
import pytest

import nnjax
from nnjax.data import ByteTokenizer
from nnjax.errors import BackendError, InputError
from nnjax.layers import Linear, leaf_splits
from nnjax.models import LoRA
from nnjax.runtime.placement import Placement
from tests.helpers import (
    GPT2,
    LLAMA,
    ROOT,
    TEXT,
    assert_close,
    lively_params,
    named_leaves,
    needs_telemetry,
    random_params,
    random_tokens,
    run_nnjax,
    run_python,
)
from tests.parts import mine

pytestmark = needs_telemetry


def test_eight_devices_give_one_devices_losses_and_text():
    found = json.loads(run_python("-m", "tests.training.tensor_parallel", cwd=ROOT).stdout)
    one, *split = found["losses"]
    assert one[-1] < one[0] - 0.5
    np.testing.assert_allclose(split, [one, one], rtol=0, atol=1e-4)
    one, eight = found["generation"]
    assert len(set(one["ids"])) > 5
    assert (eight["ids"], eight["compiles"]) == (one["ids"], 0)
    assert eight["bytes"] == pytest.approx([size / 8 for size in one["bytes"]], rel=0.15)


MODELS = {
    "swapped": mine.swapped(),
    "hybrid": mine.hybrid(),
    "shipped": mine.shipped(),
    "no decoder": mine.CachedBag(),
    "one key-value head": replace(LLAMA, vocab=256, kv_heads=1),
    "lora": LoRA(replace(GPT2, vocab=256), 2),
}


@pytest.mark.parametrize("name", MODELS)
def test_any_parts_train_score_and_generate_as_on_one_device(name):
    model, batch = MODELS[name], random_tokens(4, 9)
    loss_fn, params = nnjax.losses.next_token_loss(model), random_params(model)

    def outcome(placement):
        options = {"backend": "cpu", "placement": placement}
        run = nnjax.fit(loss_fn, params, optax.sgd(0.1), [batch], steps=1, **options)
        session = nnjax.TextSession((model, run.params, ByteTokenizer()), **options)
        drawn = session.complete("To", max_tokens=6, temperature=0, log_probabilities=True)
        return run.params, drawn.ids, drawn.log_probabilities

    assert_close(outcome("model=2"), outcome("data"), 1e-3)


@pytest.mark.core
def test_a_split_session_searches_scores_and_speculates_with_narrow_weights():
    model = replace(LLAMA, vocab=256)
    source = model, lively_params(model), ByteTokenizer()
    one = nnjax.TextSession(source, "cpu", "bf16", implementation="xla")
    two = nnjax.TextSession(source, "cpu", "bf16", placement="model=2", draft=source)
    assert two.generate("abab", max_tokens=6, seed=1) == one.generate("abab", max_tokens=6, seed=1)
    with nnjax.telemetry.budget(copies=0):
        found = two.beam_search("a", max_tokens=3)[0], two.log_probabilities("To be")
    assert found[0][0] == one.beam_search("a", max_tokens=3)[0][0]
    assert_close(found[1], one.log_probabilities("To be"), 1e-3)


@dataclass(frozen=True)
class Wide:
    inner: object = Linear(16, 16)
    splits: object = None

    def init(self, key):
        return {"inner": self.inner.init(key), "own": jax.numpy.ones((16, 4))}

    def apply(self, params, x):
        return x


def test_parts_say_how_their_leaves_split():
    silent = LLAMA.with_blocks(replace(LLAMA.block, feed_forward=mine.SquaredMLP(16)), LLAMA.block)
    assert leaf_splits(LoRA(silent)) == {
        "base/blocks/stack_0/attention/out/kernel": -2,
        "base/blocks/stack_0/attention/qkv/kernel": -2,
        "base/blocks/stack_1/attention/out/kernel": -2,
        "base/blocks/stack_1/attention/qkv/kernel": -2,
        "base/blocks/stack_1/feed_forward/down/kernel": -2,
        "base/blocks/stack_1/feed_forward/gate/kernel": -1,
        "base/blocks/stack_1/feed_forward/up/kernel": -1,
        "base/head/kernel": -1,
        "base/tokens/embedding": -2,
    }
    assert leaf_splits(Wide(splits={"own": -2, "inner/b*": -1})) == {"own": -2, "inner/bias": -1}
    with pytest.raises(InputError, match=r"Wide\.splits gives 0 for the leaf 'own'"):
        leaf_splits(Wide(splits={"own": 0}))


def test_moments_lie_with_their_weights_and_an_odd_vocabulary_stays_whole():
    loss_fn, batches = nnjax.losses.next_token_loss(LLAMA), [random_tokens(1, 9)]
    options = {"steps": 1, "backend": "cpu", "placement": "model=2", "model": LLAMA}
    run = nnjax.fit(
        lambda *x: loss_fn(*x), random_params(LLAMA), optax.adam(0.1), batches, **options
    )
    for tree in (run.params, run.state.optimizer[0].nu):
        shares = {
            name: x.addressable_shards[0].data.shape for name, x in named_leaves(tree).items()
        }
        assert shares["blocks/feed_forward/up/kernel"] == (2, 16, 24)
        assert shares["tokens/embedding"] == (17, 16)


def test_train_resumes_under_another_placement_and_generate_splits(tmp_path):
    pytest.importorskip("orbax.checkpoint")
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")

    def run(*arguments):
        return json.loads(run_nnjax(*arguments, "--backend", "cpu", "--json", cwd=tmp_path).stdout)

    train = "train", "text.txt", "--steps", 4, "--precision", "f32", "--context", 16, "--width", 16
    whole = run(*train, "--out", "whole", "--devices", 1)
    half = run(*train, "--out", "split", "--placement", "data=2,model=2", "--stop-at", 2)
    rest = run("train", "--resume", "--out", "split", "--placement", "model=2", "--devices", 2)
    assert (half["devices"], rest["devices"], rest["placement"]) == (4, 2, "model=2")
    assert rest["val_loss"] == pytest.approx(whole["val_loss"], abs=1e-3)
    generate = "generate", "--model", "split", "--temperature", 0, "--max-tokens", 9
    assert run(*generate, "--placement", "model=2")["text"] == run(*generate)["text"]


@pytest.mark.parametrize(
    ("text", "sizes"), [("model=4", (None, 4)), (" model = 4, data=2", (2, 4)), ("data=8", (8, 1))]
)
def test_a_mesh_is_read_in_any_order(text, sizes):
    assert (Placement.parse(text).data, Placement.parse(text).model) == sizes


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"placement": "tensor"}, InputError, "such as model=4"),
        ({"placement": "model=0"}, InputError, "such as model=4"),
        ({"placement": "model=2,model=2"}, InputError, "such as model=4"),
        ({"placement": "model=2", "model": None}, InputError, "as model="),
        ({"placement": "data=1,model=2", "devices": 1}, InputError, "has 2 devices, not 1"),
        ({"placement": "model=2", "devices": 1}, InputError, "groups of model=2"),
        ({"placement": "model=4"}, BackendError, "there are 2"),
    ],
)
def test_a_mesh_that_cannot_be_is_refused(options, error, words):
    options = {"steps": 1, "backend": "cpu", "model": LLAMA} | options
    with pytest.raises(error, match=words):
        nnjax.fit(lambda p, b, k: p, 1.0, optax.sgd(1), [0], **options)


def test_a_session_has_no_data_axis_and_a_kernel_no_model_axis():
    with pytest.raises(InputError, match="start more sessions"):
        nnjax.TextSession("unread", placement="data=2")
    model = replace(LLAMA, implementation="pallas_interpret")
    options = {"backend": "cpu", "placement": "model=2"}
    with pytest.raises(BackendError, match="split over a model axis"):
        nnjax.training.evaluate(
            nnjax.losses.next_token_loss(model),
            random_params(model),
            [random_tokens(1, 9)],
            **options,
        )
