from dataclasses import replace

import numpy as np
import pytest

import nnjax
from nnjax.bench import _bandwidth, _commands, _decode, _generate, _guided, _models
from nnjax.bench._harness import QUICK
from nnjax.bench.plan import BenchPlan
from nnjax.runtime import select_backend
from tests.helpers import TEXT
from tests.pretrained import logits, make_tokenizer, saved

PARTS = ("model", "params", "tokenizer")


@pytest.fixture
def measure(tmp_path, monkeypatch):
    monkeypatch.setattr(_bandwidth, "_READ_BYTES", 2**20)
    monkeypatch.setattr(_decode, "Pace", lambda *_: QUICK)
    (text := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")

    def rows(case, backend="cpu", width="f32"):
        plan = BenchPlan(model=str(tmp_path / "model"), weight_formats=[width], texts=[text])
        found = _generate.run(plan, select_backend(backend), case.split())
        return {(row.case, row.subject): row for rows in found for row in rows}

    return rows


def test_the_frameworks_are_timed_on_the_same_tokens(backend, measure, tmp_path):
    saved(
        tmp_path / "model", "gpt_neox", hidden_size=32, vocab_size=len(make_tokenizer())
    )  # nnjax draws no spare id
    rows = measure("decode long", backend)
    ours, theirs = rows["decode f32", "nnjax xla"], rows["decode f32", "transformers f32"]
    assert not any(row.note for row in rows.values() if row.status == "ok")
    assert (ours.peer, theirs.peer, theirs.unit) == (False, True, "tokens/s")
    assert ours.value == pytest.approx(32 / ours.seconds)
    assert 0 < ours.error < 1e-2
    assert "context is too short" in rows["long f32", "nnjax xla"].reason


def test_a_session_that_computes_another_model_fails_and_is_not_timed(
    measure, tmp_path, monkeypatch
):
    _models.save_small_llama(tmp_path / "model")
    model, params, tokenizer = (getattr(nnjax.load(tmp_path / "model"), x) for x in PARTS)
    wrong = nnjax.TextSession((replace(model, rope_theta=100.0), params, tokenizer), "cpu")
    monkeypatch.setattr(_decode, "open_session", lambda *_, **__: wrong)
    monkeypatch.setattr(_decode, "_STREAMS", [2])
    (row,) = measure("batch").values()
    assert (row.status, row.value, row.reason) == ("failed", None, "the error is above 0.05")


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


def test_int4_is_no_further_from_float32_than_llama_cpps_q4_0(measure, tmp_path):
    pytest.importorskip("llama_cpp")
    _models.save_small_llama(tmp_path / "model")
    rows = {subject: row for (_, subject), row in measure("divergence", width="int4").items()}
    assert 0.3 < rows["nnjax int4"].value / rows["llama.cpp Q4_0"].value < 1


def test_a_model_that_cannot_be_had_is_skipped_with_the_reason(measure):
    rows = measure("decode memory").values()
    assert [(row.status, "does not exist" in row.reason) for row in rows] == [("skipped", True)] * 2


def test_whole_commands_are_timed_from_outside(measure, tmp_path, monkeypatch):
    monkeypatch.setattr(_commands, "_ROUNDS", 1)
    _models.save_small_llama(tmp_path / "model")
    rows = {subject: row for (_, subject), row in measure("command").items()}
    first, whole = (rows[f"nnjax warm: {what}"] for what in ("first token", "whole answer"))
    assert 0 < first.value < whole.value
    assert (whole.note, rows["nnjax cold: rate"].unit) == ("624 tokens", "tokens/s")


def test_a_freeze_shows_in_the_gap_and_in_the_rate():
    *_, rate, gap = _commands._rows("", "a", "cpu", [[1.0, 1.1, 1.2, 2.2, 2.3]], 20, 40)
    assert (rate.value, gap.value) == pytest.approx((16 / 1.3, 1000))
    assert (rate.note[:4], gap.note) == ("0.31", "10.0 times the median, with 4.0 tokens a write")


def test_guesses_and_a_constraint_are_timed_beside_plain_decoding(measure, tmp_path, monkeypatch):
    pytest.importorskip("llguidance")
    monkeypatch.setattr(_guided, "_PACE", QUICK)
    monkeypatch.setattr(_guided, "_TOKENS", 9)
    _models.save_small_llama(tmp_path / "model")
    rows = list(measure("speculation constraint").values())
    assert [row.status for row in rows] == ["ok"] * 10
    for base, row in zip(rows[::2], rows[1::2], strict=True):
        assert row.note == f"{row.value / base.value:.2f} times the rate of {base.subject}"
