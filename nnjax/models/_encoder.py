"""A Transformer that reads a whole text at once, as BERT does (Devlin et al., 2019)."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nnjax import ops
from nnjax._checks import check_choice, check_int, check_number
from nnjax._tree import Params
from nnjax.errors import InputError
from nnjax.layers import (
    NO_PROBE,
    Embedding,
    FeedForward,
    LayerNorm,
    Probe,
    SelfAttention,
    apply_blocks,
    apply_part,
    init_blocks,
)
from nnjax.layers.attention import check_heads
from nnjax.layers.feed_forward import ACTIVATIONS
from nnjax.layers.positions import token_positions
from nnjax.models._inputs import MOST_BLOCKS, checked_embeddings, split_keys
from nnjax.ops.choice import Requested
from nnjax.ops.precision import PRECISIONS

POOLINGS = ("mean", "first", "max")


@dataclass(frozen=True)
class _PostNormBlock:
    """`x = norm(x + branch(x))`, for attention and then for the feed-forward layer."""

    attention: SelfAttention
    feed_forward: FeedForward
    norm: LayerNorm
    dropout: float

    def init(self, key: jax.Array) -> Params:
        attention, feed_forward = jax.random.split(key)
        return {
            "attention": self.attention.init(attention),
            "attention_norm": self.norm.init(key),
            "feed_forward": self.feed_forward.init(feed_forward),
            "feed_forward_norm": self.norm.init(key),
        }

    def apply(
        self,
        params: Params,
        x: jax.Array,
        *,
        dropout_keys: Any = None,
        mask: jax.Array | None = None,
        probe: Probe = NO_PROBE,
        score_fn: Any = None,
    ) -> jax.Array:
        attention = replace(self.attention, score_fn=score_fn)
        branches = {"attention": attention, "feed_forward": self.feed_forward}
        for n, (name, part) in enumerate(branches.items()):
            h = apply_part(part, params[name], x, name=name, mask=mask, probe=probe)
            key = None if dropout_keys is None else dropout_keys[n]
            h = ops.dropout(probe(f"{name}/update", h), self.dropout, key)
            x = self.norm.apply(params[f"{name}_norm"], x + h)
        return x


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """BERT's Transformer: bidirectional and post-norm, with learned positions.

    Args:
        vocab, width, depth, heads, context: as in `Decoder`.
        hidden: the feed-forward layer's width; by default 4 x `width`.
        types: kinds of token, such as a question's and a passage's. With 0 there is no table.
        norm_epsilon, activation, dropout, precision, implementation: as in `Decoder`.
        pooling: how `embed` joins a text's tokens: `mean`, `first` or `max`.
        normalize: whether `embed` gives unit vectors.
        score_fn: as in `layers.SelfAttention`, but all layers share its parameters, as MPNet's
            share their bias.

    >>> model = Encoder(vocab=65, width=32, depth=2, heads=2, context=16)
    >>> params = model.init(jax.random.key(0))
    >>> model.apply(params, [[7, 3, 9]]).shape, model.embed(params, [[7, 3, 9]]).shape
    ((1, 3, 32), (1, 32))
    """

    vocab: int
    width: int
    depth: int
    heads: int
    context: int
    hidden: int | None = None
    types: int = 2
    norm_epsilon: float = 1e-12
    activation: str = "gelu"
    dropout: float = 0.0
    pooling: str = "mean"
    normalize: bool = False
    score_fn: Any = field(default=None, metadata={"stored": "if set"})
    precision: str = field(default="f32", metadata={"stored": False})
    implementation: Requested = field(default="auto", metadata={"stored": False})
    causal: ClassVar[bool] = False

    def init(self, key: jax.Array) -> Params:
        """Fresh parameters. Every leaf under `blocks` is stacked over depth on axis 0."""
        blocks, *keys = jax.random.split(key, 4)
        tables = zip(self._tables.items(), keys, strict=False)
        shared = {"score_fn": self.score_fn.init(key)} if hasattr(self.score_fn, "init") else {}
        params = shared | {name: table.init(own) for (name, table), own in tables}
        params["embedding_norm"] = self._norm.init(key)
        params["blocks"] = init_blocks([self._block] * self.depth, blocks)
        return params

    def apply(
        self,
        params: Params,
        tokens: ArrayLike,
        *,
        key: jax.Array | None = None,
        mask: ArrayLike | None = None,
        types: ArrayLike | None = None,
        probe: Probe = NO_PROBE,
    ) -> jax.Array:
        """A vector for each of tokens [batch, time]: [batch, time, width].

        `mask` is False at padding, on either side; positions count each row's real tokens. `types`
        is each token's kind, by default 0. `key` turns dropout on.
        """
        x = self._tables["tokens"].apply(params["tokens"], tokens)
        real = None if mask is None else jnp.asarray(mask, bool)
        x = checked_embeddings(x, real, self.context)
        positions = token_positions(x.shape[:2], real)
        if self.types:
            x += self._tables["types"].apply(params["types"], 0 if types is None else types)
        x += self._tables["positions"].apply(params["positions"], positions)
        x = probe("embeddings", self._norm.apply(params["embedding_norm"], x))

        score_fn = self.score_fn
        if "score_fn" in params:
            score_fn = partial(score_fn, params=params["score_fn"])
        embedding_key, dropout_keys, _ = split_keys(key, self.depth)
        x = apply_blocks(
            [self._block] * self.depth,
            params["blocks"],
            ops.dropout(x, self.dropout, embedding_key),
            mask=real,
            score_fn=score_fn,
            per_layer={"dropout_keys": dropout_keys},
            probe=probe,
        )
        return probe("features", x)

    def embed(
        self, params: Params, tokens: ArrayLike, *, mask: ArrayLike | None = None, **options: Any
    ) -> jax.Array:
        """One vector for each row, [batch, width], pooled over its real tokens; zeros if none."""
        x = self.apply(params, tokens, mask=mask, **options)
        real = (jnp.ones(x.shape[:2], bool) if mask is None else jnp.asarray(mask, bool))[..., None]
        if self.pooling == "first":
            real &= jnp.cumsum(real, axis=1) == 1
        if self.pooling == "max":
            pooled = jnp.where(real.any(axis=1), jnp.where(real, x, -jnp.inf).max(axis=1), 0)
        else:
            pooled = jnp.where(real, x, 0).sum(axis=1) / jnp.maximum(real.sum(axis=1), 1)
        if self.normalize:
            pooled *= jax.lax.rsqrt(jnp.maximum(jnp.sum(pooled**2, -1, keepdims=True), 1e-24))
        return pooled

    @property
    def _tables(self) -> dict[str, Embedding]:
        sizes = {"tokens": self.vocab, "positions": self.context, "types": self.types}
        return {
            name: Embedding(n, self.width, std=0.02, implementation=self.implementation)
            for name, n in sizes.items()
            if n
        }

    @property
    def _norm(self) -> LayerNorm:
        return LayerNorm(self.width, epsilon=self.norm_epsilon, implementation=self.implementation)

    @property
    def _block(self) -> _PostNormBlock:
        shared: dict[str, Any] = {"std": 0.02, "out_std": 0.02}
        shared |= {"precision": self.precision, "implementation": self.implementation}
        hidden = self.hidden or 4 * self.width
        return _PostNormBlock(
            SelfAttention(self.width, self.heads, **shared),
            FeedForward(self.width, hidden, self.activation, **shared),
            self._norm,
            self.dropout,
        )

    def __post_init__(self) -> None:
        check_int("depth", self.depth, high=MOST_BLOCKS)
        for name in ("vocab", "width", "heads", "context"):
            check_int(name, getattr(self, name))
        check_int("types", self.types, low=0)
        if self.hidden is not None:
            check_int("hidden", self.hidden)
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("pooling", self.pooling, POOLINGS)
        check_choice("precision", self.precision, PRECISIONS)
        check_number("dropout", self.dropout, at_least=0, below=1)
        check_number("norm_epsilon", self.norm_epsilon, above=0)
        check_heads(self.width, self.heads)


def check_encoder(encoder: Any) -> None:
    """For the models that hold one."""
    if not isinstance(encoder, Encoder):
        raise InputError(f"encoder must be an nnjax.models.Encoder, got {encoder!r:.80}.")
