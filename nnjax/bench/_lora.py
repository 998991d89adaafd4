"""A LoRA step of a published model beside transformers with peft, in time and in memory.

Each contestant is a process of its own, `python -m nnjax.bench._lora MODEL BACKEND PRECISION` for
ours, which prints its losses and the seconds of its steps.
"""

import json
import sys
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

from nnjax import formats
from nnjax.bench._harness import TORCH_DEVICES, Timing, attempt, verdict
from nnjax.bench._processes import Process, run_module
from nnjax.bench.plan import BenchPlan
from nnjax.bench.row_format import Row, skip
from nnjax.layers.parts import with_run_settings
from nnjax.losses import next_token_loss
from nnjax.models import LoRA
from nnjax.recipes import sizing
from nnjax.runtime import Backend
from nnjax.training import fit

MODEL = "HuggingFaceTB/SmolLM2-135M"
_ROWS = 2
_TOKENS = 512
_RANK = 8
_STEPS = 4
_ROUNDS = 2
_TOLERANCE = 2e-2  # nats


def run(plan: BenchPlan, backend: Backend) -> list[Row]:
    """The processes take turns. A step's error is how far its first loss is from the peer's."""
    precision = sizing.choose_precision(backend)
    model = plan.model or MODEL
    modes = ["fused", "fused+compiled"][: 1 if plan.quick else None]
    modes += [f"{mode}+bf16" for mode in modes if precision == "bf16"]
    sizes = _ROWS, _TOKENS, _RANK, _STEPS
    turns: dict[str, Any] = {
        f"nnjax {precision}": partial(run_module, __name__, (model, backend.name, precision))
    }
    for mode in modes:
        arguments = model, TORCH_DEVICES[backend.name], mode, *sizes
        peer = partial(run_module, "nnjax.bench._torch_lora", arguments)
        turns[f"peft {mode}"] = partial(attempt, peer, "peft")
    rounds = [{name: turn() for name, turn in turns.items()} for _ in range(_ROUNDS)]

    rows, losses = [], []
    for name in turns:
        runs: list[Process] = [each[name] for each in rounds]
        if reasons := [each for each in runs if isinstance(each, str)]:
            rows.append(skip("lora step", name, backend.name, reasons[0], peer=True))
            continue
        printed = [json.loads(each.output) for each in runs]
        timing = Timing.of([seconds for each in printed for seconds in each["seconds"][1:]])
        row = Row(
            "lora step", name, backend.name, peer=name.startswith("peft"), **timing.fields("s")
        )
        row.compile_seconds = max(printed[0]["seconds"][0] - timing.median, 0)
        row.note = f"{max(each.peak_bytes for each in runs) / 1e9:.2f} GB resident at the peak"
        rows.append(row)
        losses.append(printed[0]["loss"])
    if len(losses) > 1:
        vars(rows[0]).update(verdict(abs(losses[0] - losses[1]), _TOLERANCE))
    for row in rows:
        row.model = model
    return rows


def _train(source: str, backend: str, precision: str) -> dict[str, object]:
    """As a library's user would."""
    loaded = formats.load(source)
    model = LoRA(with_run_settings(loaded.model, precision=precision), _RANK)
    params = jax.device_put(model.adapt(loaded.params, jax.random.key(0)))
    del loaded
    batches = np.random.default_rng(0).integers(model.vocab, size=(_STEPS, _ROWS, _TOKENS + 1))
    options: dict[str, Any] = {"frozen": ["base"], "clip_norm": 1.0, "log_every": 1, "donate": True}
    done = fit(
        next_token_loss(model),
        params,
        optax.adamw(1e-3),
        batches.astype(np.int32),
        steps=_STEPS,
        backend=backend,
        **options,
    )
    return {
        "loss": done.history[0]["loss"],
        "seconds": [row["step_seconds"] for row in done.history],
    }


if __name__ == "__main__":
    print(json.dumps(_train(*sys.argv[1:])))
