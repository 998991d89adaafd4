from dataclasses import asdict, replace

import jax
import numpy as np
import pytest

import nnjax
from nnjax.bench import _gpt2, _lora, _models
from nnjax.bench._processes import run_module
from nnjax.bench.plan import BenchPlan
from nnjax.data import random_windows
from nnjax.errors import NnjaxError
from nnjax.recipes.recipe import PRESETS
from nnjax.recipes.sizing import estimate
from nnjax.runtime import select_backend
from tests.helpers import assert_close, named_leaves, random_tokens

SMALLER = {"width": 128, "depth": 1, "heads": 2, "context": 64, "batch": 4, "accumulate": 3}


@pytest.mark.parametrize("preset", ["nanogpt-cpu", "gpt2"])
def test_the_peer_trains_the_same_model_in_the_same_way(preset):
    torch = pytest.importorskip("torch")
    from nnjax.bench import _torch_gpt

    def their_name(name, layer):
        """blocks/attention/qkv/kernel is blocks.0.qkv.weight; tokens/embedding, tokens.weight."""
        parts = name.split("/")
        module = f"blocks.{layer}.{parts[-2]}" if parts[0] == "blocks" else parts[0]
        return module + (".bias" if parts[-1] == "bias" else ".weight")

    def their_weights(params):
        return {
            their_name(name, layer): np.array(leaf.T if name.endswith("kernel") else leaf)
            for name, leaves in named_leaves(params).items()
            for layer, leaf in enumerate(leaves if name.startswith("blocks") else [leaves])
        }

    recipe, setup = PRESETS[preset], _torch_gpt.Setup()
    if preset == "gpt2":
        recipe = replace(recipe, **SMALLER, warmup=2)
        setup = _torch_gpt.Setup(**{name: getattr(recipe, name) for name in asdict(setup)})
    assert asdict(setup).items() <= asdict(recipe).items()
    model, peer = recipe.model(65), _torch_gpt.GPT(65, setup)
    params = jax.jit(model.init)(jax.random.key(0))
    start = their_weights(params)
    assert_close(
        {k: w.std().item() for k, w in peer.state_dict().items()}, jax.tree.map(np.std, start), 1e-3
    )
    peer.load_state_dict(jax.tree.map(torch.tensor, start))
    windows = random_windows(random_tokens(999, vocab=65) ** 2 % 65, batch=12, context=64)
    step = _torch_gpt.make_step(peer, "cpu", "fused")
    losses = [step(number, windows(number)) for number in range(12)]

    options = {"steps": 12, "clip_norm": recipe.clip_norm, "log_every": 1, "backend": "cpu"}
    options |= {"accumulate": recipe.accumulate}
    loss_fn = nnjax.losses.next_token_loss(model)
    run = nnjax.fit(loss_fn, params, recipe.make_optimizer(), windows, **options)
    assert losses[-1] < losses[0] - 0.3
    assert_close([row["loss"] for row in run.history], losses, 1e-5)


def test_without_a_gpu_the_gpt2_preset_times_one_row(monkeypatch):
    monkeypatch.setattr(_gpt2, "RECIPE", replace(_gpt2.RECIPE, **SMALLER, vocab=256))
    ours, peer = _gpt2.run(BenchPlan(quick=True), select_backend("cpu"))
    assert (ours.unit, ours.note, peer.peer) == ("tokens/s", "1 x 1 rows of 64", True)
    assert ours.value == pytest.approx(64 / ours.seconds)
    assert 0 < ours.error < 2e-2


def test_presets_have_their_published_sizes():
    sizes = {"nanogpt-cpu": (65, 804_096), "gpt2": (50_257, 124_439_808)}
    for name, (vocab, parameters) in sizes.items():
        assert estimate(PRESETS[name], PRESETS[name].model(vocab)).parameters == parameters


def test_a_process_is_measured_apart_from_its_parent(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "hog.py").write_text("import sys; print(len(b'x' * int(sys.argv[1])))")
    small, large = run_module("hog", [1]), run_module("hog", [200_000_000])
    assert large.output == "200000000"
    assert small.peak_bytes < 100e6 < 200e6 < large.peak_bytes < 300e6
    with pytest.raises(NnjaxError, match="ValueError"):
        run_module("hog", ["many"])


def test_the_lora_case_starts_from_the_peers_loss(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    _models.save_small_llama(tmp_path / "ours")
    run_module("nnjax", ("export", tmp_path / "ours", "--out", tmp_path / "theirs"))
    monkeypatch.setattr(_lora, "_ROUNDS", 1)
    monkeypatch.setattr(_lora.sizing, "choose_precision", lambda _: "f32")
    plan = BenchPlan(quick=True, model=str(tmp_path / "theirs"))
    ours, peer = _lora.run(plan, select_backend("cpu"))
    assert (ours.status, peer.status, peer.peer) == ("ok", "ok", True)
    assert ours.error < 1e-4
    assert "GB resident" in ours.note
