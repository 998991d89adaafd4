"""Change one part, and keep everything else: each model of `mine` through all that nnjax does."""

import functools
import io
import json
import re
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

import nnjax
from nnjax.data import ByteTokenizer, PackedBatches
from nnjax.errors import InputError, NnjaxError
from nnjax.losses import next_token_loss
from nnjax.models import LoRA
from nnjax.ops.packed import Packed
from nnjax.testing import check_model
from tests.helpers import assert_close, assert_identical, named_leaves, need_compiler, random_tokens
from tests.parts import mine
from tests.serving.servers import serving

DECODERS = {"swapped": mine.swapped(), "hybrid": mine.hybrid(), "shipped": mine.shipped()}
MODELS = DECODERS | {"no cache": mine.Bag(), "own cache": mine.CachedBag()}
CLASSES = [
    value for value in vars(mine).values() if getattr(value, "__module__", 0) == mine.__name__
]
CLASSES = [value for value in CLASSES if isinstance(value, type)]

decoders = pytest.mark.parametrize("model", DECODERS.values(), ids=DECODERS)
models = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


@functools.cache
def weights(model):
    """Far enough from fresh ones that greedy text depends on the whole window."""
    rng = np.random.default_rng(0)
    fresh = jax.jit(model.init)(jax.random.key(0))
    return jax.tree.map(lambda x: (x + rng.normal(0, 0.2, x.shape)).astype(np.float32), fresh)


@functools.cache
def full_pass(model):
    return jax.jit(model.apply)


def scores(model, params, ids):
    """Log probabilities after each token, by the full pass. What follows a token cannot matter."""
    padded = np.resize(np.array(ids, np.int32), (1, model.context))
    return np.asarray(jax.nn.log_softmax(full_pass(model)(params, padded)))[0, : len(ids)]


def greedy(model, params, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(scores(model, params, ids[-model.context :])[-1].argmax()))
    return ids[len(prompt) :]


def prompt(length, seed=0):
    return random_tokens(length, vocab=128, seed=seed).tolist()


@models
def test_check_model_passes(model):
    report = check_model(model)
    unusual = {name: note.partition(":")[0] for name, note in report.items() if note != "passed"}
    assert len(report) == 8
    assert unusual == {
        mine.Bag: {"packing": "refused", "cache": "no cache"},
        mine.CachedBag: {"packing": "refused"},
    }.get(type(model), {})


@decoders
def test_packed_bf16_remat_and_fsdp_train_as_plain_f32_does_and_resume(model, tmp_path):
    documents = [np.resize(np.arange(n, 2 * n), 2 * n) for n in (3, 2, 2, 4, 4, 3, 3, 2)]
    batches = PackedBatches(documents, lengths=[17], batch=2)
    assert batches(0)["segment_ids"].max() > 1

    def fit(model, params, steps, **options):
        options |= {"steps": steps, "log_every": 1, "backend": "cpu"}
        return nnjax.fit(loss_of(model), params, optimizer, batches, **options)

    loss_of, optimizer = functools.cache(next_token_loss), optax.adam(3e-3)
    lean, fresh = replace(model, precision="bf16", remat=True), model.init(jax.random.key(0))
    plain, whole = fit(model, fresh, 12), fit(lean, fresh, 12, placement="fsdp")
    losses = np.array([[row["loss"] for row in run.history] for run in (plain, whole)])
    assert losses[0, -1] < losses[0, 0] - 0.5
    gaps = np.abs(losses[0] - losses[1])
    assert 0 < gaps[:4].max() < 0.01
    assert gaps.max() < 0.1  # by now, rounding has sent some tokens to other experts
    assert len(whole.backend.devices) == 2

    half = fit(lean, fresh, 6, placement="fsdp")
    nnjax.save(tmp_path, lean, half.params, state=half.state)
    loaded = nnjax.load(tmp_path, parts=CLASSES)
    assert loaded.model == model
    resumed = fit(lean, loaded.params, 12, resume=loaded.state, placement="fsdp")
    assert_identical(resumed.params, whole.params)


@pytest.mark.parametrize(
    ("name", "adapted"),
    [
        ("swapped", "attention feed_forward/down feed_forward/up"),
        ("no cache", "mix"),
        ("own cache", "mix"),
        ("hybrid", "stack_0/attention stack_1/attention/qkv stack_1/feed_forward/gate ..."),
        ("shipped", "stack_0/attention/inputs stack_1/feed_forward/experts/up ..."),
    ],
)
def test_lora_adapts_what_ops_linear_reads_and_merges(name, adapted):
    model, tokens = MODELS[name], random_tokens(2, 12, vocab=256)
    lora = LoRA(model, rank=2)
    params = lora.adapt(weights(model), jax.random.key(0))
    found = {re.sub(r"^blocks/|/./kernel$", "", leaf) for leaf in named_leaves(params["lora"])}
    expected = set(adapted.split())
    assert found > expected - {"..."} if "..." in expected else found == expected
    assert not any("router" in leaf for leaf in found)

    run = nnjax.fit(
        next_token_loss(lora), params, optax.adam(0.02), [tokens] * 8, steps=8, frozen=["base"]
    )
    assert run.history[-1]["loss"] < run.history[0]["loss"] - 0.1
    assert_identical(run.params["base"], weights(model))
    assert all(np.any(leaf) for leaf in jax.tree.leaves(run.params["lora"]))
    merged = jax.jit(model.apply)(lora.merge(run.params), tokens)
    assert_close(jax.jit(lora.apply)(run.params, tokens), merged, 1e-3)
    text = nnjax.decoding.generate(lora, run.params, prompt(5), max_tokens=4, temperature=0)
    assert text == greedy(model, lora.merge(run.params), prompt(5), 4)


