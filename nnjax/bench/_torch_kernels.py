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


_FORMS: dict[str, Callable[..., Any]] = {
    "attention": _attention,
    "cross_entropy": lambda x, labels: functional.cross_entropy(x, labels, reduction="none"),
    "decode_attention": lambda q, k, v, lengths: _attention(q, k, v),  # the rows are full
    "embed": lambda table, ids: functional.embedding(ids, table),
    "layer_norm": lambda x, scale, bias: functional.layer_norm(x, scale.shape, scale, bias),
    "linear_gelu": _linear_gelu,
    "rms_norm": lambda x, scale: functional.rms_norm(x, scale.shape, scale, 1e-5),
    "softmax": lambda x, mask: torch.where(mask, x, -torch.inf).softmax(-1),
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
        y = _FORMS[op](*tensors, **options)
        return [
            y.detach(),
            *([] if dy is None else torch.autograd.grad(y, tensors, dy.to(y.dtype))),
        ]

    return call


def wait(results: Sequence[Any]) -> None:
    """Until a call's results are there."""
    if results[0].is_cuda:
        torch.cuda.synchronize()


def release() -> None:
    """Hand PyTorch's spare GPU memory back, for JAX."""
    torch.cuda.empty_cache()


def _option(value: Any) -> Any:
    if isinstance(value, int):
        return value
    tensor = torch.from_dlpack(value)
    return tensor.long() if tensor.dtype == torch.int32 else tensor
