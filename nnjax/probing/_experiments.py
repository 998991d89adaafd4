"""Two experiments that everyone writes, each a few lines on the probe."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nnjax._tree import Params
from nnjax.errors import InputError
from nnjax.layers.probes import start_probe
from nnjax.models.language import features_of, logits_of
from nnjax.probing._probe import probe

_AT_ONCE = 16  # patched passes that share one batch


def logit_lens(model: Any, params: Params, tokens: ArrayLike, **options: Any) -> jax.Array:
    """What a language model would predict if it stopped after each block (nostalgebraist, 2020).

    Args:
        model, params: a language model whose blocks have the probe point `output`.
        tokens: [batch, time].
        **options: for the model's `apply`, such as `mask`.

    Returns:
        Logits [depth, batch, time, vocab]. The last are the model's own.

    >>> from nnjax.models import Decoder
    >>> model = Decoder.llama(vocab=16, width=16, depth=2, heads=2, context=8)
    >>> logit_lens(model, model.init(jax.random.key(0)), [[1, 2, 3]]).shape
    (2, 1, 3, 16)
    """
    _, seen = probe(model, params, tokens, capture="blocks/*/output", **options)
    outputs = {name: x for name, x in seen.items() if re.fullmatch(r"blocks/\d+/output", name)}
    *_, last = outputs

    def read_out(stream: jax.Array) -> jax.Array:
        return probe(model, params, tokens, patch={last: stream}, **options)[0]

    return jax.vmap(read_out)(jnp.stack(list(outputs.values())))


def patching_sweep(
    model: Any,
    params: Params,
    tokens: ArrayLike,
    source: ArrayLike | None,
    points: str | Sequence[str],
    metric: Callable[[jax.Array], jax.Array],
    *,
    axis: int | None = None,
    position: int | None = -1,
    **options: Any,
) -> jax.Array:
    """Activation patching: run on `tokens` with one value taken from a run on `source`, in turn.

    What comes before a patch is computed once for all the entries of its point. Jit the call.

    Args:
        model, params: a language model, and its parameters.
        tokens: [batch, time].
        source: tokens of the same shape. None patches with zeros, which is an ablation.
        points: patterns, such as `"blocks/*/attention/heads"`.
        metric: from the logits [batch, vocab] to a number or an array.
        axis: patch each entry along this axis of a value alone: 2 for heads, 1 for tokens.
        position: the token whose logits are measured; with None, all, as [batch, time, vocab].
        **options: for the model's `apply`, such as `mask`.

    Returns:
        The metric for each point, in the order of the forward pass, and each entry along `axis`.

    >>> from nnjax.models import Decoder
    >>> model = Decoder.llama(vocab=16, width=16, depth=3, heads=2, context=8)
    >>> params, heads = model.init(jax.random.key(0)), "blocks/*/attention/heads"
    >>> def margin(logits):
    ...     return jnp.mean(logits[:, 5] - logits[:, 6])
    >>> patching_sweep(model, params, [[1, 2]], [[3, 2]], heads, margin, axis=2).shape
    (3, 2)
    """
    if source is not None and jnp.asarray(source).shape != jnp.asarray(tokens).shape:
        raise InputError(
            f"source must have the shape of tokens, {list(jnp.asarray(tokens).shape)}, so that "
            f"their positions line up; got {list(jnp.asarray(source).shape)}."
        )
    _, values = probe(
        model, params, tokens if source is None else source, capture=points, **options
    )

    def measure(point: str, entry: jax.Array | None) -> jax.Array:
        new = jnp.zeros_like(values[point]) if source is None else values[point]

        def patch(old: jax.Array) -> jax.Array:
            if axis is None:
                return new
            along = jax.lax.broadcasted_iota(jnp.int32, old.shape, axis % old.ndim)
            return jnp.where(along == entry, new, old)

        patching = start_probe(patch={point: patch})
        features = features_of(model, params, tokens, probe=patching, **options)
        if position is not None:
            features = features[:, position]
        return metric(logits_of(model, params, features))

    def sweep(point: str) -> jax.Array:
        if axis is None:
            return measure(point, None)
        entries = jnp.arange(values[point].shape[axis])
        if len(entries) <= _AT_ONCE:
            return jax.vmap(partial(measure, point))(entries)
        return jax.lax.map(partial(measure, point), entries, batch_size=_AT_ONCE)

    return jnp.stack([sweep(point) for point in values])
