"""What real clients send: openai, LangChain and lm-eval, to a random model that knows of tools."""

import json
import re
from typing import Literal

import numpy as np
import pytest

import nnjax
from tests.helpers import assert_close
from tests.pretrained import edit, make_tokenizer, saved
from tests.serving.servers import refusal, serving
from tests.serving.test_answers import FORMS

openai, pydantic = pytest.importorskip("openai"), pytest.importorskip("pydantic")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
USER, CHATS = [{"role": "user", "content": "the fox"}], "/v1/chat/completions"
TEMPLATE = FORMS["hermes"].replace(
    "{{ m.content }}", "{{ m.name }}{{ m.reasoning_content }}{{ m.content }}"
)
TEMPLATE += "{{ '<think>\n' if enable_thinking and add_generation_prompt }}"
PUBLISHED = {"do_sample": True, "temperature": 0.6, "top_k": 3, "repetition_penalty": 1.4}


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    days: int = pydantic.Field(ge=1, le=9)


TOOL = openai.pydantic_function_tool(Weather)
ODD = {"type": "function", "function": {"name": "odd", "parameters": {"not": {}}, "type": "x"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    saved(
        folder := tmp_path_factory.mktemp("clients") / "tiny",
        max_position_embeddings=1024,
        num_hidden_layers=1,
    )
    make_tokenizer(TEMPLATE).save_pretrained(folder)
    edit(folder / "generation_config.json", **PUBLISHED)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--slots=2", "--draft=lookup") as server:
        compiled = server.metrics()["compiles_total"]
        yield server
        assert server.metrics()["compiles_total"] == compiled
        server.process.terminate()
        assert "Traceback" not in server.process.communicate()[1]


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client


def chat(client, **request):
    answer = client.chat.completions.create(**{"model": "tiny", "messages": USER} | request)
    type(answer).model_validate(answer.to_dict())
    return answer


def test_sampling_starts_from_the_published_settings(client, folder):
    session, options = nnjax.TextSession(folder), {"max_tokens": 30, "seed": 1}
    rules = {name: value for name, value in PUBLISHED.items() if name != "do_sample"}
    texts = [
        chat(client, **options, extra_body=more).choices[0].message.content
        for more in ({}, {"top_k": -1})
    ]
    assert texts == [session.chat(USER, **options, **rules | more) for more in ({}, {"top_k": 0})]
    assert texts[0] != texts[1]


def test_structured_answers_parse(client, server):
    for seed in range(4):
        request = {"model": "tiny", "temperature": 2, "extra_body": {"seed": seed}}
        answer = client.chat.completions.parse(messages=USER, response_format=Weather, **request)
        assert isinstance(answer.choices[0].message.parsed, Weather)
    response = client.responses.parse(model="tiny", input="a", text_format=Weather)
    assert isinstance(response.output_parsed, Weather)
    closing = dict.fromkeys(make_tokenizer().encode("}", add_special_tokens=False), 100)
    answer = chat(client, response_format={"type": "json_object"}, logit_bias=closing, seed=0)
    assert json.loads(answer.choices[0].message.content) == {}
    more = {"structured_outputs": {"regex": "[0-9]{5}"}}
    assert re.fullmatch(
        "[0-9]{5}",
        client.completions.create(model="tiny", prompt="a", extra_body=more).choices[0].text,
    )

    schema = {"name": "a", "schema": {"type": "array", "uniqueItems": True}}
    body = {"messages": USER, "response_format": {"type": "json_schema", "json_schema": schema}}
    error = refusal(server.ask("POST", CHATS, body), 400)
    assert (error["param"], "uniqueItems" in error["message"]) == ("response_format", True)


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "Weather"}}]
)
def test_a_tool_is_called_whole_or_streamed_and_its_result_goes_back(client, choice):
    request = {"model": "tiny", "messages": USER, "tools": [TOOL], "tool_choice": choice, "seed": 3}
    (whole,) = client.chat.completions.parse(**request).choices
    with client.chat.completions.stream(**request) as stream:
        (streamed,) = stream.get_final_completion().choices
    (call,), (again,) = whole.message.tool_calls, streamed.message.tool_calls
    assert (whole.finish_reason, streamed.finish_reason) == ("tool_calls",) * 2
    assert (whole.message.content, call.function.name) == (None, "Weather")
    assert Weather.model_validate_json(call.function.arguments) == again.function.parsed_arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
    usage = chat(client, messages=[*USER, whole.message, result], tools=[TOOL], max_tokens=1).usage
    function = {"name": "Weather", "arguments": json.loads(call.function.arguments)}
    said = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
    theirs = make_tokenizer(TEMPLATE).apply_chat_template(
        [*USER, said, result], tools=[TOOL], add_generation_prompt=True
    )
    assert usage.prompt_tokens == len(theirs["input_ids"])


