import dataclasses
import gc
import importlib
import json
import linecache
import threading
import tracemalloc
from contextlib import nullcontext
from functools import partial
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nnjax.errors import InputError, TransferError
from nnjax.runtime import select_backend
from nnjax.telemetry import Event, Source, check, record
from nnjax.telemetry._events import Facts
from nnjax.telemetry._tally import Tally
from tests.helpers import needs_telemetry, normal

pytestmark = [needs_telemetry, pytest.mark.core]
X, MATRIX = normal(2, 3), normal(512, 512)


def causes(*calls):
    with record() as seen:
        for call in calls:
            call()
    return [event.detail.partition(": ")[2] for event in seen.of("compile")]


def test_unrelated_functions_are_not_taken_for_one():
    first, second = jax.jit(lambda x: x + 1), jax.jit(lambda x: x * 2)
    assert causes(lambda: first(X), lambda: second(X[:1])) == ["first compilation"] * 2
    siblings = [jax.jit(lambda x, n=n: x + n) for n in (1, 2)]
    assert causes(lambda: siblings[0](X), lambda: siblings[1](X[:1])) == ["first compilation"] * 2
    warm, cold = jax.jit(lambda x: x - 1), jax.jit(lambda x: x - 2)
    warm(X)
    assert causes(lambda: cold(X[:1])) == ["first compilation"]


def test_equinoxs_functions_are_told_apart_though_jax_sees_one():
    eqx = pytest.importorskip("equinox")
    first, second = eqx.filter_jit(lambda x: x + 1), eqx.filter_jit(lambda x: x * 2)
    assert causes(lambda: first(X), lambda: second(X[:1])) == ["first compilation"] * 2


@partial(jax.tree_util.register_dataclass, data_fields=["x"], meta_fields=["epoch"])
@dataclasses.dataclass(frozen=True)
class Config:
    x: object
    epoch: int


def test_a_static_field_and_a_setting_are_named_with_both_values():
    static, tree = jax.jit(lambda x, config: x, static_argnames="config"), jax.jit(lambda c: c.x)
    found = causes(*(partial(static, X, config=Config("same", n)) for n in (1, 2)))
    assert found[1] == "the static argument config.epoch went from 1 to 2"
    found = causes(*(partial(tree, Config(X, n)) for n in (31, 32)))
    assert all(words in found[1] for words in ("static field", "31", "32"))

    product = jax.jit(lambda x: x @ x.T)
    found = causes(
        *(jax.default_matmul_precision(p)(lambda: product(X)) for p in ("high", "highest"))
    )
    assert found[1] == "the setting jax_default_matmul_precision went from 'high' to 'highest'"


def findings(loop, **options):
    with check(**options) as diagnosis:
        loop()
    return [(each.kind, each.message) for each in diagnosis.findings]


def test_one_recompile_is_a_finding_only_if_nothing_called_for_it():
    def loop(second):
        step = jax.jit(lambda total, x, train: total + x.sum(), static_argnums=2)
        for arguments in ((np.float32(0), X, True), second):
            step(*arguments)

    assert not findings(partial(loop, (np.float32(0), X[:1], True)))  # a last short batch
    assert not findings(partial(loop, (np.float32(0), X, False)))
    [(kind, message)] = findings(partial(loop, (0.0, X, True)))
    assert (kind, "the type of total" in message) == ("recompile", True)


def test_a_large_constant_is_named_and_strict_refuses_it():
    table = np.ones((2**21, 4), np.float32)
    [(kind, message)] = findings(lambda: jax.jit(lambda i: jnp.asarray(table)[i])(0))
    assert (kind, message[:30]) == ("constant", "table, a float32[2097152, 4], ")
    nested = jax.jit(
        lambda x: jax.lax.cond(x > 0, jax.jit(lambda x: x * table), lambda x: x + table, x)
    )
    x = jnp.ones(())
    with pytest.raises(TransferError, match="Pass it as an argument"), record(strict=True):
        nested(x)


@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
def test_a_donation_that_fails_is_named_with_its_reason():
    cpu = jax.devices("cpu")[0]

    def call(function, view=False):
        for _ in range(3):
            x = jnp.negative(jax.device_put(MATRIX, cpu))
            held = np.asarray(x) if view else None
            jax.jit(function, donate_argnums=0)({"w": x})
            del held

    [(_, message)] = findings(partial(call, lambda params: params["w"].astype(jnp.bfloat16)))
    assert "params['w']: no result is left that is float32[512, 512]" in message
    [(_, message)] = findings(partial(call, lambda params: params["w"] + 1, view=True))
    assert "still holds its buffer" in message
    assert not findings(partial(call, lambda params: params["w"] + 1))


def test_an_argument_that_is_still_in_use_is_not_offered_for_donation():
    step, x = jax.jit(lambda x: x + 1), jnp.asarray(MATRIX)
    assert not findings(lambda: [step(x).shape for _ in range(9)])


def test_donation_lowers_the_peak_by_the_size_of_what_is_donated():
    def peak(donated):
        with record() as seen:
            jax.jit(lambda w: w * 2, donate_argnums=donated)(jnp.negative(MATRIX))
        return [*seen.programs][-1].peak_bytes

    assert (peak(()), peak(0)) == (2 * MATRIX.nbytes, MATRIX.nbytes)


def test_a_data_parallel_step_is_clean_until_its_batch_is_moved():
    two = select_backend("cpu", 2)
    step = jax.jit(lambda w, x: w - (x.T @ (x @ w)).mean(axis=0), donate_argnums=0)

    def loop(place):
        w = jnp.negative(jax.device_put(MATRIX, two.replicated))
        for n in range(9):
            w = step(w, place(normal(64, 512, seed=n)))

    assert not findings(partial(loop, lambda x: jax.device_put(x, two.split)))
    roundabout = partial(
        loop, lambda x: jax.device_put(jax.device_put(x, two.devices[0]), two.split)
    )
    assert "resharding" in dict(findings(roundabout))


