"""A damaged file loads as finite weights or is refused in words, and never takes much memory."""

import json
import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnjax
from nnjax.data import CharTokenizer
from nnjax.errors import CheckpointError
from tests.formats.zig import GPT, tgpt, znn
from tests.helpers import GPT2, random_params

FILES = {"tgpt": tgpt(random_params(GPT)), "znn": znn([1, 4, 6])[0]}
WORDS = st.sampled_from([b"\0" * 4, b"\xff" * 4, b"\xff\xff\xff\x7f", b"\0\0\0\x40", b"\1\0\0\0"])
VALUES = st.sampled_from([None, True, -1, 0, 3, 2**31, 10**30, 0.5, "", "x", [], [[]], {}])


def damaged(data):
    """Cut, overwritten or lengthened, mostly near the header."""
    place = st.integers(0, min(len(data), 120)) | st.integers(0, len(data))
    patch = WORDS | st.binary(min_size=1, max_size=8)
    return st.one_of(
        st.builds(lambda at: data[:at], place),
        st.builds(lambda at, new: data[:at] + new + data[at + len(new) :], place, patch),
        st.builds(lambda at, new: data[:at] + new + data[at:], place, patch),
    )


def check(source):
    tracemalloc.start()
    try:
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(nnjax.load(source).params))
        nnjax.formats.inspect(source)
    except CheckpointError as error:
        message = str(error)
    else:
        message = source.name
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert source.name in message
    assert peak < 30e6


@pytest.mark.parametrize("kind", FILES)
@settings(max_examples=200)
@given(data=st.data())
def test_zig_files(tmp_path, kind, data):
    (tmp_path / "model").write_bytes(data.draw(damaged(FILES[kind])))
    check(tmp_path / "model")


@pytest.mark.parametrize("kind", FILES)
def test_no_cut_file_loads(tmp_path, kind):
    for length in [*range(60), *range(60, len(FILES[kind]), 97)]:
        (tmp_path / "model").write_bytes(FILES[kind][:length])
        with pytest.raises(CheckpointError, match=r"cut short|neither"):
            nnjax.load(tmp_path / "model")


@pytest.fixture
def checkpoint(tmp_path):
    tokenizer, state = CharTokenizer("abcdefghijklmnopq"), {"step": 1, "key": jax.random.key(0)}
    nnjax.save(tmp_path, GPT2, random_params(GPT2), tokenizer=tokenizer, state=state)
    return {path: path.read_bytes() for path in sorted(tmp_path.glob("[!.]*"))}


@settings(max_examples=100)
@given(data=st.data())
def test_the_bytes_of_a_checkpoint(checkpoint, data):
    path = list(checkpoint)[data.draw(st.integers(0, len(checkpoint) - 1))]
    path.write_bytes(data.draw(damaged(checkpoint[path])))
    check(path.parent)
    path.write_bytes(checkpoint[path])


@settings(max_examples=150)
@given(data=st.data())
def test_the_values_in_a_manifest(checkpoint, tmp_path, data):
    node = manifest = json.loads(checkpoint[tmp_path / "nnjax.json"])
    while True:
        key = data.draw(st.sampled_from(list(node)))
        if not (isinstance(node[key], dict) and node[key] and data.draw(st.integers(0, 9))):
            break
        node = node[key]
    node[key] = data.draw(VALUES)
    (tmp_path / "nnjax.json").write_text(json.dumps(manifest))
    check(tmp_path)


@pytest.mark.parametrize("field", ["vocab", "width", "depth", "context", "hidden"])
def test_a_manifest_that_claims_terabytes(checkpoint, tmp_path, field):
    manifest = json.loads(checkpoint[tmp_path / "nnjax.json"])
    manifest["model"]["fields"][field] = 2**30
    (tmp_path / "nnjax.json").write_text(json.dumps(manifest))
    with pytest.raises(CheckpointError):
        nnjax.load(tmp_path)
    check(tmp_path)
