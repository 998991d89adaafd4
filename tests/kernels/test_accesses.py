"""What the Triton interpreter forgives and a GPU does not: stray addresses and shared outputs."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nnjax._conformance import CASES
from tests.helpers import needs_kernels

LABELS = {
    "attention: scattered ids and holes",
    "attention: 129 tokens, head 80",
    "decode_attention: ragged rows",
    "cross_entropy: small",
    "embed: repeats",
    "layer_norm: width 768",
    "linear_gelu: tanh",
    "linear: SwiGLU",
    "rms_norm: residual",
    "top_k: ties",
}


@needs_kernels
@pytest.mark.parametrize("label", sorted(LABELS))
def test_no_access_strays_and_each_output_is_written_once(label, monkeypatch):
    from pallas_kernels.triton import _backend

    real, strays, writes = _backend.triton, [], {}

    def watch(view, mask, counts):
        indices, shape = view.transforms[-1].indices, view.ref.shape
        spans = [i for i, index in enumerate(indices) if hasattr(index, "stride")]
        coordinates = [
            jax.lax.broadcast_in_dim(
                index.start + jnp.arange(index.size), view.shape, [spans.index(i)]
            )
            if i in spans
            else jnp.broadcast_to(index, view.shape)
            for i, index in enumerate(indices)
        ]

        def note(coordinates, mask):
            used = np.asarray(coordinates)[:, np.broadcast_to(mask, view.shape)]
            if ((used < 0) | (used >= np.array(shape)[:, None])).any():
                strays.append(shape)
            elif counts is not None:
                np.add.at(counts, tuple(used), 1)

        jax.debug.callback(note, jnp.stack(coordinates), True if mask is None else mask)

    def load(view, mask, other):
        watch(view, mask, None)
        return real.load(view, mask=mask, other=other)

    def store(view, value, mask):
        _, counts = writes.setdefault(id(view.ref), (view.ref, np.zeros(view.ref.shape, int)))
        watch(view, mask, counts)
        real.store(view, value, mask=mask)

    watched = SimpleNamespace(load=load, store=store, CompilerParams=real.CompilerParams)
    monkeypatch.setattr(_backend, "triton", watched)
    monkeypatch.setattr(jax, "device_count", lambda: 1)  # a partitioned call takes no callbacks
    (case,) = (case for case in CASES if str(case) == label)
    inputs = case.inputs("float32")
    y = jax.eval_shape(partial(case.forward, "xla"), case.arrays, *inputs)
    call = jax.jit(partial(case.both_ways, "pallas_interpret"))
    jax.block_until_ready(call(case.arrays, np.ones(y.shape, y.dtype), *inputs))
    jax.effects_barrier()

    ran = [counts for _, counts in writes.values() if counts.any()]  # some are only traced
    assert not strays
    assert ran
    assert all((counts == 1).all() for counts in ran)