def test_a_loop_with_no_jit_in_it_and_one_in_another_thread_are_seen():
    def loop():
        x = jnp.ones(3)
        for _ in range(30):
            x = jnp.tanh(x) + x

    def in_a_thread():
        (thread := threading.Thread(target=loop)).start()
        thread.join()

    assert [kind for kind, _ in findings(in_a_thread)] == ["eager"]


def test_setting_up_saving_and_a_prefetching_queue_are_no_loop():
    step = jax.jit(lambda params, x: (params, x.sum()), donate_argnums=0)

    def loop():
        params, queue, losses = [jnp.zeros(n % 3 + 1) * 2 for n in range(60)], [], []
        for n in range(70):
            queue = [*queue[-11:], jax.device_put(normal(256, 256, seed=n))]
            params, loss = step(params, queue[0])
            losses.append(loss)
        jax.device_get((params, losses))

    assert not findings(loop)


def test_a_line_in_an_installed_package_is_charged_only_if_it_is_ones_own(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "plotter.py").write_text("def plot(x):\n    return float(x)\n")
    monkeypatch.syspath_prepend(folder)
    plotter, x = importlib.import_module("plotter"), jnp.ones(())
    for own, code in (((), "plotter.plot(x)"), (["plotter"], "return float(x)")):
        with record(own=own) as seen:
            plotter.plot(x)
        assert seen.events[0].source.code == code
    with pytest.raises(InputError, match="list of packages"), check(own="plotter"):
        pass


def test_a_million_events_take_no_more_memory_than_a_few():
    with record() as seen:
        jax.jit(lambda x: x + 1)(X)
    step, tally = seen.events[-1], Tally()
    upload = Event("upload", Source("loop.py", 2), "", "float32[9]", 36)

    def run(steps):
        for n in steps:
            tally.add(upload, (), Facts(fingerprint=n))
            tally.add(step, (), Facts())

    run(range(490_000 if jax.__version_info__ < (0, 11) else 9))
    tracemalloc.start()
    run(range(10**6, 10**6 + 10_000))
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 50_000
    assert all(len(site.timeline) <= 200 for site in tally.sites.values())


def test_real_steps_leave_nothing_behind():
    step, x = jax.jit(lambda x, y: x + y), jnp.zeros(3)
    with check():
        counts = []
        for _ in range(2):
            for _ in range(1000):
                x = step(x, X[0])
                float(x.sum())
            gc.collect()
            counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 200


CELL = """for _ in range(9):
    float(step(x))  # </code><script>alert(1)</script>&\x1b[2J
"""


def test_source_text_stays_text_in_the_page_the_terminal_and_json(monkeypatch):
    name = "<img src=x>"
    monkeypatch.setitem(linecache.cache, name, (0, None, CELL.splitlines(True), name))
    function = lambda x: x.sum()  # noqa: E731
    function.__name__ = "<b>bold"
    with check() as diagnosis:
        exec(compile(CELL, name, "exec"), {"step": jax.jit(function), "x": jnp.ones(2)})
    page = ElementTree.fromstring(diagnosis.to_html().removeprefix("<!doctype html>"))
    assert not {"script", "img", "b"} & {each.tag for each in page.iter()}
    assert page.find(".//code").text.endswith(r"<script>alert(1)</script>&\x1b[2J")
    assert len(page.findall(".//svg/rect")) >= 3
    assert "\x1b" not in str(diagnosis)
    [finding] = json.loads(diagnosis.to_json())["findings"]
    assert (finding["source"], finding["count"]) == ({"file": name, "line": 2}, 9)


def test_a_scope_that_saw_nothing_does_not_call_that_clean():
    with check() as diagnosis:
        pass
    assert str(diagnosis).startswith("Nothing was seen")
    assert "Nothing was seen" in diagnosis.to_html()


def test_a_checked_loop_returns_to_the_fast_path_and_every_run_is_still_counted(monkeypatch):
    from jax._src import pjit

    step = jax.jit(lambda state: (state[0] + 1, jax.random.fold_in(state[1], 0)), donate_argnums=0)
    state, slow_calls, run = (jnp.zeros(4, "float32"), jax.random.key(0)), [], pjit._run_python_pjit
    state = step(state)
    with check() as diagnosis:
        monkeypatch.setattr(
            pjit, "_run_python_pjit", lambda *a, **k: slow_calls.append(1) or run(*a, **k)
        )
        for n in range(100):
            with record() if n == 50 else nullcontext() as seen:
                state = step(state)
            if seen:  # which asks more of a run than the fast path tells
                assert [each.reused for each in seen.programs.values()] == [2]
    assert len(slow_calls) < 15
    runs = sum(each["runs"] for each in json.loads(diagnosis.to_json())["programs"])
    assert runs == state[0][0] - 1 == 100
    assert jax.dtypes.issubdtype(state[1].dtype, jax.dtypes.prng_key)


def test_a_call_that_crosses_to_the_host_is_seen_to_do_so_in_every_run():
    add, table = jax.jit(jnp.add), np.arange(2**16, dtype="float32")
    ask = jax.jit(lambda x: jax.pure_callback(np.sqrt, x, x))
    uploading, x = jax.jit(lambda x, table: add(x, table[0])), jnp.ones((), "float32")
    with check() as diagnosis:
        for _ in range(40):
            x = ask(uploading(x, table))
    assert {each.kind: each.count for each in diagnosis.findings} == {"upload": 40, "readback": 40}
