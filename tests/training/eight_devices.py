"""Trains on eight host devices, which takes a process of its own, and prints what it saw."""

import json
import re

import jax
import optax

import nnjax
from nnjax.models import Decoder
from tests.helpers import random_params, random_tokens

# No weight has an axis of 7 or of a multiple of it, and every activation has: the time.
MODEL = Decoder.gpt2(vocab=17, width=32, depth=5, heads=2, context=7, dropout=0.1)
BATCHES = nnjax.data.random_windows(random_tokens(999) ** 2 % 17, batch=48, context=7)


def train(devices, placement):
    backend, params = nnjax.runtime.select_backend("cpu", devices), random_params(MODEL)
    loss_fn, optimizer = nnjax.losses.next_token_loss(MODEL), optax.adamw(3e-3)
    options = {"accumulate": 2, "clip_norm": 1.0, "backend": backend, "placement": placement}
    with nnjax.telemetry.record(strict=True) as seen:
        run = nnjax.fit(loss_fn, params, optimizer, BATCHES, steps=8, log_every=1, **options)
    [step] = {e.program for e in seen.events if e.program and "step" in e.program.name}
    shares = [
        leaf.addressable_shards[-1].data.nbytes
        for leaf in jax.tree.leaves((run.params, run.state.optimizer))
    ]
    return {
        "losses": [row["loss"] for row in run.history],
        "bytes": sum(shares),
        "compiles": sum(e.kind == "compile" and "step" in e.detail for e in seen.events),
        "collectives": [
            (
                op,
                [
                    [int(n) for n in shape.split(",") if n]
                    for shape in re.findall(r"\[([\d,]*)\]", types)
                ],
            )
            for types, op in re.findall(
                r"= (.*?) (all-[a-z-]+|collective-permute|reduce-scatter)\(", step.hlo
            )
        ],
    }


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    runs = {name: train(8, name) for name in ("data", "fsdp", "data=4,model=2")}
    runs["one"] = train(1, "data")
    print(json.dumps(runs))
