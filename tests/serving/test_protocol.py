"""A language model's routes, through the official client, against transformers and a session."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnjax
from tests.helpers import assert_close
from tests.pretrained import make_tokenizer, saved, torch
from tests.serving.servers import refusal, serving

openai = pytest.importorskip("openai")
pytestmark = [
    pytest.mark.filterwarnings("ignore:deprecated"),  # the client, about /v1/completions
]
PROMPT, USER = "the quick brown", [{"role": "user", "content": "the fox"}]
GREEDY = {"model": "tiny", "temperature": 0}
NO_END = {"logit_bias": {"0": -100}}
ENDLESS = {"prompt": PROMPT, "max_tokens": 10**6, **NO_END}
TEXTS, CHATS = "/v1/completions", "/v1/chat/completions"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "tiny"
    saved(folder, max_position_embeddings=128, num_hidden_layers=1)
    return folder, pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def server(model):
    flags = (
        "--slots=3 --queue=9 --max-tokens=1000000 --allow-origin=http://app.test --allow-host=me"
    )
    with serving(model[0], *flags.split(), key="sesame") as server:
        yield server
        server.process.terminate()
        assert "Traceback" not in server.process.communicate()[1]


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client


def greedy(model, ids, count, adjust=lambda logits, new: logits):
    """The tokens that transformers draws, and each step's log-probabilities."""
    new, scores = [], []
    while len(new) < count and 0 not in new:
        with torch.no_grad():
            logits = model[1](torch.tensor([ids + new])).logits[0, -1]
        scores.append(logits.log_softmax(-1).numpy())
        new.append(int(adjust(logits.numpy().copy(), new).argmax()))
    return new, np.array(scores)


def test_the_model_is_listed_and_no_other_is_served(client, model):
    assert [each.id for each in client.models.list()] == [client.models.retrieve("tiny").id]
    client.completions.create(model=str(model[0]), prompt="a", max_tokens=1)
    with pytest.raises(openai.NotFoundError) as error:
        client.chat.completions.create(model="other", messages=USER)
    assert (error.value.code, error.value.param) == ("model_not_found", "model")


def test_a_completion_is_that_of_transformers(client, model):
    tokenizer = make_tokenizer()
    new, scores = greedy(model, ids := tokenizer.encode(PROMPT), 16)
    answer = client.completions.create(prompt=PROMPT, logprobs=2, **GREEDY)
    type(answer).model_validate(answer.to_dict())
    (choice,), usage = answer.choices, answer.usage
    assert (choice.text, choice.finish_reason) == (tokenizer.decode(new), "length")
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(ids), 16)
    assert usage.total_tokens == len(ids) + 16
    assert_close(np.array(choice.logprobs.token_logprobs), scores.max(axis=1))
    assert choice.logprobs.text_offset[:2] == [15, 15 + len(choice.logprobs.tokens[0])]
    assert client.completions.create(prompt=ids, echo=True, **GREEDY).choices[0].text == (
        tokenizer.decode(ids) + choice.text
    )


def test_a_chat_goes_through_the_template_in_any_spelling(client, model):
    tokenizer, turns = make_tokenizer(), [{"role": "system", "content": "nap"}, *USER]
    ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    new, scores = greedy(model, ids, 3)
    parts = [{"type": "text", "text": text} for text in ("the ", "fox")]
    answer = client.chat.completions.create(
        messages=[{"role": "developer", "content": "nap"}, {"role": "user", "content": parts}],
        **{"max_completion_tokens": 3, "logprobs": True, "top_logprobs": 4} | GREEDY,
        **dict.fromkeys(["seed", "stop", "n", "tools", "max_tokens"])
        | {"user": "u", "store": False},
    )
    type(answer).model_validate(answer.to_dict())
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (tokenizer.decode(new), "length")
    best = [[each.logprob for each in entry.top_logprobs] for entry in choice.logprobs.content]
    assert_close(np.array(best), -np.sort(-scores)[:, :4])
    again = [*USER, choice.message.model_dump(), *USER]  # as programs send a reply back
    assert client.chat.completions.create(messages=again, max_tokens=1, **GREEDY).choices


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("count", [0, 2])
def test_an_echoed_prompt_is_scored_as_in_transformers(client, model, count, streamed):
    text = "the café naps" * 20
    ids = make_tokenizer().encode(text)
    assert len(ids) > 64  # so it takes two chunks
    answer = client.completions.create(
        prompt=text, echo=True, logprobs=2, max_tokens=count, stream=streamed, **GREEDY
    )
    choices = [chunk.choices[0] for chunk in (answer if streamed else [answer])]
    table = {
        name: [x for each in choices for x in getattr(each.logprobs, name)]
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    }
    ids += greedy(model, ids, count)[0]
    scores = model[1](torch.tensor([ids])).logits[0, :-1].log_softmax(-1).detach().numpy()
    assert table["token_logprobs"][0] is table["top_logprobs"][0] is None
    assert_close(np.array(table["token_logprobs"][1:]), scores[range(len(scores)), ids[1:]])
    best = [max(each.values()) for each in table["top_logprobs"][1:]]
    assert_close(np.array(best), scores[:, : len(make_tokenizer())].max(axis=1))
    assert text[table["text_offset"][2] :].startswith(table["tokens"][2])
    assert (choices[0].text[: len(text)], choices[-1].finish_reason) == (text, "length")


