import jax
import numpy as np
import pytest

import nnjax
from nnjax import losses
from nnjax.data import WordTokenizer
from nnjax.errors import InputError
from nnjax.models import DualEncoder, Encoder, Seq2Seq, SkipGram, TextClassifier, summary
from tests.helpers import GPT2, assert_close, assert_identical, normal, random_params, random_tokens

ENCODER = Encoder(vocab=17, width=8, depth=1, heads=2, context=6)
TOKENS, MASK = random_tokens(3, 6), np.arange(6) < np.array([[6], [2], [4]])
encode = jax.jit(ENCODER.apply)


@pytest.fixture(autouse=True)
def _exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def pooled(params):
    """Each row alone, with no padding, averaged in NumPy."""
    rows = [encode(params, row[real][None]) for row, real in zip(TOKENS, MASK, strict=True)]
    return np.concatenate([np.mean(np.asarray(row, float), axis=1) for row in rows])


def test_the_classifier_reads_only_real_tokens(backend):
    model = TextClassifier(ENCODER, 4)
    params = random_params(model)
    expected = pooled(params["encoder"]) @ params["head"]["kernel"] + params["head"]["bias"]
    assert_close(jax.jit(model.apply)(params, TOKENS, mask=MASK), expected)


@pytest.mark.parametrize("towers", [("encoder", "encoder"), ("query", "document")])
def test_the_dual_encoder_gives_cosines(backend, towers):
    model = DualEncoder(ENCODER, shared=towers[0] == "encoder")
    params = random_params(model)
    a, b = (x / np.linalg.norm(x, axis=1)[:, None] for x in (pooled(params[n]) for n in towers))
    masks = {"query_mask": MASK[:2], "document_mask": MASK}
    assert_close(jax.jit(model.apply)(params, TOKENS[:2], TOKENS, **masks), a[:2] @ b.T)


def test_info_nce_equals_pytorch(backend):
    torch = pytest.importorskip("torch")
    scores, labels = torch.tensor(normal(5, 5), requires_grad=True), torch.arange(5)
    loss = sum(torch.nn.functional.cross_entropy(x / 0.3, labels) for x in (scores, scores.T)) / 2
    loss.backward()
    found = jax.jit(jax.value_and_grad(lambda x: losses.info_nce(x, temperature=0.3)))(normal(5, 5))
    assert_close(found, (loss.item(), scores.grad.numpy()))
    with pytest.raises(InputError, match=r"must be \[n, n\]"):
        losses.info_nce(normal(2, 3))


def test_the_skip_gram_loss_is_the_papers(backend):
    model, words, contexts = SkipGram(17, 4), random_tokens(5), random_tokens(5, 3)
    params, expected = random_params(model), 0
    v, u = (params[name]["embedding"].astype(float) for name in ("words", "contexts"))
    for word, (seen, *noise) in zip(words, contexts, strict=True):
        expected += (
            np.log1p(np.exp(-u[seen] @ v[word])) + np.log1p(np.exp(u[noise] @ v[word])).sum()
        )
    assert_close(losses.negative_sampling(model.apply(params, words, contexts)), expected / 5)
    with pytest.raises(InputError, match="Expected words"):
        model.apply(params, words, contexts[:2])


@pytest.mark.parametrize(
    "model",
    [
        TextClassifier(ENCODER, 3),
        DualEncoder(ENCODER, False),
        Seq2Seq(ENCODER, 5, 1, 4),
        SkipGram(4, 2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_model_comes_back_from_its_checkpoint(model, tmp_path):
    params, tokenizer = random_params(model), WordTokenizer.train("Un café, un thé", 4)
    nnjax.save(tmp_path, model, params, tokenizer=tokenizer)
    loaded = nnjax.load(tmp_path)
    assert (loaded.model, loaded.tokenizer) == (model, tokenizer)
    assert_identical(loaded.params, params)


def test_the_summary_counts_as_on_paper():
    width, table = GPT2.width, summary(GPT2)
    blocks = GPT2.depth * (12 * width**2 + 13 * width)
    assert table.parameters == (GPT2.vocab + GPT2.context + 2) * width + blocks
    assert table.bytes == 4 * table.parameters
    assert repr(table) == repr(summary(random_params(GPT2)))