@models
@pytest.mark.parametrize("implementation", ["xla", "native"])
def test_a_session_equals_the_full_pass_whatever_came_before(model, implementation):
    backend = "cpu" if implementation == "native" and need_compiler() else "auto"
    params = weights(model)
    source = model, params, ByteTokenizer()
    session = nnjax.TextSession(source, backend, implementation=implementation)
    assert session.implementation == implementation

    def check(ids, count=6):
        result = session.complete(ids, max_tokens=count, temperature=0, log_probabilities=True)
        assert result.ids == greedy(model, params, ids, count)
        first = scores(model, params, ids)[-1].max()
        assert_close(result.log_probabilities[0], first, 1e-3)
        return ids + result.ids

    text = check([*check(prompt(9)), 1, 2])  # the second goes on from the first
    check([*text[:12], 7])  # rewinds, if it can
    check(prompt(3, seed=1))
    check(prompt(30, seed=2))  # slides past the context


@models
def test_int8_is_close_and_packs_only_what_ops_linear_reads(model):
    need_compiler()
    source, ids = (model, weights(model), ByteTokenizer()), prompt(24)
    exact = scores(model, weights(model), ids)[np.arange(23), ids[1:]]
    for implementation in ("xla", "native"):
        session = nnjax.TextSession(source, "cpu", "int8", implementation=implementation)
        assert 1e-4 < np.median(np.abs(session.log_probabilities(ids) - exact)) < 0.1
        assert len(session.complete(ids, max_tokens=3).ids) == 3
    is_packed = functools.partial(lambda kind, node: isinstance(node, kind), Packed)
    held = jax.tree_util.tree_leaves_with_path(session.resident.params, is_leaf=is_packed)
    plain = {jax.tree_util.keystr(path) for path, leaf in held if not is_packed(leaf)}
    kernels = {re.findall(r"\w+", name)[-2] for name in plain if "kernel" in name}
    assert kernels == {DECODERS["swapped"]: {"mix"}, DECODERS["shipped"]: {"router"}}.get(
        model, set()
    )


@models
def test_requests_that_share_slots_get_what_each_gets_alone(model):
    from tests.serving.batchers import batching, run, ticket

    params = weights(model)
    session = nnjax.TextSession((model, params, ByteTokenizer()))

    def check(*prompts):
        found, _ = run(batcher, [ticket(ids, 5, owner="me") for ids in prompts])
        assert found == [greedy(model, params, ids, 5) for ids in prompts]
        return found

    with batching(session, 2, model.context) as batcher:
        check(prompt(1), prompt(12, 1), prompt(30, 2), prompt(2, 3), prompt(1, 4))
        [reply] = check(prompt(18))
        check([*prompt(18), *reply, 1, 2], prompt(18))  # the next turn, and the first again
        check([*prompt(18), *reply[:2], 3], prompt(10))


@pytest.fixture
def saved(cli, tmp_path):
    def save(name):
        model = MODELS[name]
        nnjax.save(tmp_path / "model", model, weights(model), tokenizer=ByteTokenizer())
        ids = greedy(model, weights(model), list(b"the fox"), 8)
        return model, bytes(ids).decode(errors="replace")

    return save


IMPORT = "--import", "tests.parts.mine"


@pytest.mark.parametrize("name", ["hybrid", "own cache"])
def test_serve_takes_the_classes_from_import(saved, tmp_path, name):
    _, text = saved(name)
    with serving(tmp_path / "model", "--import", mine.__file__) as server:
        request = {"prompt": "the fox", "max_tokens": 8, "temperature": 0}
        answer = json.loads(server.ask("POST", "/v1/completions", request).text)
    assert answer["choices"][0]["text"] == text


@pytest.mark.parametrize("name", ["swapped", "hybrid"])
def test_generate_chat_and_train_take_them_too(cli, saved, monkeypatch, name):
    model, text = saved(name)
    greedily = "--model", "model", "--max-tokens", 8, "--temperature", 0, *IMPORT
    assert cli.json("generate", "--prompt", "the fox", *greedily)["text"] == text

    monkeypatch.setattr("sys.stdin", io.StringIO("hi\n"))
    assert cli("chat", *greedily).out.strip()

    recipe = "--steps", 6, "--stop-at", 4, "--batch", 2, "--out", "run"
    cli("train", "text.txt", "--from", "model", *recipe, *IMPORT)
    cli("train", "--resume", "--out", "run", *IMPORT)
    tuned = nnjax.load("run", parts=CLASSES)
    assert (tuned.model, int(tuned.state["step"])) == (model, 6)


def test_a_checkpoint_imports_nothing_and_says_what_it_needs(cli, saved):
    saved("swapped")
    with pytest.raises(NnjaxError, match=r"parts=\[ALiBi, SquaredMLP, DynamicTanh\].*--import"):
        nnjax.load("model")
    with pytest.raises(NnjaxError, match="needs DynamicTanh,"):
        nnjax.load("model", parts=[mine.ALiBi, mine.SquaredMLP])
    assert "needs ALiBi" in cli.error("generate", "--model", "model")
    assert "no such module" in cli.error("generate", "--model", "model", "--import", "min")
    assert re.search(r"\n    attention +custom:ALiBi\n", cli("inspect", "model").out)
    assert mine.__name__ not in json.dumps(nnjax.models.to_config(DECODERS["swapped"]))


@decoders
def test_export_refuses_what_transformers_would_compute_differently(model, tmp_path):
    with pytest.raises(
        InputError, match=r"(ALiBi|Average|GatedRecurrence), in block 0, has no counterpart"
    ):
        nnjax.formats.export(tmp_path / "out", model, weights(model))
    assert not (tmp_path / "out").exists()
