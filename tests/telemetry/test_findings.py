"""Each fault, planted in a clean training script of each style, is found at its line."""

import runpy
from pathlib import Path

import pytest

from nnjax.telemetry import check, record
from tests.helpers import need_nnx, needs_telemetry

pytestmark = needs_telemetry
SCRIPTS = Path(__file__).with_name("scripts")
BATCH, LOG, CALL = "    x, y = X[rows], Y[rows]\n", "    if n % 10 == 0:\n", "loss = step("
SPLIT = "jax.NamedSharding(jax.sharding.Mesh(jax.devices(), 'rows'), jax.P('rows'))"
# For each: the changes to a script, and the finding's kind, part of its line and of its message.
FAULTS = {
    "read": ({LOG: "    kept.append(float(loss))\n" + LOG}, "readback", "kept.app", "float32[]"),
    "wait": ({LOG: "    loss.block_until_ready()\n" + LOG}, "readback", "block_", "waits"),
    "print": (
        {"    return scale": "    jax.debug.print('{}', x[0, 0])\n    return scale"},
        "readback",
        CALL,
        "callback",
    ),
    "upload": ({"projection = jax.device_put(projection)\n": ""}, "upload", CALL, "same data"),
    "eager": (
        {BATCH: BATCH + "    x = jnp.tanh(x) * 2\n"},
        "eager",
        "tanh(x) * 2",
        "tanh, multiply",
    ),
    "static": ({"projection, 1.0": "projection, n // 8 + 1.0"}, "recompile", CALL, "2.0 to 3.0"),
    "shape": ({"size=64": "size=64 - n % 4"}, "recompile", CALL, "the shape of"),
    "remade": (
        {LOG: "    step = make_step() if n < 3 else step\n" + LOG},
        "recompile",
        CALL,
        "remade",
    ),
    "constant": (
        {"error**2)": "error**2 * (x @ X.T)[:, :64] ** 2)"},
        "constant",
        CALL,
        "is closed over",
    ),
    "donation": ({"DONATE = True": "DONATE = False"}, "donation", CALL, "two copies"),
    "growth": (
        {LOG: "    kept.append(jax.device_put(x))\n" + LOG},
        "growth",
        "kept.app",
        "131.1 kB",
    ),
    "nan": (
        {"    return scale": "    error = jnp.sqrt(error + 0.1)\n    return scale"},
        "non_finite",
        "jnp.sqrt",
        "sqrt gave NaN",
    ),
    "gather": (
        {
            BATCH: BATCH + f"    x, y = jax.device_put((x, y), {SPLIT})\n",
            "mean(error": "mean(jnp.sort(x, axis=0)[:, :64] * error",
        },
        "collective",
        CALL,
        "sort",
    ),
}
STYLES = [pytest.param("plain", marks=pytest.mark.core), "with_linen", "with_nnx", "with_equinox"]


def script(folder, style, changes):
    if style == "with_nnx":
        need_nnx()
    if style == "with_equinox":
        pytest.importorskip("equinox")
    text = (SCRIPTS / f"{style}.py").read_text()
    for old, new in changes.items():
        assert text.count(old) == 1
        text = text.replace(old, new)
    (folder / "train.py").write_text(text)
    return str(folder / "train.py")


@pytest.mark.parametrize("style", STYLES)
def test_a_clean_script_has_no_finding_and_the_same_results(tmp_path, capsys, style):
    path = script(tmp_path, style, {})
    runpy.run_path(path)
    alone = capsys.readouterr().out
    for nans in (False, True):
        with check(nans=nans) as diagnosis:
            runpy.run_path(path)
        assert capsys.readouterr().out == alone
        assert not diagnosis.findings, diagnosis
    assert len(str(diagnosis).splitlines()) == 6
    assert "24 steps of jit(step)" in str(diagnosis)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("style", STYLES)
def test_a_planted_fault_is_among_the_first_three(tmp_path, style, fault):
    changes, kind, line, words = FAULTS[fault]
    path = script(tmp_path, style, changes)
    with check(nans=fault == "nan") as diagnosis:
        runpy.run_path(path)
    found = [each for each in diagnosis.findings[:3] if each.kind == kind]
    assert found, diagnosis
    assert (found[0].source.file, line in found[0].source.code) == (path, True), diagnosis
    assert words in found[0].message, diagnosis
    assert len(diagnosis.findings) == 1 or fault == "gather", diagnosis


def test_a_recording_gives_the_same_findings(tmp_path):
    path = script(
        tmp_path, "plain", FAULTS["read"][0] | FAULTS["donation"][0] | FAULTS["static"][0]
    )
    with check() as checked:
        runpy.run_path(path)
    with record() as seen:
        runpy.run_path(path)
    ours, theirs = (
        {(f.kind, f.source, f.message, f.count) for f in d.findings}
        for d in (checked, seen.diagnosis)
    )
    assert len(ours) == 3
    assert ours == theirs
    shares = [finding.share for finding in checked.findings]
    assert shares == sorted(shares, reverse=True)