def test_a_model_that_knows_no_tools_ignores_them_unless_one_is_required(client):
    tools = [{"type": "function", "function": {"name": "a"}}]

    def ask(**more):
        return client.chat.completions.create(messages=USER, max_tokens=9, **GREEDY, **more).choices

    assert ask(tools=tools) == ask()
    (cut,) = ask(tools=tools, tool_choice="required")
    assert (cut.message.content, cut.finish_reason) == ('{"name": ', "length")


def test_a_chat_ends_with_the_context_and_drops_turns_only_if_it_may(client, server):
    answer = client.chat.completions.create(messages=USER, max_tokens=999, **NO_END, **GREEDY)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (128, "length")
    body = {"messages": USER * 20, "max_tokens": 1}
    assert refusal(server.ask("POST", CHATS, body), 400)["code"] == "context_length_exceeded"
    answer = server.ask("POST", CHATS, body | {"truncation": "auto"})
    kept = make_tokenizer().apply_chat_template(
        USER * (20 - int(answer.headers["x-forgotten-messages"])), add_generation_prompt=True
    )
    assert 110 < json.loads(answer.text)["usage"]["prompt_tokens"] == len(kept["input_ids"])


def test_bias_and_penalties_follow_the_published_formula(client, model):
    def adjust(logits, new):
        counts = np.bincount(new, minlength=len(logits))
        logits[[0, 70, 71, 72]] += [-100, 12, 11, 10]
        return logits - 0.4 * counts - 1.9 * (counts > 0)

    tokenizer, bias = make_tokenizer(), {"0": -100, "70": 12, "71": 11, "72": 10}
    new, _ = greedy(model, tokenizer.encode(PROMPT), 40, adjust)
    rules = {"frequency_penalty": 0.4, "presence_penalty": 1.9, "logit_bias": bias}
    answer = client.completions.create(prompt=PROMPT, max_tokens=40, **rules, **GREEDY)
    assert answer.choices[0].text == tokenizer.decode(new)


def test_a_seed_gives_the_sessions_text_and_each_choice_another(client, model):
    own = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.3}
    shared = {"temperature": 1.5, "top_p": 0.95, "seed": 2**32 - 2, "max_tokens": 20}
    expected = nnjax.TextSession(model[0]).generate([PROMPT, "a"], **own, **shared)
    answer = client.completions.create(
        model="tiny", prompt=[PROMPT, "a"], n=2, extra_body=own, **shared
    )
    texts = [choice.text for choice in answer.choices]
    assert (texts[::2], len(set(texts))) == (expected, 4)
    assert answer.usage.prompt_tokens == sum(len(make_tokenizer().encode(p)) for p in (PROMPT, "a"))


