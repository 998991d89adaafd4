"""A sparse mixture of experts (Shazeer et al., 2017) that drops no token."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.export
import jax.numpy as jnp
import numpy as np

from nnjax import ops
from nnjax._checks import check_choice, check_int
from nnjax._tree import Params
from nnjax.layers.feed_forward import ACTIVATIONS, FeedForward
from nnjax.layers.probes import NO_PROBE, Probe
from nnjax.ops.choice import Requested
from nnjax.ops.common import widen
from nnjax.ops.packed import Packed


@dataclass(frozen=True)
class MixtureOfExperts:
    """Each token goes through the `active` best of `experts` feed-forward layers.

    Their outputs are mixed by the router's probabilities, which `normalize` rescales to sum to 1,
    as in Mixtral. A lone active expert keeps its probability, or the router would get no gradient.

    Its probe points are `router`, the probabilities [..., experts], and `balance`, the loss of
    Switch Transformers (Fedus et al., 2022): 1 if the real tokens are spread evenly, and up to
    `experts / active` if they are not. Train with
    `next_token_loss(model, auxiliary={"blocks/*/feed_forward/balance": 0.01})`.

    >>> layer = MixtureOfExperts(8, hidden=16, experts=4, active=2)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((2, 5, 8))).shape
    (2, 5, 8)
    """

    width: int
    hidden: int
    experts: int
    active: int = 2
    _: KW_ONLY
    activation: str = "silu"
    gated: bool = True
    bias: bool = False
    normalize: bool = True
    std: float | None = None
    out_std: float | None = None
    precision: str = "f32"
    implementation: Requested = "auto"
    mixes_time: ClassVar[bool] = False
    splits: ClassVar[dict[str, int]] = {f"experts/{k}": n for k, n in FeedForward.splits.items()}

    def __post_init__(self) -> None:
        for name in ("width", "hidden", "experts"):
            check_int(name, getattr(self, name))
        check_int("active", self.active, high=self.experts)
        check_choice("activation", self.activation, ACTIVATIONS)

    def init(self, key: jax.Array) -> Params:
        """The leaves under `experts` are a `FeedForward`'s, stacked on axis 0."""
        router, experts = jax.random.split(key)
        return {
            "router": {"kernel": 0.02 * jax.random.normal(router, (self.width, self.experts))},
            "experts": jax.vmap(self._expert.init)(jax.random.split(experts, self.experts)),
        }

    def apply(
        self,
        params: Params,
        x: jax.Array,
        *,
        mask: jax.Array | None = None,
        probe: Probe = NO_PROBE,
    ) -> jax.Array:
        """From x [..., width] to the same. `mask` keeps padding out of the balance."""
        # Rounding could change the choice, so the router is never narrowed or packed.
        logits = jnp.matmul(widen(x), params["router"]["kernel"], precision="highest")
        probabilities = probe("router", jax.nn.softmax(logits))
        shares, chosen = ops.top_k(probabilities, self.active)
        if self.normalize and self.active > 1:
            shares /= shares.sum(axis=-1, keepdims=True)
        if report := probe.hook("balance"):
            report(self._balance(probabilities, chosen, mask))

        outputs = self._dispatch(params["experts"], x.reshape(-1, x.shape[-1]), chosen.ravel())
        return jnp.sum(shares[..., None] * outputs.reshape(*chosen.shape, -1), axis=-2)

    def _dispatch(self, experts: Params, tokens: jax.Array, chosen: jax.Array) -> jax.Array:
        """Each choice's output [tokens * active, width], as in MegaBlocks (Gale et al., 2022).

        The choices are sorted by expert into tiles of one size, each with a single expert. Only an
        expert's last tile has padding, so there are at most a quarter more rows than choices.
        """
        (count,) = chosen.shape
        size = 1 if jax.export.is_symbolic_dim(count) else max(count // (4 * self.experts), 1)
        tiles = (count + self.experts * (size - 1)) // size

        loads = jnp.bincount(chosen, length=self.experts)
        tiles_each = (loads + size - 1) // size
        tile_ends = jnp.cumsum(tiles_each)
        padding_before = (tile_ends - tiles_each) * size - (jnp.cumsum(loads) - loads)
        order = jnp.argsort(chosen)
        rows = jnp.zeros_like(order).at[order].set(jnp.arange(count)) + padding_before[chosen]
        owners = jnp.sum(jnp.arange(tiles)[:, None] >= tile_ends[:-1], axis=1)

        inputs = jnp.zeros((tiles * size, tokens.shape[1]), tokens.dtype)
        inputs = inputs.at[rows].set(tokens.repeat(self.active, axis=0), unique_indices=True)

        stacked = jax.tree.map(
            lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, experts
        )

        # The backward pass looks a tile's weights up again, rather than keep a copy for each.
        @partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False)
        def through_expert(tile: tuple[jax.Array, jax.Array]) -> jax.Array:
            owner, x = tile

            def own(leaf: Any) -> Any:
                return replace(leaf, layer=owner) if isinstance(leaf, Packed) else leaf[owner]

            weights = jax.tree.map(own, stacked, is_leaf=lambda node: isinstance(node, Packed))
            return self._expert.apply(weights, x)

        outputs = jax.lax.map(through_expert, (owners, inputs.reshape(tiles, size, -1)))
        return outputs.reshape(tiles * size, -1).at[rows].get(unique_indices=True)

    def _balance(
        self, probabilities: jax.Array, chosen: jax.Array, mask: jax.Array | None
    ) -> jax.Array:
        """Each expert's share of the choices times its mean probability, summed and scaled."""
        real = (jnp.ones(chosen.shape[:-1], bool) if mask is None else mask)[..., None]
        taken = jax.nn.one_hot(chosen, self.experts).mean(axis=-2)

        def mean(per_token: jax.Array) -> jax.Array:
            total = jnp.where(real, per_token, 0).reshape(-1, self.experts).sum(axis=0)
            return total / jnp.maximum(real.sum(), 1)

        return self.experts * jnp.sum(mean(taken) * mean(probabilities))

    @property
    def _expert(self) -> FeedForward:
        return FeedForward(
            self.width,
            self.hidden,
            self.activation,
            gated=self.gated,
            bias=self.bias,
            std=self.std,
            out_std=self.out_std,
            precision=self.precision,
            implementation=self.implementation,
        )
