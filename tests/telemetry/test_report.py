import json
import linecache
from xml.etree import ElementTree

import jax
import numpy as np
import pytest

from nnjax.telemetry import record
from tests.helpers import needs_telemetry

pytestmark = needs_telemetry
CELL = """for _ in range(3):
    y = step(rows)
    float(y)  # <script>&\x1b[2J
"""


@pytest.fixture
def seen(monkeypatch):
    """A recording of code that, like a notebook's cell, is in no file."""
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, CELL.splitlines(True), "<cell>"))
    names = {"step": jax.jit(lambda x: x.sum()), "rows": np.ones((5, 100), np.float32)}
    with record() as seen:
        exec(compile(CELL, "<cell>", "exec"), names)
    return seen


def test_the_table_groups_events_under_their_lines(seen):
    lines = [" ".join(line.split()) for line in str(seen).splitlines()]
    assert lines[0] == "uploads 3 (6.0 kB), readbacks 3 (12 B), copies 0 (0 B); implicit 6"
    assert lines[4:10] == [
        "<cell>:2 y = step(rows)",
        "compile 1 x jit(<lambda>): first compilation",
        "implicit upload 3 x 6.0 kB float32[5, 100]",
        "execution 3 x jit(<lambda>)",
        r"<cell>:3 float(y) # <script>&\x1b[2J",
        "implicit readback 3 x 12 B float32[]",
    ]
    assert lines[-1].startswith("* Static")


def test_in_a_notebook_code_stays_text(seen):
    page = ElementTree.fromstring(f"<div>{seen._repr_html_()}</div>")
    assert [code.text for code in page.iter("code")][-1] == r"float(y)  # <script>&\x1b[2J"
    assert "implicit readback" in [cell.text for cell in page.iter("td")]


def test_json_holds_the_totals_the_programs_and_every_event(seen):
    exported = json.loads(seen.to_json())
    assert (exported["version"], exported["upload_bytes"], exported["readbacks"]) == (1, 6000, 3)
    (program,) = exported["programs"]
    assert (program["executions"], program["static"]["gemms"]) == (3, 0)
    assert [event["kind"] for event in exported["events"]] == [
        "compile",
        *["upload", "execution", "readback"] * 3,
    ]
    assert exported["events"][2]["source"] == {"file": "<cell>", "line": 2}
    assert exported["events"][2]["program"] == 0
    assert exported["survivors"] == [{"file": "<cell>", "line": 2, "arrays": 1}]


def test_an_empty_or_open_scope_prints():
    with record() as seen:
        assert str(seen).startswith("uploads 0 (0 B)")
        assert json.loads(seen.to_json())["live_after"] is None
