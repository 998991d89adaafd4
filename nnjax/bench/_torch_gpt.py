"""The peer: nanoGPT's CPU recipe in PyTorch. It imports no JAX, so its process pays for none.

`python -m nnjax.bench._torch_gpt TEXT DEVICE MODE STEPS` trains and prints the held-out loss.
"""

import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from nnjax.data import CharTokenizer, consecutive_windows, random_windows

WIDTH, DEPTH, HEADS, CONTEXT, BATCH = 128, 4, 4, 64, 12
STEPS, WARMUP, PEAK_RATE, FINAL_RATE = 2000, 100, 1e-3, 1e-4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH, bias=False)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.feed_forward_norm = nn.LayerNorm(WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.feed_forward_norm(x))))


class GPT(nn.Module):
    def __init__(self, vocab: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.final_norm = nn.LayerNorm(WIDTH, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                residual = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * DEPTH) if residual else 0.02)

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = self.blocks(self.tokens(inputs) + self.positions.weight)
        logits = functional.linear(self.final_norm(x), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def rate(step: int) -> float:
    if step < WARMUP:
        return PEAK_RATE * (step + 1) / (WARMUP + 1)
    remaining = (1 + math.cos(math.pi * min((step - WARMUP) / (STEPS - WARMUP), 1))) / 2
    return FINAL_RATE + remaining * (PEAK_RATE - FINAL_RATE)


def make_step(model: GPT, device: str, mode: str) -> Callable[[int, Any], float]:
    """`step(number, windows) -> loss`. A mode is `eager`, or `fused`, `bf16`, `compiled` joined
    by `+`."""
    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    vectors = [weight for weight in model.parameters() if weight.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused="fused" in mode or None)
    forward: Any = torch.compile(model) if "compiled" in mode else model
    torch.set_float32_matmul_precision("highest" if device == "cpu" else "high")  # as JAX does

    def step(number: int, windows: Any) -> float:
        batch = torch.from_numpy(windows).to(device, torch.int64)
        for group in optimizer.param_groups:
            group["lr"] = rate(number)
        with torch.autocast(device, torch.bfloat16, enabled="bf16" in mode):
            loss = forward(batch[:, :-1], batch[:, 1:])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def train(text: str, device: str, mode: str, steps: int) -> float:
    """Train on nine tenths of the text, and return the loss over the whole last tenth."""
    torch.manual_seed(0)
    tokenizer = CharTokenizer.train(text)
    ids, held_out = np.split(tokenizer.encode_array(text), [int(0.9 * len(text))])
    model = GPT(tokenizer.vocab_size).to(device)
    step = make_step(model, device, mode)
    windows = random_windows(ids, batch=BATCH, context=CONTEXT)
    for number in range(steps):
        step(number, windows(number))

    total = 0.0
    with torch.inference_mode():
        for batch in consecutive_windows(held_out, batch=64, context=CONTEXT):
            labels = np.where(batch["mask"], batch["tokens"], -100)[:, 1:]
            tensors = (
                torch.tensor(x).to(device, torch.int64) for x in (batch["tokens"][:, :-1], labels)
            )
            total += model(*tensors).item() * int(batch["mask"][:, 1:].sum())
    return total / (len(held_out) - 1)


if __name__ == "__main__":
    path, device, mode, steps = sys.argv[1:]
    print(train(Path(path).read_text(encoding="utf-8"), device, mode, int(steps)))