def test_a_stream_has_the_role_the_text_the_reason_the_usage_and_the_end(client, server):
    request = {"model": "tiny", "messages": USER, "seed": 5, "max_tokens": 60, "logprobs": True}
    request["logit_bias"] = dict.fromkeys("012", -100)  # the special tokens
    whole = client.chat.completions.create(**request)
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    first, *middle, last, usage = chunks = list(client.chat.completions.create(**request))
    for chunk in chunks:
        type(chunk).model_validate(chunk.to_dict())
    assert (first.choices[0].delta.role, len({chunk.id for chunk in chunks})) == ("assistant", 1)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in middle)
    assert text == whole.choices[0].message.content
    assert "\ufffd" in text  # so characters were split over tokens
    spelled = bytes(byte for entry in whole.choices[0].logprobs.content for byte in entry.bytes)
    assert spelled.decode(errors="replace") == text
    assert sum(len(chunk.choices[0].logprobs.content) for chunk in middle) == 60
    assert {chunk.choices[0].finish_reason for chunk in middle} == {None}
    assert (last.choices[0].finish_reason, usage.choices, usage.usage) == (
        "length",
        [],
        whole.usage,
    )
    assert server.ask("POST", CHATS, request).text.endswith("\n\ndata: [DONE]\n\n")


def test_a_stop_string_or_an_end_token_ends_the_text(client):
    letters = {str(n): 100 for n in make_tokenizer().encode("xENDy", add_special_tokens=False)}
    request = {"model": "tiny", "prompt": "a", "seed": 1, "logit_bias": letters, "temperature": 2}
    text = client.completions.create(**request, max_tokens=40).choices[0].text
    stop = text[20:24]
    chunks = list(client.completions.create(**request, max_tokens=40, stop=stop, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"
    ended = client.completions.create(prompt="a", logit_bias={"0": 100}, **GREEDY)
    assert (ended.choices[0].text, ended.choices[0].finish_reason) == ("", "stop")


def test_under_load_each_text_is_what_it_is_alone_and_nothing_compiles_or_moves(client, server):
    def ask(n):
        request = {"prompt": "the fox " * (1 + 2 * n), "seed": n, "temperature": n % 2}
        return client.completions.create(model="tiny", max_tokens=9 + n, **request).choices[0].text

    alone, before = list(map(ask, range(12))), server.metrics()
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(12))) == alone
    added = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert before["compiles_total"] > 0 == added["compiles_total"]
    assert 0 < added["upload_bytes_total"] < 12 * 6000  # the prompts; the weights are 50,000
    assert added['requests_total{route="/v1/completions",status="200"}'] == 12
    assert added["first_token_seconds_count"] == added["queue_seconds_count"] == 12


