import contextlib
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nnjax import telemetry
from nnjax.errors import TelemetryError, TransferError
from nnjax.telemetry import _self_test, record
from tests.helpers import ROOT, compilations, needs_telemetry, run_python

pytestmark = pytest.mark.core


def takes_the_fast_path(function, x):
    frames = []
    previous = sys.getprofile()
    sys.setprofile(lambda frame, *_: frames.append(frame.f_code.co_name))
    try:
        function(x)
    finally:
        sys.setprofile(previous)
    return "cache_miss" not in frames


@needs_telemetry
def test_scopes_nest_and_strictness_stays_with_its_scope(backend):
    x = jnp.ones(())
    with record() as outer:
        float(x)
        with record() as inner:
            float(x)
        with pytest.raises(TransferError), record(strict=True), record():
            float(x)
        float(x)
    float(x)
    assert (outer.readbacks, inner.readbacks, len(outer.refused)) == (3, 1, 1)


@needs_telemetry
@pytest.mark.parametrize("fails", [False, True])
def test_jax_is_left_exactly_as_it_was(fails):
    from jax._src import array, dispatch, pjit
    from jax._src.interpreters import pxla
    from jax._src.lib import _jax, xla_client

    owners = [array.ArrayImpl, pxla, pxla.ExecuteReplicated, pxla.MeshExecutable, pjit, _jax]
    owners += [xla_client, dispatch, dispatch.RuntimeTokenSet]

    def state():
        listeners = jax._src.monitoring.get_event_duration_listeners()
        return [dict(vars(owner)) for owner in owners], dict(jax.config.values), listeners

    warm, cold = jax.jit(lambda x: x + 1), jax.jit(lambda x: x + 2)
    x = jax.device_put(np.ones(2, np.float32), jax.devices("cpu")[0])
    warm(x)
    telemetry.self_test()
    before = state()
    with compilations() as count:
        with contextlib.suppress(KeyError), record(strict=True) as seen:
            cold(warm(x))
            assert state() != before
            assert not takes_the_fast_path(warm, x)
            if fails:
                raise KeyError
        cold(x)
        assert count() == seen.compiles == 1
    assert state() == before
    assert takes_the_fast_path(warm, x)
    assert takes_the_fast_path(cold, x)
    assert memoryview(x).nbytes == 8
    assert seen.live_after is not None


@needs_telemetry
def test_a_helper_thread_is_counted_but_not_refused(backend):
    x = jnp.ones(())
    with record(strict=True) as seen, ThreadPoolExecutor(1, "helper") as pool:
        assert pool.submit(lambda: float(x)).result() == 1
    assert [(event.thread, event.implicit) for event in seen.events] == [("helper_0", True)]


@needs_telemetry
def test_threads_with_scopes_of_their_own_keep_apart(backend):
    x, together = jnp.ones(()), threading.Barrier(4, timeout=120)

    def count(reads):
        with record(strict=reads == 0) as seen:
            together.wait()
            for _ in range(reads):
                float(x)
            together.wait()
        return seen.readbacks

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, [0, 1, 50, 200])) == [0, 1, 50, 200]


@needs_telemetry
@pytest.mark.parametrize("began", ["before", "inside"])
def test_a_call_that_straddles_the_edge_of_a_scope_spoils_nothing(began):
    x, tracing, go_on = np.ones(2, np.float32), threading.Event(), threading.Event()
    telemetry.self_test()  # the first use adds to jit's cache key, which would hide a spoiled entry

    @jax.jit
    def slow(x):
        tracing.set()
        go_on.wait(120)
        return -x

    with ThreadPoolExecutor(1) as pool:
        with record() if began == "inside" else contextlib.nullcontext():
            call = pool.submit(slow, x)
            tracing.wait(120)
        with record() if began == "before" else contextlib.nullcontext():
            go_on.set()
            call.result()
    slow(x)
    assert takes_the_fast_path(slow, x)
    with record() as seen:
        slow(x)
    assert seen.executions == 1


@needs_telemetry
@pytest.mark.parametrize(
    ("hook", "unseen"),
    [
        ("watch_readbacks", "device_get"),
        ("hide_the_buffer_protocol", "np.asarray"),
        ("watch_uploads_and_copies", "device_put"),
        ("watch_waits", "a wait"),
        ("watch_compilations", "a recompile"),
        ("note_constants", "a large constant"),
        ("watch_executions", "a host argument"),
        ("leave_the_fast_path", "a host argument"),
    ],
)
def test_a_hook_that_jax_bypasses_fails_the_self_test(monkeypatch, hook, unseen):
    from nnjax.telemetry import hooks

    if hook == "hide_the_buffer_protocol" and jax.default_backend() != "cpu":
        pytest.skip("Only a CPU array has the buffer protocol")
    monkeypatch.setattr(_self_test, "_passed", False)
    [owner] = [each for each in hooks._patching.Hooks.__subclasses__() if hook in vars(each)]
    monkeypatch.setattr(owner, hook, lambda *_: None)
    with pytest.raises(TelemetryError, match=f"cannot see into jax.*for {unseen} it"), record():
        pytest.fail("a blind scope opened")


@needs_telemetry
def test_a_name_that_jax_has_moved_raises_and_leaves_no_hook_behind(monkeypatch):
    from nnjax.telemetry.hooks._transfers import ArrayImpl, xla_client

    value = vars(ArrayImpl)["_value"]
    monkeypatch.setattr(_self_test, "_passed", False)
    monkeypatch.delattr(xla_client, "batched_block_until_ready")
    with pytest.raises(TelemetryError, match="batched_block_until_ready"):
        telemetry.self_test()
    assert vars(ArrayImpl)["_value"] is value


def test_an_old_jax_is_told_what_it_needs(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", min(jax.__version_info__, (0, 5, 0)))
    with pytest.raises(TelemetryError, match=r"needs jax 0\.10"), record():
        pytest.fail("a blind scope opened")


def test_two_places_hold_the_private_names_of_jax():
    private = re.compile(r"\bjax\._[a-z]|(from|import) jaxlib|\._(base_array|device_assignment)")
    users = [p for p in (ROOT / "nnjax").rglob("*.py") if private.search(p.read_text("utf-8"))]
    assert {"hooks" if p.parent.name == "hooks" else p.name for p in users} == {
        "hooks",
        "_absent.py",
    }


CALLBACK_IN_FLIGHT = """
import faulthandler, time
import jax, jax.numpy as jnp
from nnjax import telemetry

faulthandler.dump_traceback_later(60, exit=True)  # its thread needs no GIL


def step(w, x):
    jax.debug.callback(lambda _: time.sleep(0.3), x[0, 0])
    return w + x, 2 * x


# A program with a callback runs in another thread only while an argument is still being computed.
busy, step = jax.jit(lambda x: x @ x @ x), jax.jit(step, donate_argnums={donated})
w, x = jnp.zeros((1024, 1024)), jnp.zeros((1024, 1024))
with telemetry.record() as seen:
    for _ in range(3):
        w, x = step(w, busy(x))
print(seen.syncs)
"""


@needs_telemetry
@pytest.mark.parametrize("donated", [[0], []])
def test_a_host_callback_that_is_still_to_run_hangs_no_scope(donated):
    assert run_python("-c", CALLBACK_IN_FLIGHT.format(donated=donated)).stdout == "0\n"
