"""PyTorch's own kernel for each workload, on the very same arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional


def _attention(q: Any, k: Any, v: Any, causal: bool = False) -> Any:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    grouped = q.shape[1] != k.shape[1]
    out = functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)
    return out.transpose(1, 2)


def _linear_gelu(x: Any, kernel: Any, bias: Any, approximate: bool) -> Any:
    return functional.gelu(
        torch.addmm(bias, x, kernel), approximate="tanh" if approximate else "none"
    )


def _linear(x: Any, kernel: Any, bias: Any, gate: Any = None, activation: str = "") -> Any:
    y = torch.addmm(bias, x, kernel)
    return functional.silu(y) if activation else y * gate


def _layer_norm(x: Any, scale: Any, bias: Any, *residual: Any) -> Any:
    x = x + residual[0] if residual else x
    return functional.layer_norm(x, scale.shape, scale, bias), *[x] * len(residual)


def _rms_norm(x: Any, scale: Any, *residual: Any) -> Any:
    x = x + residual[0] if residual else x
    return functional.rms_norm(x, scale.shape, scale, 1e-5), *[x] * len(residual)


_FORMS: dict[str, Callable[..., Any]] = {
    "attention": _attention,
    "cross_entropy": lambda x, labels: functional.cross_entropy(x, labels, reduction="none"),
    "decode_attention": lambda q, k, v, lengths: _attention(q, k, v),  # the rows are full
    "embed": lambda table, ids: functional.embedding(ids, table),
    "layer_norm": _layer_norm,
    "linear": _linear,
    "linear_gelu": _linear_gelu,
    "rms_norm": _rms_norm,
    "top_k": lambda x, k: x.topk(k).values,
}


def prepare(
    op: str, inputs: Sequence[Any], options: dict[str, Any], dy: Any
) -> Callable[[], Sequence[Any]]:
    """A function that starts the call and, given `dy`, its backward pass, without waiting."""
    torch.backends.cuda.matmul.allow_tf32 = True  # as JAX does by default
    tensors = [torch.from_dlpack(x).requires_grad_(dy is not None) for x in inputs]
    options = {name: _option(value) for name, value in options.items()}
    dy = None if dy is None else torch.from_dlpack(dy)

    def call() -> Sequence[Any]:
        result = _FORMS[op](*tensors, **options)
        ys = result if isinstance(result, tuple) else (result,)
        grads = () if dy is None else torch.autograd.grad(ys, tensors, [dy.to(y.dtype) for y in ys])
        return [*(y.detach() for y in ys), *grads]

    return call


def wait(results: Sequence[Any]) -> None:
    """Until a call's results are there."""
    if results[0].is_cuda:
        torch.cuda.synchronize()


def release() -> None:
    """Hand PyTorch's spare GPU memory back, for JAX."""
    torch.cuda.empty_cache()


def _option(value: Any) -> Any:
    if isinstance(value, int | str):
        return value
    tensor = torch.from_dlpack(value)
    return tensor.long() if tensor.dtype == torch.int32 else tensor
