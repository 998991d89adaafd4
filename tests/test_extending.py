"""The example of a new model, run as a project of its own."""

import re
import shutil

import pytest

from tests.helpers import ROOT, needs_telemetry, run_python


@pytest.fixture
def project(tmp_path):
    pytest.importorskip("sklearn")
    for path in ROOT.glob("examples/*vision_transformer.py"):
        shutil.copy(path, tmp_path)
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["nnjax.testing"]')
    return tmp_path


def test_it_learns_on_four_devices_and_comes_back_from_its_checkpoint(project):
    output = run_python("vision_transformer.py", cwd=project).stdout
    assert "4 x host device" in output
    assert float(re.findall(r"accuracy: (.*)%", output)[0]) > 93


@needs_telemetry
def test_it_keeps_its_budget(project):
    assert "1 passed" in run_python("-m", "pytest", "--backend=cpu", cwd=project).stdout
