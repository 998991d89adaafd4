import contextlib
import copy
import math
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jax.experimental import io_callback

import nnjax
from nnjax.errors import TransferError
from nnjax.runtime import select_backend
from nnjax.telemetry import record
from tests.helpers import needs_telemetry

pytestmark = [needs_telemetry, pytest.mark.core]
HOST = np.ones(4, np.float32)
negate = jax.jit(jnp.negative)
positive = jax.jit(lambda x: x > 0)

READS = {
    "float": lambda x: float(x),
    "int": lambda x: int(x),
    "if": lambda x: 1 if positive(x) else 0,
    "item": lambda x: x.item(),
    "tolist": lambda x: x.tolist(),
    "tobytes": lambda x: x.tobytes(),
    "print": lambda x: print(x),
    "repr": lambda x: repr(x),
    "format": lambda x: f"{x:.2f}",
    "math": lambda x: math.exp(x),
    "asarray": lambda x: np.asarray(x),
    "array": lambda x: np.array(x),
    "list of arrays": lambda x: np.stack([x]),
    "ufunc": lambda x: np.exp(x),
    "assignment": lambda x: np.zeros(2).__setitem__(slice(None), x),
    "pickle": lambda x: pickle.dumps(x),
    "a constant in jit": lambda x: jax.jit(lambda: x + 1)(),
    "debug.print": lambda x: jax.jit(lambda x: jax.debug.print("{}", x))(x),
    "pure_callback": lambda x: jax.jit(lambda x: jax.pure_callback(np.sin, x, x))(x),
    "io_callback": lambda x: jax.jit(lambda x: io_callback(np.sin, x, x))(x),
}


@pytest.mark.parametrize("how", READS)
def test_every_ordinary_read_is_counted_at_its_line_and_refused_when_strict(backend, how):
    read, x = READS[how], jnp.ones(())
    with record() as seen:
        jax.block_until_ready(read(x))
        jax.effects_barrier()
    (event,) = seen.of("readback")
    assert (event.implicit, seen.uploads) == (True, 0)
    assert (event.source.file, event.source.line) == (__file__, read.__code__.co_firstlineno)

    refusal = f"Disallowed device-to-host transfer.*test_transfers.py:{event.source.line}"
    with pytest.raises(TransferError, match=refusal), record(strict=True) as seen:
        read(x)
    assert seen.readbacks == 0


@pytest.mark.parametrize("read", [np.asarray, np.from_dlpack, list])
def test_reading_a_sharded_or_exported_array_is_seen(read):
    cpu = select_backend("cpu", 1 if read is np.from_dlpack else 2)
    x = jax.device_put(HOST, cpu.split)
    with record() as seen:
        read(x)
    assert seen.readbacks >= 1
    assert {event.bytes for event in seen.of("readback")} == {16}


def test_if_on_a_comparison_is_refused(backend):
    x = jnp.ones(())
    with pytest.raises(TransferError), record(strict=True):
        bool(x > 0)


def test_explicit_transfers_pass_a_strict_scope(backend):
    with record(strict=True) as seen:
        result = jax.device_get(negate(jax.device_put(HOST)))
    assert result.tolist() == [-1] * 4
    assert (seen.uploads, seen.upload_bytes, seen.readbacks, seen.readback_bytes) == (1, 16, 1, 16)
    assert (seen.implicit, seen.executions, seen.copies) == (0, 1, 0)


def test_a_swallowed_refusal_is_raised_when_the_scope_ends(backend):
    x = jnp.ones(4)
    with pytest.raises(TransferError, match="caught this error"), record(strict=True):
        np.array_equal(x, HOST)


def test_the_guards_own_setting_lets_a_known_read_through(backend):
    x = jnp.ones(())
    with record(strict=True) as seen, jax.transfer_guard("allow"):
        assert float(x) == 1
    assert (seen.implicit, seen.refused) == (1, [])


def test_asking_about_an_array_is_no_read(backend):
    x = jnp.ones(4)
    with record(strict=True) as seen:
        facts = len(x), x.shape, np.shape(x), x.nbytes, x.dtype, copy.copy(x).shape
    assert (facts[0], seen.readbacks) == (4, 0)


def two():
    return select_backend("cpu", 2)


