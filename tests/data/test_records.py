import json
from contextlib import suppress
from dataclasses import replace
from itertools import compress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnjax
from nnjax.data import ByteTokenizer, _records, chat_examples
from nnjax.data._chat import encode_chat
from nnjax.data._records import read_records
from nnjax.errors import InputError

CHAT = [
    {"role": "system", "content": "the fox"},
    {"role": "user", "content": "a café\u2028door"},
    {"role": "assistant", "content": "quick brown"},
    {"role": "user", "content": "naps <end>"},
    {"role": "assistant", "content": "by the door"},
]
LINES = [{"messages": CHAT}, {"prompt": "é", "completion": "b"}, {"text": "one\ntwo"}]
GOOD = json.dumps(LINES[1])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_marks_line_ends_and_blank_lines_change_nothing(tmp_path, encoding, end):
    lines = [json.dumps(line, ensure_ascii=False) for line in LINES]
    path = tmp_path / "a b.jsonl"
    path.write_bytes(
        end.join([lines[0], "", " \t", lines[1], "\ufeff" + lines[2]]).encode(encoding)
    )
    pair = [{"role": "user", "content": "é"}, {"role": "assistant", "content": "b"}]
    found = [(record.where, record.content) for record in read_records([path])]
    assert found == [(f"{path}:1", CHAT), (f"{path}:4", pair), (f"{path}:5", "one\ntwo")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a', "not JSON: Unterminated string starting at column 10"),
        ("[" * 100_000, "nests too deeply"),
        ("[1]", "nothing to train on"),
        ('{"prompt": "a", "completion": null}', "nothing to train on"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "No message is an answer"),
        ('{"messages": [{"role": "user", "content": "a"}, {"from": "gpt"}]}', "Message 2 needs"),
        ('{"text": "\\ud800"}', "U+D800"),
        ("x" * 300_000, "over 200,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named(tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(_records, "MOST_LINE_CHARACTERS", 200_000)
    (path := tmp_path / "data.jsonl").write_text(f"{GOOD}\n\n{line}\n{GOOD}\n")
    with pytest.raises(InputError) as error:
        list(read_records([path]))
    assert str(error.value).startswith(f"{path}:3: ")
    assert message in str(error.value)


_KEYS = st.sampled_from(["messages", "role", "content", "prompt", "completion", "text"])
_VALUES = st.none() | st.integers() | st.sampled_from(["user", "assistant", ""])


@given(st.recursive(_VALUES, lambda inner: st.lists(inner) | st.dictionaries(_KEYS, inner)))
def test_any_json_is_read_or_refused(tmp_path, value):
    (path := tmp_path / "data.jsonl").write_text(json.dumps(value))
    with suppress(InputError):
        [record] = read_records([path])
        assert isinstance(record.content, str) or [*chat_examples(ByteTokenizer(), record.content)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    pretrained = pytest.importorskip("tests.pretrained")
    pretrained.saved(folder := tmp_path_factory.mktemp("model"))
    return nnjax.load(folder).tokenizer


def test_the_mask_is_the_one_that_transformers_gives(tokenizer):
    from tests.pretrained import TEMPLATE, make_tokenizer

    body = "{{ message.content | trim }}<end>"
    marked = f"{{% if message.role == 'assistant' %}}{{% generation %}}{body}{{% endgeneration %}}"
    template = TEMPLATE.replace(body, f"{marked}{{% else %}}{body}{{% endif %}}\n")
    chat = [turn | {"content": turn["content"].removesuffix(" <end>")} for turn in CHAT]
    theirs = make_tokenizer(template).apply_chat_template(
        chat, return_dict=True, return_assistant_tokens_mask=True
    )
    [(ids, mask)] = chat_examples(tokenizer, chat)
    assert (ids, mask) == (theirs["input_ids"][:-1], theirs["assistant_masks"][:-1])  # a newline


FORGETFUL = (
    "{% for m in messages %}<turn>{{ m.role }}\n"
    "{{ m.content if loop.last or m.role != 'assistant' }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


@pytest.mark.parametrize(
    ("changes", "learned"),
    [
        ({}, ["quick brown<end>by the door<end>"]),
        ({"chat_template": FORGETFUL}, ["quick brown<end>", "by the door<end>"]),
        ({"chat_template": None}, [" quick brown\nUser: by the door<end>"]),
    ],
)
def test_only_answers_are_learned_and_after_the_prompt_that_chat_gives(tokenizer, changes, learned):
    tokenizer = replace(tokenizer, **changes)
    examples = list(chat_examples(tokenizer, CHAT))
    assert [tokenizer.decode([*compress(ids, mask)]) for ids, mask in examples] == learned
    (ids, mask), prompt = examples[-1], encode_chat(tokenizer, CHAT[:-1])
    assert (ids[: len(prompt)], mask[len(prompt) - 1 : len(prompt) + 1]) == (prompt, [False, True])
