"""Low-rank adaptation (Hu et al., 2021): fine-tuning through two thin matrices beside a weight."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nnjax._checks import check_choice, check_int, check_number
from nnjax._tree import Params, map_named, named_leaves, parameter_shapes
from nnjax.errors import InputError
from nnjax.layers.parts import NoCacheError, declared
from nnjax.models.language import check_language_model, in_halves, logits_of
from nnjax.models.weight_uses import weight_uses
from nnjax.ops.choice import Requested
from nnjax.ops.narrow import is_narrow, narrowed
from nnjax.ops.weights import Adapted

BASE_FORMATS = ("f32", "int8", "int4")


@dataclass(frozen=True)
class LoRA:
    """A language model in which each matrix of each block is `weight + alpha / rank * a @ b`.

    Its parameters are the model's under `base` and the factors under `lora`, so train it with
    `frozen=["base"]`. A matrix is adapted if it is read only through `ops.linear`, as a `Linear`
    reads its kernel. Queries, keys and values are one matrix, and share their `a`.

    With `weights` of `int8` or `int4`, `adapt` rounds those matrices, and they stay so in memory
    (Dettmers et al., 2023).

    >>> from nnjax.models import Decoder
    >>> base = Decoder.llama(vocab=16, width=16, depth=1, heads=2, context=8)
    >>> model = LoRA(base, rank=2)
    >>> params = model.adapt(base.init(jax.random.key(0)), jax.random.key(1))
    >>> base.apply(model.merge(params), [[1, 2]]).shape
    (1, 2, 16)
    """

    base: Any
    rank: int = 8
    alpha: float | None = None  # twice the rank
    weights: str = field(default="f32", metadata={"stored": "if set"})

    def __post_init__(self) -> None:
        if isinstance(self.base, LoRA):
            raise InputError("This model has LoRA already. Merge that, and adapt its base.")
        check_language_model(self.base)
        check_int("rank", self.rank, high=getattr(self.base, "width", math.inf))
        check_choice("weights", self.weights, BASE_FORMATS)
        if self.alpha is not None:
            check_number("alpha", self.alpha, above=0)

    def init(self, key: jax.Array) -> Params:
        """Fresh parameters for the base model too."""
        base, factors = jax.random.split(key)
        return self.adapt(self.base.init(base), factors)

    def adapt(self, base: Params, key: jax.Array) -> Params:
        """The base model's parameters with factors that change nothing yet."""
        factors: Params = {}
        for name, (*stack, inputs, outputs) in _adaptable(self.base).items():
            key, own = jax.random.split(key)
            node = factors
            for step in _factors_path(name):
                node = node.setdefault(step, {})
            a = jax.random.normal(own, (*stack, inputs, self.rank)) * inputs**-0.5
            node["a"] = {"kernel": a}
            node["b"] = {"kernel": jnp.zeros((*stack, self.rank, outputs))}
        return {"base": map_named(self.frozen_form, base, is_leaf=is_narrow), "lora": factors}

    def frozen_form(self, name: str, leaf: Any) -> Any:
        """One of the base model's leaves, or a layer of it, as `adapt` keeps it."""
        if self.weights == "f32" or is_narrow(leaf) or name not in _adaptable(self.base):
            return leaf
        return narrowed(leaf, self.weights, False, "f32")

    def factors(self, params: Params) -> dict[str, tuple[Any, Any]]:
        """`a` and `b`, by the name of the base model's leaf that they adapt."""
        found = named_leaves(params["lora"])
        pairs = {}
        for name in named_leaves(params["base"], is_leaf=is_narrow):
            a, b = (found.get("/".join([*_factors_path(name), x, "kernel"])) for x in "ab")
            if a is not None and b is not None:
                pairs[name] = a, b
        return pairs

    def merge(self, params: Params) -> Params:
        """The parameters with which `base` alone computes the same. Host arrays stay there."""

        def added(weight: Any, a: Any, b: Any) -> Any:
            return (weight.widened() if is_narrow(weight) else weight) + a @ b

        return self._with_factors(params, added)

    def apply(self, params: Params, tokens: ArrayLike, **options: Any) -> Any:
        """As the base model's."""
        return self.base.apply(self._with_factors(params, Adapted), tokens, **options)

    def features(self, params: Params, tokens: ArrayLike, **options: Any) -> Any:
        """As the base model's; if it has no two halves, this is all of it."""
        first_half = self.base.features if in_halves(self.base) else self.base.apply
        return first_half(self._with_factors(params, Adapted), tokens, **options)

    def logits(self, params: Params, features: jax.Array) -> jax.Array:
        """As the base model's."""
        return logits_of(self.base, self._with_factors(params, Adapted), features)

    def init_cache(self, batch: int, *arguments: Any, **options: Any) -> Any:
        """As the base model's."""
        if not hasattr(self.base, "init_cache"):
            raise NoCacheError(f"{type(self.base).__name__} has no init_cache.")
        return self.base.init_cache(batch, *arguments, **declared(self.base.init_cache, options))

    @property
    def scale(self) -> float:
        """Of `a @ b`."""
        return 2.0 if self.alpha is None else self.alpha / self.rank

    @property
    def vocab(self) -> int:
        return int(self.base.vocab)

    @property
    def context(self) -> int:
        return int(self.base.context)

    @property
    def rewinds(self) -> bool:
        return bool(getattr(self.base, "rewinds", False))

    @property
    def implementation(self) -> Requested:
        return getattr(self.base, "implementation", "auto")

    def _with_factors(self, params: Params, join: Callable[..., Any]) -> Params:
        factors = self.factors(params)

        def joined(name: str, weight: jax.Array) -> Any:
            if name not in factors:
                return weight
            a, b = factors[name]
            return join(weight, a, self.scale * b)

        return map_named(joined, params["base"], is_leaf=is_narrow)


def _factors_path(name: str) -> list[str]:
    """The factors of `up/kernel` are under `up`, and those of `up/w` under `up/w`."""
    return [step for step in f"/{name}".removesuffix("/kernel").split("/") if step]


@lru_cache
def _adaptable(model: Any) -> dict[str, tuple[int, ...]]:
    """The shapes of the matrices in a model's `blocks`; if it has none, of all but its `head`."""

    def run(params: Params) -> Any:
        options = declared(model.apply, {"key": jax.random.key(0)})
        return model.apply(params, jnp.zeros((1, min(2, model.context)), jnp.int32), **options)

    uses = weight_uses(model, run)
    leaves = named_leaves(parameter_shapes(model))
    names = [name for name in leaves if name.startswith("blocks/")]
    names = names or [name for name in leaves if name.partition("/")[0] != "head"]
    shapes = {n: leaves[n].shape for n in names if n in uses and "table" not in uses[n]}
    if not shapes:
        raise InputError(
            f"LoRA finds nothing to adapt in this {type(model).__name__}: no matrix is read only "
            "through nnjax.ops.linear. Use that, or layers.Linear, in place of `x @ weight`."
        )
    return shapes


def merged(model: Any, params: Params) -> tuple[Any, Params]:
    """A model and its parameters, with any LoRA folded in."""
    return (model.base, model.merge(params)) if isinstance(model, LoRA) else (model, params)
