"""What a seed gives in the built-in models. The figures are those of the first release."""

import json
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import jax
import numpy as np
import pytest

from nnjax import decoding, layers, models, ops
from nnjax.models import Encoder, LoRA, Seq2Seq, to_config
from tests.helpers import GPT2, LLAMA, SHAPE, assert_close, lively_params, random_tokens

PINNED = Path(__file__).with_name("stock.json")
ENCODER = Encoder(**SHAPE, dropout=0.3)
MODELS = {
    "gpt2": replace(GPT2, dropout=0.3),
    "llama": replace(LLAMA, dropout=0.3, depth=5),
    "lora": LoRA(replace(LLAMA, dropout=0.3), rank=2),
    "encoder": ENCODER,
    "seq2seq": Seq2Seq(ENCODER, 17, 2, 12),
}


def fingerprint(x):
    """A number that depends on every entry and on its place."""
    x = np.asarray(x, np.float64).ravel()
    return round(float(x @ np.cos(np.arange(x.size))), 5)


def observe(model):
    params, tokens = jax.jit(model.init)(jax.random.key(0)), random_tokens(2, 6)
    leaves = jax.tree_util.tree_leaves_with_path(params)
    inputs = [tokens] * (2 if isinstance(model, Seq2Seq) else 1)
    dropped = jax.jit(model.apply)(params, *inputs, key=jax.random.key(1))
    seen = {
        "config": json.loads(json.dumps(to_config(model))),
        "weights": {jax.tree_util.keystr(path): fingerprint(leaf) for path, leaf in leaves},
        "dropout": fingerprint(dropped),
    }
    if type(model) is type(GPT2):
        seen["text"] = decoding.generate(model, lively_params(model), [1, 2], max_tokens=30, seed=7)
    return seen


@pytest.mark.core
@pytest.mark.parametrize("name", MODELS)
def test_a_seed_gives_the_same_weights_dropout_and_text(name):
    seen, pinned = observe(MODELS[name]), json.loads(PINNED.read_text())[name]
    assert (seen["config"], seen.get("text")) == (pinned["config"], pinned.get("text"))
    assert_close((seen["weights"], seen["dropout"]), (pinned["weights"], pinned["dropout"]), 1e-3)


@pytest.mark.parametrize("package", [layers, models, ops], ids=lambda package: package.__name__)
def test_a_checkpoint_needs_no_parts_for_a_class_of_ours(package):
    exported = [getattr(package, name) for name in package.__all__]
    classes = [x for x in exported if isinstance(x, type) and is_dataclass(x)]
    parts = [cls for cls in classes if hasattr(cls, "init") or "__call__" in vars(cls)]
    parts = [cls for cls in parts if cls is not layers.Probe]  # which is an argument of a call
    assert parts
    for cls in parts:
        blank = object.__new__(cls)
        for field in fields(cls):
            object.__setattr__(blank, field.name, None)
        assert not to_config(blank)["type"].startswith("custom:")
