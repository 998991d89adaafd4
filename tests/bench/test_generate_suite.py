import pytest

from nnjax.bench import _generate
from nnjax.runtime import select_backend
from tests.pretrained import saved


def test_both_frameworks_are_timed_on_the_same_tokens(backend, tmp_path):
    saved(tmp_path, max_position_embeddings=128)
    ours, theirs = _generate.run(str(tmp_path), select_backend(backend, 1), ["decode"], print)
    assert (ours.note, theirs.subject) == ("", "transformers f32")
    assert theirs.speedup == pytest.approx(ours.value / theirs.value)


def test_a_model_that_cannot_be_had_is_skipped_with_the_reason(tmp_path):
    rows = _generate.run(
        str(tmp_path / "none"), select_backend("cpu", 1), ["decode", "memory"], print
    )
    assert [(row.status, "does not exist" in row.note) for row in rows] == [("skipped", True)] * 2
