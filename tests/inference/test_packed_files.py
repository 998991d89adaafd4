"""Packed weights that are kept on disk."""

import pytest

from nnjax import TextSession
from nnjax.inference import _packed_files, _packer
from tests.helpers import compilations, need_compiler, needs_telemetry
from tests.pretrained import make_model, saved


@pytest.fixture
def kept(tmp_path, monkeypatch):
    saved(tmp_path / "model")
    monkeypatch.setattr(_packed_files, "cache_folder", lambda: tmp_path)
    packed, pack = [], _packer.pack
    monkeypatch.setattr(_packer, "pack", lambda *x, **y: packed.append(1) or pack(*x, **y))

    def run(weights="int8", implementation="native", **options):
        """The scores of a text, and whether anything had to be packed."""
        need_compiler()
        packed.clear()
        options = {"keep_packed": True, "implementation": implementation} | options
        session = TextSession(tmp_path / "model", "cpu", weights, **options)
        return session.log_probabilities("the quick fox").tolist(), bool(packed)

    return run


@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_the_second_session_packs_nothing_and_gives_the_same(kept, implementation):
    scores, _ = kept(implementation=implementation, keep_packed=False)
    runs = [kept(implementation=implementation) for _ in range(2)]
    assert runs == [(scores, True), (scores, False)]


@needs_telemetry
def test_the_second_session_compiles_nothing_unless_a_program_is_damaged(kept, tmp_path):
    def generate(**options):
        session = TextSession(tmp_path / "model", "cpu", implementation="native", **options)
        with compilations() as count:
            return session.generate("the fox", max_tokens=9, seed=0), count()

    need_compiler()
    text, _ = generate()  # after which JAX's own cache has the programs too
    assert [generate(keep_packed=True) for _ in range(2)] == [(text, 4), (text, 0)]
    path = next((tmp_path / "weights").rglob("*.program"))
    path.write_bytes(path.read_bytes()[:-9])
    assert generate(keep_packed=True) == (text, 1)


def test_new_weights_and_damage_are_noticed(kept, tmp_path):
    scores, _ = kept()
    next((tmp_path / "weights").rglob("*.npy")).write_bytes(b"")
    assert [kept(), kept()] == [(scores, True), (scores, False)]
    model = make_model("llama")
    model.lm_head.weight.data *= 2
    model.save_pretrained(tmp_path / "model")
    assert kept()[0] != scores


def test_the_oldest_entry_makes_room_and_no_folder_is_no_fault(kept, tmp_path, monkeypatch):
    scores, _ = kept()
    size = sum(path.stat().st_size for path in (tmp_path / "weights").rglob("*"))
    monkeypatch.setattr(_packed_files, "MOST_BYTES", 2 * size)
    assert [kept(weights)[1] for weights in ("bf16", "bf16", "int8")] == [True, False, True]
    monkeypatch.setattr(_packed_files, "cache_folder", lambda: tmp_path / "model" / "config.json")
    assert kept() == (scores, True)
