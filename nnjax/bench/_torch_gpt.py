"""The peer: nanoGPT's recipes in PyTorch. It imports no JAX, so its process pays for none.

`python -m nnjax.bench._torch_gpt TEXT DEVICE MODE STEPS` trains and prints the held-out loss.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from nnjax.data import CharTokenizer, consecutive_windows, random_windows


@dataclass(frozen=True)
class Setup:
    """A preset, as far as the peer needs it. The defaults are `nanogpt-cpu`."""

    width: int = 128
    depth: int = 4
    heads: int = 4
    context: int = 64
    batch: int = 12
    accumulate: int = 1
    steps: int = 2000
    warmup: int = 100
    learning_rate: float = 1e-3
    beta2: float = 0.99
    style: str = "nanogpt"  # or "gpt2", with biases and the tanh form of GELU

    def rate(self, step: int) -> float:
        if step < self.warmup:
            return self.learning_rate * (step + 1) / (self.warmup + 1)
        done = min((step - self.warmup) / (self.steps - self.warmup), 1)
        return self.learning_rate * (0.1 + 0.9 * (1 + math.cos(math.pi * done)) / 2)


class Block(nn.Module):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        width = setup.width
        bias = setup.style == "gpt2"
        self.heads = setup.heads
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        self.qkv = nn.Linear(width, 3 * width, bias=bias)
        self.out = nn.Linear(width, width, bias=bias)
        self.feed_forward_norm = nn.LayerNorm(width, bias=bias)
        self.up = nn.Linear(width, 4 * width, bias=bias)
        self.gelu = nn.GELU("tanh" if setup.style == "gpt2" else "none")
        self.down = nn.Linear(4 * width, width, bias=bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.down(self.gelu(self.up(self.feed_forward_norm(x))))


class GPT(nn.Module):
    def __init__(self, vocab: int, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        self.tokens = nn.Embedding(vocab, setup.width)
        self.positions = nn.Embedding(setup.context, setup.width)
        self.blocks = nn.Sequential(*(Block(setup) for _ in range(setup.depth)))
        self.final_norm = nn.LayerNorm(setup.width, bias=setup.style == "gpt2")
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                residual = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * setup.depth) if residual else 0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(weight)

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = self.blocks(self.tokens(inputs) + self.positions.weight)
        logits = functional.linear(self.final_norm(x), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def make_step(model: GPT, device: str, mode: str) -> Callable[[int, Any], float]:
    """`step(number, windows) -> loss`. A mode is `eager`, or `fused`, `bf16`, `compiled` joined
    by `+`."""
    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    vectors = [weight for weight in model.parameters() if weight.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    setup = model.setup
    optimizer = torch.optim.AdamW(groups, betas=(0.9, setup.beta2), fused="fused" in mode or None)
    forward: Any = torch.compile(model) if "compiled" in mode else model
    torch.set_float32_matmul_precision("highest" if device == "cpu" else "high")  # as JAX does

    def step(number: int, windows: Any) -> float:
        batch = torch.from_numpy(windows).to(device, torch.int64)
        for group in optimizer.param_groups:
            group["lr"] = setup.rate(number)
        total: Any = 0
        for part in batch.chunk(setup.accumulate):
            with torch.autocast(device, torch.bfloat16, enabled="bf16" in mode):
                loss = forward(part[:, :-1], part[:, 1:]) / setup.accumulate
            loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    return step


def train(text: str, device: str, mode: str, steps: int) -> float:
    """Train on nine tenths of the text, and return the loss over the whole last tenth."""
    torch.manual_seed(0)
    tokenizer = CharTokenizer.train(text)
    ids, held_out = np.split(tokenizer.encode_array(text), [int(0.9 * len(text))])
    setup = Setup()
    model = GPT(tokenizer.vocab_size, setup).to(device)
    step = make_step(model, device, mode)
    windows = random_windows(ids, batch=setup.batch, context=setup.context)
    for number in range(steps):
        step(number, windows(number))

    total = 0.0
    with torch.inference_mode():
        for batch in consecutive_windows(held_out, batch=64, context=setup.context):
            labels = np.where(batch["mask"], batch["tokens"], -100)[:, 1:]
            tensors = (
                torch.tensor(x).to(device, torch.int64) for x in (batch["tokens"][:, :-1], labels)
            )
            total += model(*tensors).item() * int(batch["mask"][:, 1:].sum())
    return total / (len(held_out) - 1)


if __name__ == "__main__":
    path, device, mode, steps = sys.argv[1:]
    print(train(Path(path).read_text(encoding="utf-8"), device, mode, int(steps)))
