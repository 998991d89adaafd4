"""Padding and training. tests/inference compares the values with BERT's."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import nnjax
from nnjax.errors import InputError
from nnjax.models import Encoder
from tests.helpers import SHAPE, assert_close, random_params, random_tokens

MODEL = Encoder(**SHAPE, normalize=True)
PARAMS = random_params(MODEL)


@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_padding_changes_nothing_and_an_empty_row_is_zero(backend, pooling):
    model, text = replace(MODEL, pooling=pooling), random_tokens(3)
    tokens = np.array([[*text, 5, 6], [7, 8, *text], [1] * 5])
    mask = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0] * 5], bool)

    def total(params):
        vectors = model.embed(params, tokens, mask=mask)
        return vectors.sum(), (vectors, model.embed(params, text[None])[0])

    grads, (vectors, alone) = jax.jit(jax.grad(total, has_aux=True))(PARAMS)
    assert_close(vectors, np.array([alone, alone, 0 * alone]))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))


def test_dropout_needs_a_key(backend):
    apply, tokens = jax.jit(replace(MODEL, dropout=0.5).apply), random_tokens(1, 4)
    assert_close(apply(PARAMS, tokens), jax.jit(MODEL.apply)(PARAMS, tokens))
    assert not np.allclose(apply(PARAMS, tokens, key=jax.random.key(0)), apply(PARAMS, tokens))


def test_it_is_stored_under_its_name_and_refuses_a_long_text(tmp_path):
    nnjax.save(tmp_path, MODEL, PARAMS)
    assert nnjax.load(tmp_path).model == MODEL
    with pytest.raises(InputError, match="context, 12"):
        MODEL.apply(PARAMS, random_tokens(1, 13))
