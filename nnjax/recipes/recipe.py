"""Everything that decides the result of `nnjax train`, and the presets."""

from dataclasses import dataclass, replace
from typing import Any, Self

import optax

from nnjax._checks import check_choice, check_int, check_number
from nnjax.decoding.text import check_stops
from nnjax.errors import InputError
from nnjax.models import Decoder
from nnjax.models.lora import BASE_FORMATS
from nnjax.training.optimizers import OPTIMIZERS, SCHEDULES, make_optimizer, make_schedule

OBJECTIVES = ("next-token", "dpo", "grpo", "distill")
TOKENIZERS = ("chars", "bytes", "bpe")
_RATES = {"sgd": 0.5, "momentum": 0.1, "adamw": 2e-3, "muon": 0.02}
_LORA_RATE = 1e-3  # or ten times the preset's, if that is less
_DPO_BETA, _ANSWER_TOKENS = 0.1, 128
SHAPE = ("style", "width", "depth", "heads", "kv_heads", "tokenizer")
_STYLES: dict[str, Any] = {
    "gpt2": (Decoder.gpt2, {}),
    "nanogpt": (Decoder.gpt2, {"bias": False, "activation": "gelu"}),
    "llama": (Decoder.llama, {}),
    # Two changes to Llama, known from modded-nanogpt, that allow a high rate from the first step.
    "speedrun": (Decoder.llama, {"qk_norm": True, "initializer": "zero"}),
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A model, a tokenizer and a way to train them. Each field is a flag of `nnjax train`.

    A recipe for fine-tuning has None for the fields in `SHAPE`, which its source decides.
    """

    style: str | None
    width: int | None
    depth: int | None
    heads: int | None
    kv_heads: int | None = None
    context: int
    dropout: float = 0.0
    tokenizer: str | None = "chars"
    vocab: int = 1024  # the most tokens that bpe may learn
    optimizer: str
    learning_rate: float
    beta2: float = 0.99
    schedule: str
    warmup: int = 0
    weight_decay: float = 0.0
    clip_norm: float = 1.0  # 0 turns clipping off
    batch: int
    accumulate: int = 1  # a step sees batch x accumulate windows
    steps: int
    seed: int = 0
    val_fraction: float = 0.1
    lora: int = 0  # the rank; 0 trains the model's own weights
    weights: str = "f32"  # of the matrices that a LoRA adapts
    frozen: tuple[str, ...] = ()
    objective: str = "next-token"
    beta: float = 0.0  # how strongly DPO and GRPO hold to the reference
    temperature: float = 1.0  # of GRPO's sampling, or of both softmaxes in distillation
    group: int = 8  # GRPO's answers to each prompt
    max_tokens: int | None = None  # of an answer
    stop: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "frozen", tuple(self.frozen))  # JSON gives a list
        object.__setattr__(self, "stop", tuple(check_stops(self.stop)))
        check_choice("objective", self.objective, OBJECTIVES)
        if self.objective == "dpo":
            check_number("beta", self.beta, above=0)
        else:
            check_number("beta", self.beta, at_least=0)
        check_number("temperature", self.temperature, above=0)
        check_int("group", self.group, low=2)
        check_int("max_tokens", 1 if self.max_tokens is None else self.max_tokens)
        check_choice("optimizer", self.optimizer, OPTIMIZERS)
        check_choice("schedule", self.schedule, SCHEDULES)
        check_int("vocab", self.vocab, low=256, high=1 << 20)
        check_int("batch", self.batch)
        check_int("accumulate", self.accumulate)
        check_int("steps", self.steps, high=2**31 - 1)
        check_int("warmup", self.warmup, low=0, high=2**31 - 1)
        check_int("seed", self.seed, low=0, high=2**32 - 1)
        check_number("learning_rate", self.learning_rate, above=0)
        check_number("beta2", self.beta2, at_least=0, below=1)
        check_number("weight_decay", self.weight_decay, at_least=0)
        check_number("clip_norm", self.clip_norm, at_least=0)
        check_number("val_fraction", self.val_fraction, above=0, below=1)
        check_int("lora", self.lora, low=0)
        check_choice("weights", self.weights, BASE_FORMATS)
        if self.weights != "f32" and not self.lora:
            raise InputError(
                f"Weights in {self.weights} cannot be trained themselves; add --lora 8."
            )
        check_int("context", self.context)
        check_number("dropout", self.dropout, at_least=0, below=1)
        if not all(isinstance(pattern, str) for pattern in self.frozen):
            raise InputError(f"frozen must be patterns such as tokens; got {self.frozen!r:.60}.")
        if self.style is not None:
            check_choice("style", self.style, _STYLES)
            check_choice("tokenizer", self.tokenizer, TOKENIZERS)
            self.model(self.vocab)  # an impossible shape is refused before any text is read

    def adjust(self, **changes: Any) -> Self:
        """A copy with `changes`, and with the settings that depend on them brought along."""
        implied: dict[str, Any] = {}
        if changes.get("optimizer", self.optimizer) != self.optimizer:
            rate = _RATES.get(changes["optimizer"], self.learning_rate)
            implied["learning_rate"] = rate / (20 if self.style is None else 1)  # gentler to tune
        elif changes.get("lora") and self.style is None and self.optimizer == "adamw":
            implied["learning_rate"] = min(10 * self.learning_rate, _LORA_RATE)
        if changes.get("objective") == "dpo":
            implied["beta"] = _DPO_BETA
        if "steps" in changes:
            implied["warmup"] = min(self.warmup, max(changes["steps"] // 10, 0))
        if "vocab" in changes and changes.get("tokenizer", self.tokenizer) != "bpe":
            raise InputError("Only the bpe tokenizer takes a vocab; add --tokenizer bpe.")
        return replace(self, **(implied | changes))

    def model(self, vocab: int) -> Decoder:
        """The decoder, for the tokenizer's real size."""
        family, fields = _STYLES[str(self.style)]
        names = ("width", "depth", "heads", "kv_heads", "context", "dropout")
        return family(vocab=vocab, **fields, **{name: getattr(self, name) for name in names})

    def make_optimizer(self, first_step: int = 0) -> optax.GradientTransformation:
        """The optimizer with its schedule and decay. Clipping is the step's job.

        A run that was given more steps has a whole schedule for those from `first_step` on.
        """
        steps = self.steps - first_step
        schedule = make_schedule(self.schedule, self.learning_rate, steps, warmup=self.warmup)

        def rate(count: Any) -> Any:
            return schedule((count - first_step).clip(0) if first_step else count)

        return make_optimizer(
            self.optimizer, rate, weight_decay=self.weight_decay, beta2=self.beta2
        )

    @property
    def all_frozen(self) -> tuple[str, ...]:
        """The patterns for `fit`."""
        return (*self.frozen, "base") if self.lora else self.frozen

    @property
    def answer_tokens(self) -> int:
        return self.max_tokens or max(min(_ANSWER_TOKENS, self.context // 2), 1)

    @property
    def tokens_per_step(self) -> int:
        return self.batch * self.accumulate * self.context


PRESETS = {
    "quick": Recipe(
        style="speedrun",
        width=64,
        depth=2,
        heads=2,
        context=64,
        optimizer="muon",
        learning_rate=0.04,
        beta2=0.95,
        schedule="trapezoid",
        batch=16,
        steps=320,
    ),
    # nanoGPT's command for a CPU, on its character-level Shakespeare configuration.
    "nanogpt-cpu": Recipe(
        style="nanogpt",
        width=128,
        depth=4,
        heads=4,
        context=64,
        optimizer="adamw",
        learning_rate=1e-3,
        schedule="cosine",
        warmup=100,
        weight_decay=0.1,
        batch=12,
        steps=2000,
    ),
    "small": Recipe(
        style="speedrun",
        width=128,
        depth=4,
        heads=4,
        context=128,
        dropout=0.1,
        tokenizer="bpe",
        optimizer="muon",
        learning_rate=0.015,
        schedule="trapezoid",
        weight_decay=0.2,
        batch=16,
        steps=2400,
    ),
    # GPT-2's shape, on 10 billion tokens in steps of half a million.
    "gpt2": Recipe(
        style="gpt2",
        width=768,
        depth=12,
        heads=12,
        context=1024,
        tokenizer="bpe",
        vocab=50257,
        optimizer="adamw",
        learning_rate=6e-4,
        beta2=0.95,
        schedule="cosine",
        warmup=700,
        weight_decay=0.1,
        batch=32,
        accumulate=16,
        steps=19073,
    ),
    "finetune": Recipe(
        style=None,
        width=None,
        depth=None,
        heads=None,
        tokenizer=None,
        context=512,
        optimizer="adamw",
        learning_rate=1e-4,
        schedule="cosine",
        warmup=20,
        batch=2,
        steps=200,
    ),
}
PRESETS["dpo"] = replace(
    PRESETS["finetune"], objective="dpo", beta=_DPO_BETA, learning_rate=5e-6, batch=4
)
PRESETS["grpo"] = replace(PRESETS["finetune"], objective="grpo", learning_rate=5e-6)