def test_tools_that_are_only_on_offer_need_no_schema_that_can_be_enforced(client):
    assert chat(client, tools=[ODD], max_tokens=5, seed=0).choices[0].finish_reason == "length"
    with pytest.raises(openai.BadRequestError, match="schema of odd cannot be enforced"):
        chat(client, tools=[ODD | {"function": ODD["function"] | {"strict": True}}])
    with pytest.raises(openai.BadRequestError, match="does not offer"):
        chat(client, tool_choice="required")


def test_names_reasoning_and_template_options_reach_the_template(client):
    said = {"role": "assistant", "content": "a", "reasoning_content": "the door"}
    turns, more = [USER[0] | {"name": "fox"}, said, *USER], {"enable_thinking": True}
    answer = chat(
        client, messages=turns, max_tokens=9, seed=0, extra_body={"chat_template_kwargs": more}
    )
    theirs = make_tokenizer(TEMPLATE).apply_chat_template(turns, add_generation_prompt=True, **more)
    assert answer.usage.prompt_tokens == len(theirs["input_ids"])
    message = answer.choices[0].message
    assert (message.content, bool(message.reasoning_content)) == ("", True)


def test_a_response_is_a_chat_whole_or_streamed(client):
    request = {"model": "tiny", "input": "the fox", "instructions": "nap", "temperature": 0}
    expected = chat(
        client, messages=[{"role": "system", "content": "nap"}, *USER], temperature=0, max_tokens=20
    )
    whole = client.responses.create(**request, max_output_tokens=20)
    with client.responses.stream(**request, max_output_tokens=20) as stream:
        events = list(stream)
    type(whole).model_validate(whole.to_dict())
    streamed = "".join(
        event.delta for event in events if event.type == "response.output_text.delta"
    )
    assert whole.output_text == streamed == expected.choices[0].message.content
    assert (whole.status, events[-1].type) == ("incomplete", "response.incomplete")
    assert whole.usage.total_tokens == expected.usage.total_tokens


def test_a_response_calls_a_tool_and_takes_its_output_but_keeps_nothing(client):
    request = {"model": "tiny", "tools": [{"type": "function", **TOOL["function"]}]}
    with client.responses.stream(input=USER, tool_choice="required", **request) as stream:
        for event in stream:
            type(event).model_validate(event.to_dict())
        (call,) = stream.get_final_response().output
    Weather.model_validate_json(call.arguments)
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    after = client.responses.create(input=[*USER, call, output], max_output_tokens=4, **request)
    assert client.responses.create(
        input=[*USER, *after.output, *USER], max_output_tokens=1, **request
    ).id
    for param, more in (
        ("previous_response_id", {"input": "a", "previous_response_id": after.id}),
        ("input", {"input": [{"type": "item_reference", "id": "a"}]}),
        ("input", {"input": "x" * 2000}),
        ("tools[0].type", {"input": "a", "tools": [{"type": "web_search"}]}),
    ):
        with pytest.raises(openai.BadRequestError) as error:
            client.responses.create(model="tiny", **more)
        assert error.value.param == param


def test_langchain_gets_structures_and_calls(server):
    langchain = pytest.importorskip("langchain_openai")
    direct = openai.DefaultHttpxClient(trust_env=False)
    model = langchain.ChatOpenAI(
        model="tiny", base_url=f"{server.url}/v1", api_key="-", http_client=direct
    )
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Weather, method=method).invoke("a"), Weather)


def test_lm_eval_scores_as_transformers_does(server, folder, monkeypatch):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    ours = LocalCompletionsAPI(
        f"{server.url}/v1/completions",
        model="tiny",
        tokenizer=str(folder),
        batch_size=3,
        max_length=1024,
        add_bos_token=True,
    )
    theirs = HFLM(str(folder), device="cpu", add_bos_token=True)
    best = nnjax.TextSession(folder).generate("the", max_tokens=1, temperature=0)
    pairs = [("the quick", " fox"), ("the café " * 40, "naps é"), ("the", best)]
    requests = [Instance("loglikelihood", {}, pair, n) for n, pair in enumerate(pairs)]
    found, expected = ours.loglikelihood(requests), theirs.loglikelihood(requests)
    assert_close(np.array(found), np.array(expected))
