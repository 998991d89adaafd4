from dataclasses import replace

import pytest

import nnjax
from nnjax.bench import _serve
from nnjax.bench._client import Response
from nnjax.bench.plan import BenchPlan
from nnjax.runtime import select_backend
from tests.helpers import LLAMA, TEXT, random_params


def test_a_real_server_answers_every_valid_request_and_compiles_nothing(tmp_path, monkeypatch):
    pytest.importorskip("fastapi")
    monkeypatch.setattr(_serve, "_REQUESTS", 100)
    model = replace(LLAMA, vocab=256, depth=1, context=256)
    nnjax.save(tmp_path / "m", model, random_params(model), tokenizer=nnjax.data.ByteTokenizer())
    plan = BenchPlan(model=str(tmp_path / "m"), quick=True)
    found = _serve.run(plan, select_backend("cpu"), _serve.CASES)
    rows = {row.subject: row for case in found for row in case}
    assert 0 < rows["8 clients"].error < 1e-3
    counters = rows["1 client"].counters
    assert (counters["readbacks"], counters["compiles"]) == (2, 0)  # the first token, then a run
    assert {row.status for row in rows.values()} == {"ok"}
    assert all(part in rows["32 clients"].note for part in ("answered", "refused", "left early"))
    ratio = rows["8 clients"].value / rows["1 client"].value
    assert rows["8 clients"].note.startswith(f"{ratio:.2f} times")


def test_an_answer_that_breaks_off_fails_the_load():
    class Broken:
        def post(self, path, body, leave_after=-1):
            return Response(400 if body in _serve._MALFORMED else 200)

        def metrics(self):
            return {"nnjax_compiles_total": 0}

    assert next(_serve._load("load", Broken(), "cpu", TEXT, 40)).status == "failed"
