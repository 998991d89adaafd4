"""GPT-2's training step on one device, in tokens a second, beside PyTorch's."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nnjax import runtime
from nnjax.bench._harness import Pace, contest
from nnjax.bench._step import our_step, peer_step
from nnjax.bench.plan import BenchPlan
from nnjax.bench.row_format import Row
from nnjax.data import random_windows
from nnjax.recipes import sizing
from nnjax.recipes.recipe import PRESETS
from nnjax.runtime import Backend
from nnjax.runtime.memory import device_memory
from nnjax.training.speed import flops_per_token, peak_flops

RECIPE = PRESETS["gpt2"]
_WHOLE_STEP_BYTES = 50e9  # ours and the peer's


def run(plan: BenchPlan, backend: Backend) -> list[Row]:
    """An accelerator takes the preset's whole step, or a part if it is small; others one row."""
    backend = runtime.select_backend(backend, 1)
    gpu = backend.name in ("cuda", "rocm", "tpu")
    recipe = RECIPE if gpu else replace(RECIPE, batch=1, accumulate=1)
    if gpu and device_memory(backend) < _WHOLE_STEP_BYTES:
        recipe = replace(RECIPE, batch=4, accumulate=4)
    precision = sizing.choose_precision(backend)
    tokens = recipe.tokens_per_step
    ids = np.random.default_rng(0).integers(recipe.vocab, size=2**20)
    windows = random_windows(ids, batch=recipe.batch * recipe.accumulate, context=recipe.context)
    shape = f"{recipe.batch} x {recipe.accumulate} rows of {recipe.context:,}"
    plan.say(f"Timing steps of {shape}. torch.compile can take minutes.")

    def in_tokens(each: Any) -> Any:
        return each if isinstance(each, str) else replace(each, unit="tokens/s", amount=tokens)

    make = partial(our_step, recipe, recipe.vocab, windows, backend, precision)
    ours = {f"nnjax {precision}": in_tokens(make())}
    mode = "fused" if plan.quick else "fused+compiled"
    if precision == "bf16":
        mode += "+bf16"
    padded = 64 * math.ceil(recipe.vocab / 64)  # as nanoGPT does, for its faster products
    peers = {f"torch {mode}": in_tokens(peer_step(recipe, padded, windows, backend, mode))}
    if gpu and not plan.quick:  # entered as a peer, so that a kernel that is refused is skipped
        peers[f"nnjax {precision}, pallas"] = in_tokens(make("pallas"))

    rows = contest("gpt2 step", backend.name, ours, peers, Pace(10) if gpu else Pace(3, 0))
    flops = flops_per_token(recipe.model(recipe.vocab), recipe.context)
    peak = peak_flops(backend, precision)
    for row in rows:
        row.peer, row.note = row.subject.startswith("torch"), shape
        row.share = row.value and row.value * flops / peak
    return rows
