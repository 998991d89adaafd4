import numpy as np
import pytest

import nnjax
from nnjax import EmbeddingSession, TextSession
from nnjax.errors import CheckpointError, InputError
from tests.helpers import TEXT, assert_close, needs_telemetry, random_tokens
from tests.pretrained import VOCAB, edit, saved, torch

sentence_transformers = pytest.importorskip("sentence_transformers")
TEXTS = [TEXT, "", "Café, HELLO!", TEXT[:40], "a"]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("bert")), saved(folder, "bert")


def sentence_model(bert, folder, pooling, *more):
    parts = sentence_transformers.sentence_transformer.modules
    modules = [parts.Transformer(str(bert[0]), max_seq_length=20), parts.Pooling(16, pooling)]
    modules += [getattr(parts, name)(*arguments) for name, *arguments in more]
    peer = sentence_transformers.SentenceTransformer(modules=modules, device="cpu")
    peer.save(str(folder), create_model_card=False)
    return peer


def test_token_vectors_are_those_of_transformers(backend, bert):
    loaded, tokens, types = (
        nnjax.load(bert[0]),
        random_tokens(2, 9, vocab=VOCAB),
        np.eye(2, 9, 3, int),
    )
    mask = np.arange(9) < np.array([[9], [5]])
    with torch.no_grad():
        expected = bert[1](*(torch.tensor(x).long() for x in (tokens, mask, types)))[0].numpy()
    ours = loaded.model.apply(loaded.params, tokens, mask=mask, types=types)
    assert_close(np.asarray(ours)[mask], expected[mask])


@pytest.mark.parametrize(
    ("pooling", "more"), [("mean", [("Normalize",)]), ("cls", []), ("max", [])]
)
def test_embeddings_are_those_of_sentence_transformers(backend, bert, tmp_path, pooling, more):
    expected = sentence_model(bert, tmp_path, pooling, *more).encode(TEXTS)
    session = EmbeddingSession(tmp_path, backend)
    assert_close(session.embed(TEXTS), expected)
    assert_close(session.embed(TEXTS[0]), expected[0])


def test_what_would_change_an_embedding_is_refused(bert, tmp_path):
    sentence_model(bert, tmp_path / "dense", "mean", ("Dense", 16, 4))
    sentence_model(bert, tmp_path / "last", "lasttoken")
    sentence_model(bert, tmp_path / "prompt", "mean")
    edit(tmp_path / "prompt/config_sentence_transformers.json", default_prompt_name="query")
    for name, message in ("dense", "Dense"), ("last", "lasttoken"), ("prompt", "default_prompt"):
        with pytest.raises(CheckpointError, match=message):
            EmbeddingSession(tmp_path / name)
    with pytest.raises(InputError, match="Use EmbeddingSession"):
        TextSession(bert[0])


@needs_telemetry
def test_many_texts_wait_once_and_keep_their_order(backend, bert, budget):
    session = EmbeddingSession(bert[0], backend)
    expected = np.tile(session.embed(TEXTS), (70, 1))
    with budget(syncs=1, implicit=0, compiles=6):
        assert_close(session.embed(TEXTS * 70), expected)
    assert session.embed([]).shape == (0, 16)
