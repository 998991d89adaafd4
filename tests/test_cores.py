import os

import pytest

from nnjax import _cores


@pytest.mark.parametrize(
    ("threads", "a_core", "quota", "tiles"),
    [
        (8, 2, "max 100000", 4),
        (8, 1, "250000 100000", 2),
        (8, 1, "50000 100000", 1),
        (64, 1, "", 16),
    ],
)
def test_a_tile_for_each_core_that_may_be_used(
    tmp_path, monkeypatch, threads, a_core, quota, tiles
):
    for n in range(threads):
        (folder := tmp_path / f"cpu{n}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(str(n // a_core))
    (tmp_path / "quota").write_text(quota)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(threads)), raising=False)
    monkeypatch.setattr(_cores, "_CPUS", tmp_path)
    monkeypatch.setattr(_cores, "_QUOTA", tmp_path / "quota")
    assert _cores.choose_tiles() == tiles
