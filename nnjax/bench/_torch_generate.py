"""Generation in transformers, with its defaults."""

from collections.abc import Callable

import torch
import transformers


def greedy(source: str, device: str, tokens: int) -> Callable[[list[int]], list[int]]:
    """A function from a prompt's ids to exactly `tokens` more, in float32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(
        device
    )
    settings = transformers.GenerationConfig(
        max_new_tokens=tokens, do_sample=False, eos_token_id=[], pad_token_id=0
    )

    @torch.inference_mode()
    def generate(prompt: list[int]) -> list[int]:
        ids = torch.tensor([prompt], device=device)
        return list(
            model.generate(ids, settings, attention_mask=torch.ones_like(ids))[
                0, len(prompt) :
            ].tolist()
        )

    return generate
