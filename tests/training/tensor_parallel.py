"""Trains and generates on eight host devices, beside one, and prints what it saw."""

import json
from dataclasses import replace

import jax
import optax

import nnjax
from nnjax.data import ByteTokenizer
from nnjax.models import Decoder
from tests.helpers import compilations, lively_params, random_tokens

SHAPE = {"vocab": 256, "width": 64, "depth": 5, "heads": 16, "kv_heads": 8, "context": 16}
MODEL = Decoder.llama(**SHAPE, qk_norm=True, qk_scale=True, qkv_bias=True)
BATCHES = nnjax.data.random_windows(random_tokens(999, vocab=256) ** 2 % 17, batch=8, context=16)


def losses(placement):
    model = replace(MODEL, remat=True, dropout=0.1)
    loss_fn, params = nnjax.losses.next_token_loss(model, chunk=8), model.init(jax.random.key(0))
    options = {"steps": 6, "log_every": 1, "backend": "cpu", "clip_norm": 1.0}
    with nnjax.telemetry.record(strict=True):
        run = nnjax.fit(loss_fn, params, optax.adamw(1e-2), BATCHES, placement=placement, **options)
    return [row["loss"] for row in run.history]


def generation(placement):
    source = MODEL, lively_params(MODEL), ByteTokenizer()
    session = nnjax.TextSession(source, "cpu", placement=placement)
    session.complete("Or", max_tokens=30, temperature=0)
    with compilations() as count, nnjax.telemetry.record(strict=True):
        ids = session.complete("To be", max_tokens=30, temperature=0).ids
    held = session.resident.params, session._generator._kept.engine.state.cache
    shares = [sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(t)) for t in held]
    return {"ids": ids, "compiles": count(), "bytes": shares}


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    found = {
        "losses": [losses(each) for each in ("data", "data=2,model=4", "model=8")],
        "generation": [generation(each) for each in (None, "model=8")],
    }
    print(json.dumps(found))