MOVES = {  # each is given an array on the first of two devices
    "device_put": lambda x: jax.device_put(HOST),
    "a tree": lambda x: jax.device_put({"a": HOST, "b": [1.0, np.int32(2)]}),
    "a host argument": lambda x: negate(HOST),
    "a Python argument": lambda x: negate(1.5),
    "eager arithmetic": lambda x: x * 2,
    "eager indexing": lambda x: x[0],
    "zeros": lambda x: jnp.zeros(3),
    "a key": lambda x: jax.random.key(1),
    "asarray": lambda x: jnp.asarray(HOST),
    "a list": lambda x: jnp.array([1.0, 2.0]),
    "grad": lambda x: jax.grad(jnp.sin)(1.0),
    "compiled ahead": lambda x: negate.lower(HOST).compile()(HOST),
    "to both": lambda x: jax.device_put(HOST, two().replicated),
    "split": lambda x: jax.device_put(HOST, two().split),
    "by callback": lambda x: jax.make_array_from_callback((4,), two().split, HOST.__getitem__),
    "gathered": lambda x: jax.device_put(jax.device_put(HOST, two().split), two().replicated),
    "nothing": lambda x: negate(jax.device_put(x, two().devices[0])),
    "to the other": lambda x: jax.device_put(x, two().devices[1]),
}


def logged(capfd, direction):
    lines = capfd.readouterr().err
    return len(re.findall(rf"\] {direction} transfer", lines))


@settings(max_examples=10, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(list(MOVES)), max_size=6) | st.just(list(MOVES)))
def test_any_sequence_uploads_as_often_as_the_guard_logs(backend, capfd, names):
    x = jax.device_put(HOST, two().devices[0])
    with record() as seen, jax.transfer_guard_host_to_device("log_explicit"):
        capfd.readouterr()
        for name in ["device_put", *names]:
            MOVES[name](x)
        assert logged(capfd, "host-to-device") == seen.uploads > 0


@pytest.mark.parametrize("name", MOVES)
def test_uploads_and_which_are_implicit_match_the_log_of_an_unhooked_jax(backend, capfd, name):
    x = jax.device_put(HOST, two().devices[0])
    MOVES[name](x)  # warm, so that the logged calls take JAX's fast path
    counts = []
    for level in ("log_explicit", "log"):
        with jax.transfer_guard_host_to_device(level):
            MOVES[name](x)
        counts.append(logged(capfd, "host-to-device"))
    with record() as seen:
        MOVES[name](x)
    assert [seen.uploads, sum(event.implicit for event in seen.of("upload"))] == counts

    refused = pytest.raises(TransferError) if seen.implicit else contextlib.nullcontext()
    with refused, record(strict=True):
        MOVES[name](x)


@pytest.mark.parametrize("how", ["float", "item", "tolist", "print", "asarray", "ufunc"])
def test_readbacks_match_the_guards_log_on_a_gpu(backend, capfd, how):
    if backend == "cpu":
        pytest.skip("On a CPU the guard logs no read")
    x = negate(jnp.ones(()))
    with record() as seen, jax.transfer_guard_device_to_host("log"):
        READS[how](x)
    assert logged(capfd, "device-to-host") == seen.readbacks == 1


def test_copies_between_devices():
    first, second = two().devices
    x, add = jax.device_put(HOST, first), jax.jit(jnp.add)
    with jax.default_device(first):
        loose = jnp.ones(4)
    with record() as seen:
        y = jax.device_put(x, second)
        jax.device_put(x, two().replicated)  # the first device has it already
        add(y, loose)  # follows the committed argument
        add(x, x)
    assert [(e.implicit, e.bytes) for e in seen.of("copy")] == [(False, 16)] * 2 + [(True, 16)]
    assert (seen.uploads, seen.readbacks) == (0, 0)
    with pytest.raises(TransferError, match="device-to-device"), record(strict=True):
        add(y, loose)


def test_waits(backend):
    x, key = jnp.ones(2), jax.random.key(0)
    with record() as seen:
        x.block_until_ready()
        jax.block_until_ready([x, x])
        jax.effects_barrier()
    assert seen.syncs == 3
    with record(strict=True) as seen, nnjax.batch(backend) as boundary:
        boundary.wait([x, key])
        boundary.fetch(x)
    assert seen.syncs == boundary.counts.syncs == 1
