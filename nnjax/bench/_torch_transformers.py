"""The peer transformers: generation, and activation patching with hooks."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from numpy.typing import NDArray

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def _load(source: str, dtype: torch.dtype, device: str, threads: int) -> Any:
    torch.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to(device)


class Cached:
    """A model and its KV cache. Direct calls of the model spare it `generate`'s checks."""

    def __init__(self, source: str, weight_format: str, *, device: str, threads: int) -> None:
        self._model = _load(source, DTYPES[weight_format], device, threads)
        self._cache = None
        renamed = "cache" in inspect.signature(self._model.forward).parameters
        self._keyword = "cache" if renamed else "past_key_values"

    @torch.inference_mode()
    def next_token(self, kept: int, ids: list[int]) -> int:
        """The best token after the first `kept` in the cache and then `ids`."""
        cache = self._cache if kept else None
        if cache is not None and (extra := cache.get_seq_length() - kept):
            cache.crop(-extra)
        tokens = torch.tensor([ids], device=self._model.device)
        result = self._model(tokens, use_cache=True, logits_to_keep=1, **{self._keyword: cache})
        self._cache = getattr(result, self._keyword)
        return int(result.logits[0, -1].argmax())


class Hooked:
    """Hooks on the input of each attention's projection. Only the last token gets logits."""

    def __init__(self, source: str, *, device: str, threads: int) -> None:
        self._model = _load(source, torch.float32, device, threads)
        self._heads = self._model.config.num_attention_heads
        self._projections = [
            module
            for name, module in self._model.named_modules()
            if name.endswith((".attn.c_proj", ".self_attn.o_proj"))
        ]

    @torch.inference_mode()
    def sweep(
        self, tokens: NDArray, source: NDArray, metric: Callable[[Any], Any], *, batched: bool
    ) -> NDArray:
        """The metric [layers, heads], from a pass for each head or, `batched`, for each layer."""
        ids, source_ids = (torch.tensor(x, device=self._model.device) for x in (tokens, source))
        saved: list[torch.Tensor] = []
        hooks = [
            module.register_forward_pre_hook(lambda _, inputs: saved.append(inputs[0]))
            for module in self._projections
        ]
        self._logits(source_ids)
        for hook in hooks:
            hook.remove()

        every_head = list(range(self._heads))
        groups = [every_head] if batched else [[head] for head in every_head]
        results: list[torch.Tensor] = []
        for module, new in zip(self._projections, saved, strict=True):
            for heads in groups:
                with module.register_forward_pre_hook(partial(self._patch, heads, new)):
                    logits = self._logits(ids.repeat(len(heads), 1))
                results += map(metric, logits.chunk(len(heads)))
        return torch.stack(results).view(-1, self._heads).cpu().numpy()

    def _logits(self, ids: torch.Tensor) -> torch.Tensor:
        return self._model(ids, use_cache=False, logits_to_keep=1).logits[:, -1]

    def _patch(self, heads: list[int], new: torch.Tensor, _: Any, inputs: Any) -> torch.Tensor:
        """Each copy of the prompts gets one of the `heads` from `new`."""
        x = inputs[0].contiguous()
        new = new.unflatten(-1, (self._heads, -1))
        for copy, head in zip(x.view(-1, *new.shape), heads, strict=True):
            copy[:, :, head] = new[:, :, head]
        return x
