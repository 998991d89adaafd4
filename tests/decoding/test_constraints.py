"""Random models under constraints, judged by jsonschema and re."""

import functools
import json
import re
import string
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnjax import TextSession
from nnjax.data import AsciiTokenizer, BPETokenizer, ByteTokenizer, CharTokenizer, WordTokenizer
from nnjax.decoding.scheduler import Scheduler
from nnjax.errors import InputError
from tests.helpers import LLAMA, TEXT, random_params
from tests.templates import tokenizer_with

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")

TOKENIZERS = {
    "bytes": ByteTokenizer(),
    "bpe": BPETokenizer.train(TEXT, 280),
    "chars": CharTokenizer(string.printable + "é"),
    "ascii": AsciiTokenizer(),
    "byte level": tokenizer_with(None),
    "pieces": tokenizer_with("llama3", "pieces"),
    "words": WordTokenizer.train(TEXT, 10),
    "few": CharTokenizer("abc"),
}
SPELLERS = list(TOKENIZERS)[:6]
MODEL = replace(LLAMA, depth=1, context=256)


@functools.cache
def session(kind):
    model = replace(MODEL, vocab=TOKENIZERS[kind].vocab_size)
    return TextSession((model, random_params(model), TOKENIZERS[kind]))


def objects(values):
    def build(properties):
        closed = {"required": list(properties)[:2], "additionalProperties": False}
        return {"type": "object", "properties": properties} | closed

    return st.dictionaries(st.text('ab" \\', max_size=3), values, max_size=3).map(build)


SCHEMAS = st.recursive(
    st.sampled_from(
        [
            {"type": "boolean"},
            {"type": "integer", "minimum": -7, "maximum": 120, "multipleOf": 3},
            {"type": "number", "exclusiveMinimum": 0.5, "maximum": 2},
            {"type": ["string", "null"], "minLength": 2, "maxLength": 4},
            {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
            {"enum": ["the fox", 3, None, {"a": [1]}]},
        ]
    ),
    lambda inner: (
        objects(inner)
        | st.builds(lambda x: {"type": "array", "items": x, "minItems": 1, "maxItems": 2}, inner)
        | st.builds(lambda *x: {"anyOf": list(x)}, inner, inner)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("kind", SPELLERS)
@settings(max_examples=20)
@given(SCHEMAS, st.sampled_from([0, 1, 100]), st.integers(0, 99))
def test_every_answer_is_an_instance_of_its_schema(kind, schema, temperature, seed):
    options = {"temperature": temperature, "seed": seed, "max_tokens": 250}
    result = session(kind).complete("a", schema=schema, **options)
    assert result.reason == "stop" or temperature == 0  # a greedy model may repeat a digit for ever
    if result.reason == "stop":
        jsonschema.validate(json.loads(result.text), schema)


@pytest.mark.parametrize("kind", SPELLERS)
def test_patterns_choices_and_grammars(kind):
    def texts(**constraint):
        results = [
            session(kind).complete("a", seed=seed, temperature=5, **constraint)
            for seed in range(12)
        ]
        assert {result.reason for result in results} == {"stop"}
        return {result.text for result in results}

    pattern = r" [a-c]/[0-9]+" if kind == "ascii" else r" [a-c]é/[0-9]+"
    assert all(re.fullmatch(pattern, text) for text in texts(regex=pattern))
    assert {"no"} < texts(choices=["no", "a", 'a "fox"']) <= {"no", "a", 'a "fox"'}
    for grammar in ('start: "(" start ")" | "x"', 'root ::= "(" root ")" | "x"'):
        found = texts(grammar=grammar)
        assert all(text == "(" * text.count(")") + "x" + ")" * text.count("(") for text in found)
        assert len(found) > 1


def test_words_are_held_to_the_spaces_between_them():
    choices = ["the quick fox", "the door", "naps"]
    found = {
        session("words").generate("a", choices=choices, temperature=9, seed=n) for n in range(30)
    }
    assert found == set(choices)


@pytest.mark.parametrize(
    "pattern", ["[a-z]{3}, the quick brown fox, [0-9]", r'([a-e"]+ [0-4]+;){9}']
)
def test_forced_tokens_and_steady_masks_save_readbacks_and_change_nothing(monkeypatch, pattern):
    own, options = session("byte level"), {"regex": pattern, "seed": [1, 2], "temperature": 3}
    before = own.counts.syncs
    together = own.complete(["a", "b"], log_probabilities=True, **options)
    between = own.counts.syncs
    monkeypatch.setattr(Scheduler, "_can_take_back", lambda *_: False)
    singly = own.complete(["a", "b"], log_probabilities=True, **options)
    assert between - before < own.counts.syncs - between
    for a, b in zip(together, singly, strict=True):
        assert a.ids == b.ids
        assert a.log_probabilities == pytest.approx(b.log_probabilities, abs=1e-4)


def test_a_batch_a_stream_and_a_chat_are_constrained():
    own, options = session("pieces"), {"regex": " [0-9]{9}", "seed": 1}
    assert own.generate(["a", "b"], **options)[0] == "".join(own.stream("a", **options))
    assert re.fullmatch(" [0-9]{9}", own.chat("a", **options))
    assert own.complete("a", max_tokens=3, **options).reason == "length"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            {"schema": {"type": "array", "uniqueItems": True}},
            "schema cannot be enforced.*uniqueItems",
        ),
        ({"schema": {"not": {}, "x-guidance": {"lenient": True}}}, 'enforced.*"not"'),
        ({"schema": {"type": "string", "format": "isbn"}}, "format: isbn"),
        ({"schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"schema": {"$ref": "other.json"}}, "other.json"),
        ({"schema": "{"}, "must be a JSON object"),
        ({"schema": {"const": {1, 2}}}, "must be a JSON object"),
        ({"regex": "(?=a)"}, "regex cannot be enforced.*look-ahead"),
        ({"regex": "a" * 2**21}, "over 1,048,576 characters"),
        ({"regex": "d"}, "no token for what must come first"),
        ({"regex": "abd"}, "no token for what must come after 'ab'"),
        ({"grammar": "start: other"}, 'unknown name: "other"'),
        ({"choices": "abc"}, "list of texts"),
        ({"choices": ["\ud800"]}, "not valid Unicode"),
        ({"regex": "a", "choices": ["a"]}, "one constraint"),
        ({"regex": "a", "stop": "b"}, "Drop stop"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_by_name(options, cause):
    with pytest.raises(InputError, match=cause) as error:
        session("few").generate("a", **options)
    assert "\n" not in str(error.value)
