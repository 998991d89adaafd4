import json
from pathlib import Path

import jax
import numpy as np
import pytest

import nnjax
from nnjax._tree import named_leaves
from nnjax.data import ByteTokenizer, CharTokenizer
from nnjax.inference._any import open_any
from nnjax.models import MLP, Decoder
from nnjax.runtime import select_backend
from tests.helpers import TEXT, assert_close, assert_identical, compilations, random_params

ANSWERS = {"the fox": "naps by a door", "a café": "quick brown"}
TUNE = ("train", "--out", "run", "--backend", "cpu", "--devices", 1, "--batch", 2)


def write_chats(count=20):
    pairs = [*ANSWERS.items()] * (count // 2)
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

    # The loss before training is over the answers alone, as transformers computes it.
    tokenizer, total, count = transformers.AutoTokenizer.from_pretrained("base"), 0, 0
    prompts = {}
    for question, answer in ANSWERS.items():
        turns = [{"role": "user", "content": question}]
        prompts[question] = tokenizer.apply_chat_template(turns, add_generation_prompt=True)[
            "input_ids"
        ]
        learned = [*tokenizer.encode(answer, add_special_tokens=False), 0]
        ids, labels = (
            torch.tensor([start + learned])
            for start in (prompts[question], [-100] * len(prompts[question]))
        )
        total, count = (
            total + original(ids, labels=labels).loss.item() * len(learned),
            count + len(learned),
        )
    assert report["first_val_loss"] == pytest.approx(total / count, abs=1e-4)
    assert report["val_loss"] < report["first_val_loss"] / 2

    tuned = nnjax.load("run")
    assert_identical(tuned.params["base"], nnjax.load("base").params)
    moments = sum(leaf.size for leaf in jax.tree.leaves(tuned.state["optimizer"]))
    assert moments == pytest.approx(2 * report["trained_parameters"], rel=0.02)
    cli("export", "run", "--out", "exported")
    exported = transformers.AutoModelForCausalLM.from_pretrained("exported")
    for ids in prompts.values():
        assert_close(
            pretrained.logits(exported, [ids]),
            tuned.model.apply(tuned.params, np.array([ids])),
            1e-3,
        )
    flags = ("--chat", "--temperature", 0, "--max-tokens", 16)
    reply = cli.json("generate", "--model", "run", "--prompt", "a café", *flags)
    assert reply["text"] == ANSWERS["a café"]
    assert isinstance(open_any("run", select_backend("cpu"), "f32", tiles=1), nnjax.TextSession)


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
    assert "1 of 22 conversations, the first at chat.jsonl:41, are longer" in errors
    assert "metrics     run/metrics.jsonl" in output
    cut = ("--batch", 1, "--accumulate", 2, "--precision", "f32", "--backend", "cpu")
    assert "chat --model run" in cli("train", "--resume", "--out", "run", *cut).out
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [("loss_scale" in row) for row in rows] == [row["step"] <= 30 for row in rows]
    assert rows[-1]["loss"] < rows[0]["loss"] / 2
    assert rows[-1].keys() >= {"val_loss", "tokens_per_second", "flops_share", "grad_norm"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("bad.jsonl", "--from", "base"), "bad.jsonl:2: This is not JSON"),
        (("chat.jsonl", "--from", "chars"), "chat.jsonl:1: "),
        (("one.jsonl", "--from", "base"), "has 1 lines of data"),
        (("chat.jsonl", "text.txt", "--from", "base"), "files of one kind"),
        (("chat.jsonl", "--from", "base", "--context", 4), "nothing to predict"),
        (("text.txt", "--from", "base", "--width", 8), "Drop --width"),
        (("text.txt", "--from", "base", "--lora", 99), "rank must be"),
        (("text.txt", "--from", "base", "--frozen", "tokenz"), "'tokenz' matches no leaf"),
        (("text.txt", "--from", "base", "--frozen", "*"), "Every leaf is frozen"),
        (("text.txt", "--from", "mlp"), "takes a language model"),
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