def test_a_full_queue_is_told_429_and_clients_that_leave_free_their_places(client, server):
    open_ones = [server.open("POST", TEXTS, ENDLESS | {"stream": n % 2 == 0}) for n in range(12)]
    server.wait_for(running=3, waiting=9)
    with pytest.raises(openai.RateLimitError) as error:
        client.completions.create(prompt="a", **GREEDY)
    assert error.value.response.headers["retry-after"] == "1"
    for connection in open_ones:
        connection.close()
    server.wait_for(running=0, waiting=0)


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
MISTAKES = [
    (CHATS, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content"),
    (CHATS, {"messages": [{"role": "critic", "content": "1"}]}, "messages[0].role"),
    (CHATS, {"messages": [{"role": "user", "content": None}]}, "messages[0].content"),
    (CHATS, {"messages": []}, "messages"),
    (CHATS, {"messages": USER * 40}, "messages"),
    (CHATS, {"messages": USER, "tools": [{"type": "function"}]}, "tools[0].function"),
    (CHATS, {"messages": USER, "response_format": {"type": "json_schema"}}, "response_format"),
    (CHATS, {"messages": USER, "response_format": {"type": "json_object"}, "stop": "a"}, "stop"),
    (
        CHATS,
        {"messages": USER, "chat_template_kwargs": {"a": json.loads("[" * 600 + "]" * 600)}},
        "messages",
    ),
    (TEXTS, {"structured_outputs": {"regex": "("}}, "structured_outputs"),
    (CHATS, {"messages": USER, "top_logprobs": 2}, "top_logprobs"),
    (CHATS, {"messages": USER, "stream_options": {}}, "stream_options"),
    (TEXTS, {"prompt": "x" * 200}, "prompt"),
    (TEXTS, {"prompt": "x" * 5_000_000}, "prompt"),
    (TEXTS, {"prompt": "\ud800"}, "prompt"),
    *[(TEXTS, {"prompt": bad}, "prompt") for bad in ([300], [-1], [2**70], [], [[]], 7, [True])],
    *[(TEXTS, {"temperature": bad}, "temperature") for bad in (-1, 3, "1", float("nan"))],
    *[(TEXTS, {"max_tokens": bad}, "max_tokens") for bad in (-1, 1.5, True, 10**7)],
    *[(TEXTS, {"logit_bias": bad}, "logit_bias") for bad in ({"300": 1}, {"a": 1}, {"1": 101})],
    (TEXTS, {"stop": ""}, "stop"),
    (TEXTS, {"n": 13}, "n"),
    (TEXTS, {"best_of": 2}, "best_of"),
    (TEXTS, {"suffix": "end"}, "suffix"),
    (TEXTS, {"colour": "red"}, "colour"),
    *[(TEXTS, bad, None) for bad in (b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000)],
]


def test_each_mistake_is_told_400_with_its_field(server):
    for path, body, param in MISTAKES:
        error = refusal(server.ask("POST", path, body), 400)
        assert (error["param"], error["type"]) == (param, "invalid_request_error"), error
        assert len(error["message"]) < 300
    assert CHATS in refusal(server.ask("POST", "/v1/embeddings", {"input": "a"}), 404)["message"]
    refusal(server.ask("GET", TEXTS), 405)


def test_every_field_that_the_client_knows_is_honoured_or_refused_or_has_no_bearing():
    from openai.types import CompletionCreateParams, EmbeddingCreateParams
    from openai.types.chat import CompletionCreateParams as ChatParams
    from openai.types.responses import ResponseCreateParams

    from nnjax.serving import _requests, _responses

    theirs = CompletionCreateParams.__args__[0], ChatParams.__args__[0], EmbeddingCreateParams
    ours = _requests.CompletionRequest, _requests.Chat, _requests.Embedding
    theirs, ours = (*theirs, ResponseCreateParams.__args__[0]), (*ours, _responses.ResponseRequest)
    for published, body in zip(theirs, ours, strict=True):
        fields = published.__annotations__.keys()
        assert {*body.UNSUPPORTED, *body.NO_BEARING} <= fields
        assert body.model_fields.keys() - fields <= {
            "prompt_cache_key",
            "top_k",
            "min_p",
            "repetition_penalty",
            "truncate",
            "chat_template_kwargs",
            "response_format",
            "structured_outputs",
            "truncation",
        }


def test_a_large_body_is_refused_before_it_is_read_and_while_it_is(server):
    refusal(server.ask("POST", TEXTS, Content_Length=str(10**10)), 413)
    refusal(server.ask("POST", TEXTS, iter([b" " * 2**23, b"{}"])), 413)


def test_a_key_a_known_host_and_a_known_origin_are_needed(server):
    for wrong in ("", "Bearer sesam", "Basic sesame", "Bearer s\xe9same"):
        for path in ("/v1/models", "/metrics"):
            error = refusal(server.ask("GET", path, Authorization=wrong), 401)
            assert error["code"] == "invalid_api_key"
    assert json.loads(server.ask("GET", "/health", Authorization="").text)["context"] == 128
    for host in ("evil.test", "localhost.evil.test", "192.0.2.1:80", ""):
        assert "--allow-host" in refusal(server.ask("GET", "/health", Host=host), 403)["message"]
    for host in ("localhost:1", "[::1]:1", "ME"):
        assert server.ask("GET", "/health", Host=host).status == 200
    for origin in ("http://evil.test", "null", "http://127.0.0.1:1"):
        refusal(server.ask("POST", TEXTS, {}, Origin=origin), 403)
    assert server.ask("POST", TEXTS, {}, Origin=server.url).status == 200
    preflight = {"Origin": "http://app.test", "Access_Control_Request_Method": "POST"}
    for answer in (
        server.ask("OPTIONS", TEXTS, Authorization="", **preflight),
        server.ask("POST", TEXTS, {}, Origin="http://app.test"),
    ):
        assert answer.status == 200
        assert answer.headers["access-control-allow-origin"] == "http://app.test"
