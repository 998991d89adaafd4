import pytest

from nnjax.bench import _bandwidth
from nnjax.bench._harness import QUICK
from nnjax.bench.plan import BenchPlan
from nnjax.runtime import select_backend
from tests.helpers import LLAMA


def test_the_share_is_of_the_reads_in_the_same_run(monkeypatch):
    for name, value in {"LLAMA_1B": LLAMA, "_READ_BYTES": 2**20, "Pace": lambda: QUICK}.items():
        monkeypatch.setattr(_bandwidth, name, value)
    ours, reads = _bandwidth.run(BenchPlan(), select_backend("cpu"), "", "f32")
    weights = 4 * (2 * 17 * 16 + 16 + 2 * (16 * 32 + 16 * 16 + 3 * 16 * 48 + 2 * 16))
    assert ours.share == pytest.approx(ours.value * weights / (1e9 * reads.value))
