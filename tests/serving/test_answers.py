"""Reasoning and tool calls, read from answers in the forms that published templates write."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnjax.data import ByteTokenizer
from nnjax.data.chat import QUESTION, ChatWriter
from nnjax.decoding.constraints import Vocabulary
from nnjax.decoding.job import Piece
from tests.templates import TEMPLATES, tokenizer_with

pytest.importorskip("fastapi")
from nnjax.serving._answers import AnswerReader
from nnjax.serving._tools import CallFormat, Toolbox, call_format, without_tool_turns


def template(calls):
    return (
        "{{ tools | tojson }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<end>\n{% endfor %}"
        "{{ '<turn>assistant\n' if add_generation_prompt }}"
    )


EACH, ARGUMENTS = "{% for c in m.tool_calls %}", "{{ c.function.arguments | tojson }}"
FORMS = {
    "hermes": template(
        EACH
        + '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
        + ARGUMENTS
        + "}\n</tool_call>{% endfor %}"
    ),
    "llama": template(
        EACH + '{"name": "{{ c.function.name }}", "parameters": ' + ARGUMENTS + "}{% endfor %}"
    ),
    "mistral": template(
        "[TOOL_CALLS] ["
        + EACH
        + '{"name": "{{ c.function.name }}", "arguments": '
        + ARGUMENTS
        + ', "id": "{{ c.id }}"}{{ ", " if not loop.last }}{% endfor %}]'
    ),
    "special": template(EACH + "<s>{{ c.function.name }}<unk>" + ARGUMENTS + "{% endfor %}"),
    "qwen3": TEMPLATES["qwen3"],
}
FUNCTIONS = [{"name": "get"}, {"name": "get_time"}]
CALLS = [("get_time", {"zone": '</tool_call>"é'}), ("get", {})]


def written(form, content):
    """An answer with both calls, as the template would teach it."""
    calls = [{"id": "a" * 9, "function": {"name": n, "arguments": a}} for n, a in CALLS]
    writer = ChatWriter(tokenizer_with(FORMS[form]), {"tools": []})
    whole = writer.transcript(
        [QUESTION, {"role": "assistant", "content": content, "tool_calls": calls}]
    )
    return whole.removeprefix(writer.prompt([QUESTION])).removesuffix("<end>\n")


def read(text, size, **options):
    reader, starts = AnswerReader(reasons=True, **options), range(0, len(text), size)
    deltas = [reader.read(Piece(text[n : n + size])) for n in starts]
    deltas.append(last := reader.read(Piece(reason="stop")))
    reasoning, said = "".join(d.reasoning for d in deltas), "".join(d.text for d in deltas)
    return reasoning, said, [(call.name, call.arguments) for call in last.calls], last.reason


@pytest.mark.parametrize("form", FORMS)
def test_calls_are_read_however_the_answer_is_cut(form):
    tools, text = (
        Toolbox(call_format(tokenizer_with(FORMS[form])), FUNCTIONS),
        written(form, "On it."),
    )
    for size in (1, 2, 7, 999):
        assert read(text, size, tools=tools) == ("", "On it.", CALLS, "tool_calls")
    assert read(text, 3, tools=Toolbox(tools.format, FUNCTIONS, parallel=False))[2] == CALLS[:1]


def test_a_broken_or_unknown_call_is_text():
    tools = Toolbox(call_format(tokenizer_with(FORMS["hermes"])), FUNCTIONS)
    for call in ('{"name": "forget", "arguments": {}}', '{"name": "get", "arguments": {"a'):
        assert read(f"So <tool_call>{call}", 3, tools=tools) == ("", f"So {call}", [], "stop")


@given(st.text("<>/think \n", max_size=12), st.integers(1, 9))
def test_reasoning_is_split_off_and_other_text_is_left_as_it_is(text, size):
    assert read(f"\n<think>\nso{text}x</think>\n\nno {text}", size)[:2] == (
        f"so{text}x",
        f"no {text}",
    )
    assert read(f"so</think>no{text}", size, thinking=True)[:2] == ("so", f"no{text}")
    assert read(text, size)[:2] == ("", text)


@pytest.mark.parametrize("name", [None, "llama3", "gemma"])
def test_a_template_without_tools_gets_calls_and_results_as_text(name):
    assert call_format(tokenizer_with(name)) == call_format(ByteTokenizer()) == CallFormat()
    call = {"function": {"name": "get", "arguments": {"a": 1}}}
    results = [{"role": "tool", "content": x} for x in "12"]
    assert without_tool_turns(
        [{"role": "assistant", "content": "", "tool_calls": [call]}, *results]
    ) == [
        {"role": "assistant", "content": '{"name": "get", "arguments": {"a": 1}}'},
        {"role": "user", "content": "Result: 1\nResult: 2"},
    ]


@pytest.mark.parametrize("form", FORMS)
def test_a_strict_tool_leaves_text_free_and_holds_its_call_to_the_schema(form):
    tokenizer = tokenizer_with(FORMS[form])
    parameters = {"properties": {"n": {"const": 1}}, "required": ["n"]}
    own = call_format(tokenizer)
    tools = Toolbox(own, [{"name": "get", "parameters": parameters, "strict": True}])
    grammar = tools.grammar(Vocabulary(tokenizer, tokenizer.vocab_size), None)

    def is_valid(text):
        matcher, ids = grammar.matcher.deep_copy(), tokenizer.encode(text, bare=True)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def call(n, **more):
        return f"So {own.before}get{own.between}{json.dumps({'n': n} | more)}{own.after}"

    assert [is_valid("the fox"), is_valid(call(1)), is_valid(call(2))] == [True, True, False]
    assert not is_valid(call(1, other=1))
