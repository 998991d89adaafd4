import json
from dataclasses import replace
from pathlib import Path

import jax
import pytest

import nnjax
from nnjax.data import ByteTokenizer, CharTokenizer
from nnjax.inference.any_session import open_any
from nnjax.models import MLP, Decoder
from nnjax.runtime import select_backend
from tests.helpers import (
    TEXT,
    assert_close,
    assert_identical,
    compilations,
    named_leaves,
    random_params,
)

ANSWERS = {"the fox": "naps by a door", "a café": "quick brown", "a fox": "naps"}
HELD_OUT = "a fox"  # by its hash
TUNE = ("train", "--out", "run", "--backend", "cpu", "--devices", 1, "--batch", 2)


def write_chats():
    pairs = [*ANSWERS.items()] * 7
    lines = [json.dumps({"prompt": question, "completion": answer}) for question, answer in pairs]
    Path("chat.jsonl").write_bytes(("\r\n\r\n".join(lines)).encode("utf-8-sig"))


def save_source(tokenizer, name="base"):
    model = Decoder.llama(vocab=tokenizer.vocab_size, width=16, depth=1, heads=2, context=48)
    nnjax.save(name, model, random_params(model), tokenizer=tokenizer)


def test_lora_teaches_a_transformers_model_answers_that_transformers_then_gives(cli):
    pretrained = pytest.importorskip("tests.pretrained")
    transformers, torch = pretrained.transformers, pretrained.torch
    original = pretrained.saved("base")
    write_chats()
    report = cli.json(
        *TUNE, "chat.jsonl", "--from", "base", "--lora", 8, "--steps", 300, "--lr", 0.01
    )

    # The loss before training is over the held-out answer alone, as transformers computes it.
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    turns = [{"role": "user", "content": HELD_OUT}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    learned = [*tokenizer.encode(ANSWERS[HELD_OUT], add_special_tokens=False), 0]
    ids, labels = torch.tensor([prompt + learned]), torch.tensor([[-100] * len(prompt) + learned])
    loss = original(ids, labels=labels).loss.item()
    assert report["first_val_loss"] == pytest.approx(loss, abs=1e-4)

    tuned = nnjax.load("run")
    assert_identical(tuned.params["base"], nnjax.load("base").params)
    moments = sum(leaf.size for leaf in jax.tree.leaves(tuned.state["optimizer"]))
    assert moments == pytest.approx(2 * report["trained_parameters"], rel=0.02)
    cli("export", "run", "--out", "exported")
    exported = transformers.AutoModelForCausalLM.from_pretrained("exported")
    ours = tuned.model.apply(tuned.params, ids.numpy())
    assert_close(pretrained.logits(exported, ids), ours, 1e-3)
    flags = ("--chat", "--temperature", 0, "--max-tokens", 16)
    reply = cli.json("generate", "--model", "run", "--prompt", "a café", *flags)
    assert reply["text"] == ANSWERS["a café"]
    assert isinstance(open_any(tuned, select_backend("cpu"), "f32", tiles=1), nnjax.TextSession)


def test_a_fine_tuned_run_resumes_exactly_and_is_a_source_in_turn(cli):
    save_source(CharTokenizer.train(TEXT))
    recipe = ("text.txt", "--from", "base", "--lora", 2, "--steps", 6, "--dropout", 0.1)
    whole = cli.json(*TUNE, *recipe, "--out", "whole")
    cli(*TUNE, *recipe, "--stop-at", 3)
    Path("base").rename("gone")
    resumed = cli.json("train", "--resume", "--out", "run", "--backend", "cpu")
    assert resumed["first_val_loss"] == whole["first_val_loss"] > whole["val_loss"]
    assert_identical(nnjax.load("run").params, nnjax.load("whole").params)

    options = ("--steps", 2, "--frozen", "tokens", "--frozen", "blocks/*/qkv", "--weight-decay", 1)
    again = cli.json(*TUNE, "text.txt", "--from", "whole", *options, "--out", "again")
    assert again["first_val_loss"] == pytest.approx(whole["val_loss"], abs=1e-4)
    source = nnjax.load("whole")
    before, after = map(
        named_leaves, (source.model.merge(source.params), nnjax.load("again").params)
    )
    same = {name for name in before if (before[name] == after[name]).all()}
    assert same == {"tokens/embedding", "blocks/attention/qkv/kernel"}


def test_a_new_model_learns_from_lines_in_fp16_and_goes_on_in_f32(cli):
    write_chats()
    with Path("chat.jsonl").open("a") as file:
        print("\n" + json.dumps({"text": TEXT[:200]}), file=file)
        print(json.dumps({"prompt": "fox", "completion": "a " * 99}), file=file)
    shape = ("--width", 16, "--depth", 1, "--context", 48, "--steps", 40, "--loss-chunk", 16)
    output, errors = cli(*TUNE, "chat.jsonl", *shape, "--precision", "fp16", "--stop-at", 30)
    assert "1 of 23 conversations, such as chat.jsonl:43, are longer" in errors
    assert "metrics     run/metrics.jsonl" in output
    cut = ("--batch", 1, "--accumulate", 2, "--precision", "f32", "--backend", "cpu")
    assert "chat --model run" in cli("train", "--resume", "--out", "run", *cut).out
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [("loss_scale" in row) for row in rows] == [row["step"] <= 30 for row in rows]
    assert rows[-1]["loss"] < rows[0]["loss"] / 2
    assert rows[-1].keys() >= {"val_loss", "tokens_per_second", "flops_share", "grad_norm"}


def test_a_base_model_stops_where_it_was_taught_to_here_and_in_transformers(cli):
    """Its template ends a turn with another token than the one that ends its texts."""
    templates = pytest.importorskip("tests.templates")
    transformers = pytest.importorskip("transformers")
    tokenizer = replace(templates.tokenizer_with("gemma", "pieces"), generation={"top_k": 7})
    model = Decoder.llama(vocab=tokenizer.vocab_size, width=32, depth=1, heads=2, context=48)
    params = model.init(jax.random.key(0))
    nnjax.formats.export("base", model, params, tokenizer=tokenizer, dtype="bfloat16")
    write_chats()
    cli(*TUNE, "chat.jsonl", "--from", "base", "--steps", 120, "--lr", 0.01, "--no-remat")
    turns = [{"role": "user", "content": "a café"}]
    reply = nnjax.TextSession("run").complete(turns, max_tokens=20, temperature=0)
    assert (reply.text, reply.reason) == (ANSWERS["a café"], "stop")

    cli("export", "run", "--out", "exported")
    peer = transformers.AutoModelForCausalLM.from_pretrained("exported")
    assert (str(peer.dtype), peer.generation_config.top_k) == ("torch.bfloat16", 7)
    prompt = transformers.AutoTokenizer.from_pretrained("exported").apply_chat_template(
        turns, add_generation_prompt=True, return_tensors="pt"
    )
    ids = peer.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert ids.tolist() == reply.ids


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("bad.jsonl", "--from", "base"), "bad.jsonl:2: This is not JSON"),
        # Every record has the fault, and they are tokenized in the order of their hashes.
        (("chat.jsonl", "--from", "chars"), "chat.jsonl:5: The character 'U'"),
        (("one.jsonl", "--from", "base"), "has 1 lines of data"),
        (("chat.jsonl", "text.txt", "--from", "base"), "files of one kind"),
        (("chat.jsonl", "--from", "base", "--context", 4), "nothing to predict"),
        (("text.txt", "--from", "base", "--width", 8), "Drop --width"),
        (("text.txt", "--from", "base", "--lora", 99), "rank must be"),
        (("text.txt", "--from", "base", "--frozen", "tokenz"), "'tokenz' matches no leaf"),
        (("text.txt", "--from", "base", "--frozen", "*"), "Every leaf is frozen"),
        (("text.txt", "--from", "mlp"), "takes a Decoder"),
        (("text.txt", "--from", "./nothing"), "does not exist"),
        (("text.txt", "--lora", 4), "Name it with --from"),
        (("text.txt", "--batch", 10**10), "--accumulate, add --remat or --loss-chunk"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_refused_in_a_line_before_compiling(cli, arguments, message):
    save_source(ByteTokenizer())
    save_source(CharTokenizer("abc"), "chars")
    nnjax.save("mlp", MLP((2, 2)), random_params(MLP((2, 2))))
    write_chats()
    Path("one.jsonl").write_text('{"text": "a"}\n')
    Path("bad.jsonl").write_text('{"text": "a"}\n{oops}\n')
    with compilations() as count:
        error = cli.error(*TUNE, *arguments)
        assert count() == 0
    assert message in error
    assert "\n" not in error
    assert not Path("run").exists()
