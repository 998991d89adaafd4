"""The probe suite: an activation-patching sweep over every head, beside PyTorch's hooks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from nnjax import formats, runtime
from nnjax._conformance import decoder
from nnjax.bench._harness import QUICK, TORCH_DEVICES, Contestant, Pace, attempt, contest
from nnjax.bench._models import for_transformers
from nnjax.bench.plan import BenchPlan
from nnjax.bench.row_format import Row, skip
from nnjax.errors import InputError, NnjaxError
from nnjax.models import Decoder
from nnjax.probing import patching_sweep
from nnjax.runtime import Backend

_PROMPTS = {"one-prompt": 1, "eight-prompts": 8}
CASES = tuple(_PROMPTS)
QUICK_CASES = CASES[:1]
_TOKENS, _TOLERANCE = 16, 5e-2
_Sweep = Callable[[], NDArray]  # which gives [layers, heads]


def run(plan: BenchPlan, backend: Backend, cases: Sequence[str]) -> Iterator[list[Row]]:
    """Each head in turn takes its output from other prompts; the metric is a logit difference."""
    try:
        loaded = formats.load(plan.model)
    except NnjaxError as error:
        yield [skip(case, "nnjax", backend.name, error) for case in cases]
        return
    model, params = loaded.model, loaded.params
    if not isinstance(model, Decoder) or model.block_pattern:
        raise InputError("The probe suite needs a stock Decoder, which transformers can run too.")
    backend = runtime.select_backend(backend, 1)
    hooked = attempt(partial(_hooked, plan, backend), "torch", "transformers")
    resident = jax.device_put(params, backend.replicated)

    @jax.jit
    def sweep(params: Any, tokens: jax.Array, source: jax.Array) -> jax.Array:
        heads = "blocks/*/attention/heads"
        return patching_sweep(model, params, tokens, source, heads, _logit_difference, axis=2)

    def ours(tokens: NDArray, source: NDArray) -> NDArray:
        with runtime.batch(backend) as boundary:
            fetched = boundary.fetch(sweep(resident, *boundary.put((tokens, source))))
        return fetched.value

    for case in cases:
        shape = 2, _PROMPTS[case], min(_TOKENS, model.context)
        tokens, source = np.random.default_rng(0).integers(model.vocab, size=shape, dtype=np.int32)
        enter = partial(_enter, _exact(model, params, tokens, source))
        peers: dict[str, Contestant | str] = {}
        for name, batched in (("PyTorch hooks", False), ("PyTorch hooks, batched", True)):
            if isinstance(hooked, str):
                peers[name] = hooked
            else:
                call = partial(hooked.sweep, tokens, source, _logit_difference, batched=batched)
                peers[name] = enter(call)
        own = {"nnjax": enter(partial(ours, tokens, source))}
        yield contest(case, backend.name, own, peers, QUICK if plan.quick else Pace())


def _logit_difference(logits: Any) -> Any:
    """For logits [batch, vocab] of any library."""
    return (logits[:, 0] - logits[:, 1]).mean()


def _enter(exact: dict[tuple[int, int], float], sweep: _Sweep) -> Contestant:
    def error() -> float:
        found = sweep()
        return max(abs(float(found[place]) - value) for place, value in exact.items())

    return Contestant(sweep, error=error, tolerance=_TOLERANCE)


def _exact(
    model: Decoder, params: Any, tokens: NDArray, source: NDArray
) -> dict[tuple[int, int], float]:
    """The metric in float64, for a head of the first layer and one of the last."""

    def block(n: int) -> Any:
        return jax.tree.map(lambda stack: stack[n], params["blocks"])

    def patched(layer: int, head: int) -> float:
        def patch(n: int, heads: NDArray) -> None:
            if n == layer:
                heads[: len(tokens), :, head] = heads[len(tokens) :, :, head]

        both = np.concatenate([tokens, source])
        logits = decoder.logits(model, params, block, both, last=1, patch_heads=patch)
        return float(_logit_difference(logits[: len(tokens), 0]))

    return {place: patched(*place) for place in [(0, model.heads - 1), (model.depth - 1, 0)]}


def _hooked(plan: BenchPlan, backend: Backend) -> Any:
    from nnjax.bench._torch_transformers import Hooked

    with for_transformers(plan.model) as source:
        return Hooked(source, device=TORCH_DEVICES[backend.name], threads=plan.threads)
