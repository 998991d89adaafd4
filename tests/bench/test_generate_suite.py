import numpy as np
import pytest

import nnjax
from nnjax.bench import _decode, _generate
from nnjax.runtime import select_backend
from tests.helpers import TEXT
from tests.pretrained import logits, saved


@pytest.fixture
def measure(tmp_path, monkeypatch):
    monkeypatch.setattr(_decode, "_PROBE_BYTES", 2**20)
    monkeypatch.setattr(_decode, "_ROUNDS", 2)
    (text := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")

    def rows(case, backend="cpu", width="f32"):
        source, where = str(tmp_path / "model"), select_backend(backend, 1)
        found = _generate.run(source, where, case.split(), print, widths=[width], texts=[text])
        return {(row.case, row.subject): row for row in found}

    return rows


def test_the_frameworks_are_timed_on_the_same_tokens(backend, measure, tmp_path):
    saved(tmp_path / "model")
    rows = measure("decode long", backend)
    ours, theirs = rows["decode f32", "nnjax xla"], rows["decode f32", "transformers f32"]
    assert not any(row.note for row in rows.values() if row.status == "ok")
    assert theirs.speedup == pytest.approx(ours.value / theirs.value)
    assert "context is too short" in rows["long f32", "nnjax xla"].note


def test_a_peer_is_given_only_what_its_cache_lacks():
    calls = []
    greedy = _decode._stepping(lambda kept, ids: calls.append((kept, ids)) or 7)
    assert greedy([1, 2, 3], 2) + greedy([1, 2, 3], 1) + greedy([1, 5, 3], 1) == [7] * 4
    assert calls == [(0, [1, 2, 3]), (3, [7]), (2, [3]), (1, [5, 3])]


def test_perplexity_is_that_of_transformers(measure, tmp_path, monkeypatch):
    monkeypatch.setattr(_generate, "_PASSAGES", 1)
    monkeypatch.setattr(_generate, "_PASSAGE_CHARACTERS", 40)
    model = saved(tmp_path / "model")
    ids = nnjax.load(tmp_path / "model").tokenizer.encode(TEXT[:40])
    scores = logits(model, [ids])[0, :-1].astype(np.float64)
    losses = np.log(np.exp(scores).sum(axis=1)) - scores[np.arange(len(scores)), ids[1:]]
    exact, narrow = measure("perplexity", width="int8").values()
    assert exact.value == pytest.approx(np.exp(losses.mean()), rel=1e-3)
    assert narrow.value != exact.value
    assert narrow.note.startswith(f"{narrow.value / exact.value - 1:+.2%}")


def test_a_model_that_cannot_be_had_is_skipped_with_the_reason(measure):
    rows = measure("decode memory").values()
    assert [(row.status, "does not exist" in row.note) for row in rows] == [("skipped", True)] * 2
