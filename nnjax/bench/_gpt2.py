"""GPT-2's training step on one device, in tokens a second, beside PyTorch's."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from nnjax import runtime
from nnjax.bench._harness import Row, race, skip
from nnjax.bench._step import our_step, peer_step
from nnjax.data import random_windows
from nnjax.errors import BackendError
from nnjax.runtime import Backend
from nnjax.training import _sizing
from nnjax.training._recipe import PRESETS
from nnjax.training._speed import flops_per_token, peak_flops

RECIPE = PRESETS["gpt2"]
_TARGET = "the target on one H100 is 463,000 tokens/s"


def run(backend: Backend, *, quick: bool, say: Callable[[str], None]) -> Iterator[Row]:
    """A GPU takes the preset's whole step; any other device a single row of it."""
    backend, gpu = runtime.select_backend(backend, 1), backend.name in ("cuda", "rocm")
    recipe = RECIPE if gpu else replace(RECIPE, batch=1, accumulate=1)
    precision = _sizing.choose_precision(backend)
    ids = np.random.default_rng(0).integers(recipe.vocab, size=2**20)
    windows = random_windows(ids, batch=recipe.batch * recipe.accumulate, context=recipe.context)
    shape = f"{recipe.batch} x {recipe.accumulate} rows of {recipe.context:,}"
    say(f"Timing steps of {shape}. torch.compile can take minutes.")

    ours = partial(our_step, recipe, recipe.vocab, windows, backend, precision)
    makers = {f"nnjax {precision}": ours}
    if gpu and not quick:
        makers[f"nnjax {precision}, pallas"] = partial(ours, "pallas")
    mode = "fused" + "+compiled" * (not quick) + "+bf16" * (precision == "bf16")
    padded = 64 * math.ceil(recipe.vocab / 64)  # as nanoGPT does, for its faster products
    makers[f"torch {mode}"] = partial(peer_step, recipe, padded, windows, backend, mode)

    contestants, skipped = {}, []
    for n, (name, make) in enumerate(makers.items()):
        try:
            contestants[name] = make()
        except (ImportError, RuntimeError, AssertionError) as error:  # PyTorch raises all three
            if not n:
                raise BackendError(f"The step of {shape} cannot run here: {error}") from None
            skipped.append(skip("gpt2 step", name, backend.name, str(error)))
    timings = race({name: call for name, (call, _) in contestants.items()}, 10 if gpu else 3)

    tokens, first = recipe.tokens_per_step, next(iter(timings.values())).median
    flops = tokens * flops_per_token(recipe.model(recipe.vocab), recipe.context)
    peak = peak_flops(backend, precision)
    for name, timing in timings.items():
        yield Row(
            "gpt2 step",
            name,
            backend.name,
            value=tokens / timing.median,
            unit="tokens/s",
            spread=tokens * timing.spread / timing.median**2,
            compile_seconds=contestants[name][1],
            speedup=timing.median / first,
            share=flops / timing.median / peak,
            note=shape,
        )
    yield from skipped
    if backend.name != "cuda":
        yield skip("gpt2 step", "nnjax bf16", "cuda", f"needs an NVIDIA GPU; {_TARGET}")
