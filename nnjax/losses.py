"""Losses: each is a mean over the entries that count, and 0 where none does."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nnjax import ops
from nnjax._checks import check_int, check_number
from nnjax._tree import Params, matches
from nnjax.errors import InputError
from nnjax.layers.parts import accepts, require_causal
from nnjax.layers.probes import captured, start_probe
from nnjax.ops.choice import Requested, inherit
from nnjax.ops.common import widen

__all__ = [
    "binary_cross_entropy",
    "cross_entropy",
    "info_nce",
    "negative_sampling",
    "next_token_loss",
    "squared_error",
]


def cross_entropy(
    logits: jax.Array,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    ignore_label: int | None = None,
    implementation: Requested = "auto",
) -> jax.Array:
    """Nats per label, for logits [..., classes] and integer labels [...].

    A label is left out where `mask` is False or it equals `ignore_label`. No value, not even
    -100, is ignored unless it is named.

    >>> round(float(cross_entropy(jnp.zeros((2, 4)), [3, -100], ignore_label=-100)), 4)
    1.3863
    """
    if mask is None and ignore_label is None:
        return jnp.mean(ops.cross_entropy(logits, labels, implementation=implementation))
    # Labels from the host stay there for now, where a wrong one can be named.
    xp: Any = jnp if isinstance(labels, jax.Array) or isinstance(mask, jax.Array) else np
    ids = xp.asarray(labels)
    counted = xp.ones(ids.shape, bool) if mask is None else xp.asarray(mask, bool)
    _require_same_shape("mask", counted, "labels", ids)
    if ignore_label is not None:
        counted = counted & (ids != ignore_label)
    losses = ops.cross_entropy(logits, xp.where(counted, ids, 0), implementation=implementation)
    return jnp.sum(jnp.where(counted, losses, 0)) / jnp.maximum(jnp.sum(counted), 1)


def binary_cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """Nats per entry, for logits and target probabilities of one shape.

    >>> round(float(binary_cross_entropy(jnp.zeros(1), jnp.ones(1))), 4)
    0.6931
    """
    _require_same_shape("logits", logits, "targets", targets)
    return jnp.mean(jax.nn.softplus(widen(logits)) - widen(logits) * targets)


def squared_error(predictions: jax.Array, targets: jax.Array) -> jax.Array:
    """The mean squared difference of two arrays of one shape.

    >>> float(squared_error(jnp.array([1.0, 3.0]), jnp.zeros(2)))
    5.0
    """
    _require_same_shape("predictions", predictions, "targets", targets)
    return jnp.mean((widen(predictions) - targets) ** 2)


def negative_sampling(scores: jax.Array) -> jax.Array:
    """Nats per row, for log-odds [..., 1 + negatives] whose first is of a pair that was seen.

    >>> round(float(negative_sampling(jnp.zeros((4, 2)))), 4)
    1.3863
    """
    seen = jnp.broadcast_to(jnp.arange(scores.shape[-1]) == 0, scores.shape)
    return scores.shape[-1] * binary_cross_entropy(scores, seen)


def info_nce(similarities: jax.Array, *, temperature: float | jax.Array = 0.05) -> jax.Array:
    """Symmetric InfoNCE, for similarities [n, n] whose diagonal holds the matching pairs.

    It is the mean of two cross entropies: each row picks its column, and each column its row.

    >>> round(float(info_nce(jnp.zeros((4, 4)))), 4)
    1.3863
    """
    if similarities.ndim != 2 or len(similarities) != similarities.shape[1]:
        raise InputError(f"similarities must be [n, n], got {list(similarities.shape)}.")
    if not isinstance(temperature, jax.Array):  # which may be learned
        check_number("temperature", temperature, above=0)
    logits, labels = widen(similarities) / temperature, jnp.arange(len(similarities))
    return (cross_entropy(logits, labels) + cross_entropy(logits.T, labels)) / 2


def next_token_loss(
    model: Any, *, chunk: int | None = None, auxiliary: Mapping[str, float] | None = None
) -> Callable[..., tuple[jax.Array, dict[str, jax.Array]]]:
    """A `loss_fn(params, batch, key)` that teaches a language model to predict the next token.

    A batch is windows [batch, time + 1] of token ids, or a dict of such `tokens` and, in the same
    shape, a `mask` that is True at the tokens to be predicted, `segment_ids` of packed documents,
    or both. No token is predicted from another document. The metric `weight` counts the predicted
    tokens, so accumulated micro-batches add up to the joined batch. The loss uses the model's
    `implementation`, if it has one.

    With `chunk`, only that many positions of each row have logits at a time, at the price of
    computing them twice. The model then needs `features` and `logits`, as a `Decoder` has.

    `auxiliary` maps patterns of probe points to weights. The mean of each value that a pattern
    matches is added to the loss with that weight. The metrics then have both shares of the loss:
    `cross_entropy` and `auxiliary`.
    """
    require_causal(model, "learn to predict them")
    weights = dict(auxiliary or {})
    for pattern, weight in weights.items():
        check_number(f"The weight of {pattern!r}", weight)
    if weights and not accepts(model.apply, "probe"):
        raise InputError(
            f"auxiliary reads probe points, and {type(model).__name__} has no `probe`."
        )
    implementation = inherit(getattr(model, "implementation", "auto"))
    if chunk is not None:
        check_int("chunk", chunk)

    def loss_fn(
        params: Params, batch: Any, key: jax.Array | None = None
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        batch = batch if isinstance(batch, dict) else {"tokens": batch}
        inputs, labels = batch["tokens"][:, :-1], batch["tokens"][:, 1:]
        mask = batch["mask"][:, 1:] != 0 if "mask" in batch else None
        options: dict[str, Any] = {"key": key}
        if weights:
            options["probe"] = start_probe(list(weights))
        if (ids := batch.get("segment_ids")) is not None:
            if not accepts(model.apply, "segment_ids"):
                raise InputError(
                    f"{type(model).__name__} declares no `segment_ids`, so it would read across "
                    "packed documents. Add it to its apply, or use data.bucketed_batches."
                )
            options["segment_ids"] = ids[:, :-1]
            mask = (ids[:, 1:] == ids[:, :-1]) & (True if mask is None else mask)
        if chunk is None:
            logits = model.apply(params, inputs, **options)
            loss = cross_entropy(logits, labels, mask=mask, implementation=implementation)
        else:
            features = model.features(params, inputs, **options)
            features = features[0] if isinstance(features, tuple) else features
            loss = _in_chunks(
                partial(model.logits, params), features, labels, mask, chunk, implementation
            )
        metrics = {"weight": jnp.asarray(labels.size) if mask is None else jnp.sum(mask)}
        if not weights:
            return loss, metrics

        terms = [
            weight * jnp.mean(widen(value))
            for point, value in captured(options["probe"]).items()
            for pattern, weight in weights.items()
            if matches(point, pattern)
        ]
        extra = jnp.sum(jnp.stack(terms))
        return loss + extra, metrics | {"cross_entropy": loss, "auxiliary": extra}

    vars(loss_fn)["model"] = model  # for `fit` to ask how its leaves split
    return loss_fn


def _in_chunks(
    head: Callable[[jax.Array], jax.Array],
    features: jax.Array,
    labels: Any,
    mask: Any,
    chunk: int,
    implementation: Requested,
) -> jax.Array:
    """`cross_entropy(head(features), labels)`. Time is cut, since devices share the batch."""
    batch, time = labels.shape
    count = math.ceil(time / chunk)
    size = math.ceil(time / count)
    mask = jnp.ones(labels.shape, bool) if mask is None else mask

    def cut(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, count * size - time), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(batch, count, size, *x.shape[2:]).swapaxes(0, 1)

    @jax.checkpoint
    def total(part: tuple[jax.Array, ...]) -> jax.Array:
        x, ids, counted = part
        return jnp.sum(counted) * cross_entropy(
            head(x), ids, mask=counted, implementation=implementation
        )

    totals = jax.lax.map(total, (cut(features), cut(labels), cut(mask)))
    return jnp.sum(totals) / jnp.maximum(jnp.sum(mask), 1)


def _require_same_shape(name: str, x: Any, other_name: str, other: Any) -> None:
    # Broadcasting [n] against [n, 1] would give a plausible, wrong loss.
    if x.shape != other.shape:
        raise InputError(
            f"{name} and {other_name} must have one shape, got {x.shape} and {other.shape}."
        )
