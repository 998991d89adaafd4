"""Attention over 16,384 tokens on a CPU, causal and with a window, beside PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from nnjax import ops, reference
from nnjax.bench._harness import Contestant, Pace, attempt, contest
from nnjax.bench.row_format import Row
from nnjax.runtime.memory import planned_bytes

TOKENS = 16_384
_HEADS = 8
_DIM = 64
_WINDOW, _SINKS = 512, 4
_SAMPLED = 8  # the last queries, which are checked against float64
_PACE = Pace(3, 0)


def run(threads: int) -> Iterator[list[Row]]:
    """Both masks take turns in one race, so that their ratio can be trusted too."""
    q, k, v, dy = np.random.default_rng(0).standard_normal((4, 1, TOKENS, _HEADS, _DIM), np.float32)
    masks = {"causal": None, "window": ops.WindowWithSinks(_WINDOW, _SINKS)}
    exact = {
        name: reference.attention(q[:, -_SAMPLED:], k, v, causal=True, mask_fn=mask)[0]
        for name, mask in masks.items()
    }

    def enter(name: str, call: Callable[[], Any]) -> Contestant:
        def error() -> float:
            gaps = np.abs(np.asarray(call())[:, -_SAMPLED:] - exact[name])
            return float(gaps.max() / np.abs(exact[name]).max())

        return Contestant(call, "s", error=error, tolerance=1e-3)

    resident = jax.device_put((q, k, v, dy))
    for case, backward in (("forward and backward", True), ("forward", False)):
        programs = {
            name: jax.jit(partial(_ours, mask, backward)).lower(*resident).compile()
            for name, mask in masks.items()
        }
        ours = {
            f"nnjax {name}": enter(name, partial(_finished, program, resident))
            for name, program in programs.items()
        }
        theirs = {"SDPA causal": attempt(partial(_sdpa, threads, q, k, v, dy, backward), "torch")}
        if not backward:  # FlexAttention has no backward pass on a CPU
            for name in masks:
                theirs[f"FlexAttention {name}"] = attempt(partial(_flex, name, q, k, v), "torch")
        peers = {
            name: call if isinstance(call, str) else enter(name.split()[-1], call)
            for name, call in theirs.items()
        }
        rows = contest(f"long attention: {case}", "cpu", ours, peers, _PACE)
        for row, name in zip(rows, masks, strict=False):
            (choice,) = ops.explain(partial(_ours, masks[name], False), *resident)
            size = planned_bytes(programs[name]) / 1e6
            row.note = f"{choice.implementation}; {size:,.0f} MB, as compiled"
        yield rows


def _ours(mask_fn: Any, backward: bool, q: Any, k: Any, v: Any, dy: Any) -> tuple[jax.Array, ...]:
    out, pull_back = jax.vjp(partial(ops.attention, causal=True, mask_fn=mask_fn), q, k, v)
    return out, *(pull_back(dy) if backward else ())


def _finished(program: Any, inputs: Any) -> jax.Array:
    return jax.block_until_ready(program(*inputs))[0]


def _tensors(*arrays: np.ndarray) -> list[Any]:
    """In PyTorch's own layout, [batch, heads, time, dim], so that it pays for no copy."""
    import torch

    return [torch.from_numpy(x).transpose(1, 2).contiguous() for x in arrays]


def _sdpa(threads: int, q: Any, k: Any, v: Any, dy: Any, backward: bool) -> Callable[[], Any]:
    import torch

    torch.set_num_threads(threads)
    *inputs, gradient = _tensors(q, k, v, dy)
    inputs = [x.requires_grad_(backward) for x in inputs]

    def call() -> Any:
        out = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
        if backward:
            torch.autograd.grad(out, inputs, gradient)
        return out.detach().transpose(1, 2)

    return call


def _flex(mask: str, *qkv: np.ndarray) -> Callable[[], Any]:
    """Its block mask is made once, outside the timing; ours is planned in each call."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def visible(batch: Any, head: Any, q: Any, k: Any) -> Any:
        return k <= q if mask == "causal" else (k <= q) & ((q - k < _WINDOW) | (k < _SINKS))

    blocks = create_block_mask(visible, None, None, TOKENS, TOKENS, device="cpu")
    compiled = torch.compile(flex_attention)
    inputs = _tensors(*qkv)
    return lambda: compiled(*inputs, block_mask=blocks).transpose(1, 2)
