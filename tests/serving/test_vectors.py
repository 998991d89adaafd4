import importlib
import json

import numpy as np
import pytest

import nnjax
from nnjax.data import ByteTokenizer
from nnjax.models import MLP, Encoder
from tests.helpers import assert_close, normal, random_params
from tests.serving.servers import refusal, serving


def test_embeddings_as_floats_and_base64(tmp_path):
    model = Encoder(vocab=256, width=16, depth=1, heads=2, context=32)
    nnjax.save(tmp_path, model, params := random_params(model), tokenizer=ByteTokenizer())
    texts = ["é" * n for n in (1, 16, 2, 3, 4, 5, 9)]
    ids = np.array([np.resize(list(text.encode()), 32) for text in texts])
    expected = model.embed(params, ids, mask=np.arange(32) < [[2 * len(t)] for t in texts])
    langchain = pytest.importorskip("langchain_openai")
    flags = "--name", "m", "--import", "tests.serving.small_vocabulary"
    importlib.import_module(flags[-1])
    with serving(tmp_path, *flags) as server, server.client() as client:
        before = server.metrics()["compiles_total"]
        for spelling in ({}, {"encoding_format": "float"}):  # the client's default is base64
            answer = client.embeddings.create(model="m", input=texts, dimensions=16, **spelling)
            assert_close(np.array([each.embedding for each in answer.data]), expected)
            assert answer.usage.prompt_tokens == 80
        cut = client.embeddings.create(model="m", input="é" * 99, extra_body={"truncate": True})
        assert_close(np.array(cut.data[0].embedding), expected[1])
        by_ids = langchain.OpenAIEmbeddings(model="m", api_key="-", client=client.embeddings)
        assert_close(np.array(by_ids.embed_documents(texts)), expected)
        assert server.metrics()["compiles_total"] == before
        for bad in ("x" * 33, "", [], [[]], [[999]], [-1], ["a"] * 2049):
            error = refusal(server.ask("POST", "/v1/embeddings", {"input": bad}), 400)
            assert error["param"] == "input"
        refusal(server.ask("POST", "/v1/embeddings", {"input": "a", "dimensions": 8}), 400)


def test_a_dense_network_predicts(tmp_path):
    model, x = MLP((3, 4, 2), "relu"), normal(5, 3)
    nnjax.save(tmp_path, model, params := random_params(model))
    with serving(tmp_path) as server:
        before = server.metrics()["compiles_total"]
        for rows in (x, x[0], x.round().astype(int)):
            answer = json.loads(server.ask("POST", "/predict", {"input": rows.tolist()}).text)
            assert_close(np.array(answer["output"]), model.apply(params, rows))
        assert server.metrics()["compiles_total"] == before
        for bad in ([1, 2], [[1, 2, 3], [1]], ["1", 2, 3], [1e39, 0, 0], [[0, 0, 0]] * 8193, None):
            assert refusal(server.ask("POST", "/predict", {"input": bad}), 400)["param"] == "input"
        assert "/predict" in refusal(server.ask("GET", "/"), 404)["message"]
