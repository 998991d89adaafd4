"""How likely a model finds a text."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnjax import ops
from nnjax._ids import check_ids
from nnjax._tree import Params
from nnjax.decoding.engine import round_trip
from nnjax.decoding.generator import check_prompt
from nnjax.errors import InputError
from nnjax.layers.parts import require_causal
from nnjax.models import LanguageModel
from nnjax.models.language import check_language_model, features_of, logits_of
from nnjax.models.lora import merged
from nnjax.runtime import Backend
from nnjax.telemetry import Counts
from pallas_kernels.launch import power_of_two

_LOGIT_ROWS = 128  # in memory at once


def token_log_probabilities(
    model: LanguageModel, params: Params, tokens: Any, *, mask: Any = None, temperature: Any = 1.0
) -> jax.Array:
    """Each token's log-probability, given those before it. It works under `jit`, `vmap` and `grad`.

    Args:
        tokens: ids [batch, time], of which all but the last fit in the context.
        mask: [batch, time], False at padding, on either side.
        temperature: divides the logits, as it did if the tokens were sampled with one.

    Returns:
        float32 [batch, time], with 0 at each row's first token and at padding. Only a few tokens'
        logits are in memory at once, in the backward pass too.

    >>> from nnjax.models import Decoder
    >>> model = Decoder.llama(vocab=16, width=16, depth=1, heads=2, context=8)
    >>> token_log_probabilities(model, model.init(jax.random.key(0)), [[1, 2, 3]]).shape
    (1, 3)
    """
    check_language_model(model)
    require_causal(model, "score a text")
    tokens = tokens if isinstance(tokens, jax.Array) else check_ids(tokens, model.vocab)
    real = jnp.ones(tokens.shape, bool) if mask is None else jnp.asarray(mask, bool)
    if tokens.ndim != 2 or tokens.shape[1] < 2 or real.shape != tokens.shape:
        raise InputError(
            "tokens, and any mask, must be [batch, time], with a time of 2 or more; got "
            f"{list(tokens.shape)} and {list(real.shape)}."
        )
    tokens = jnp.where(real, tokens, 0)
    options = {} if mask is None else {"mask": real[:, :-1]}
    features = features_of(model, params, tokens[:, :-1], **options)

    @jax.checkpoint
    def score(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        logits = logits_of(model, params, pair[0]).astype(jnp.float32)
        return -ops.cross_entropy(logits / temperature, pair[1])

    pairs = features.reshape(-1, features.shape[-1]), tokens[:, 1:].ravel()
    scores = jax.lax.map(score, pairs, batch_size=min(_LOGIT_ROWS, len(pairs[1])))
    scores = jnp.where(real[:, 1:] & real[:, :-1], scores.reshape(len(tokens), -1), 0)
    return jnp.pad(scores, ((0, 0), (1, 0)))


_jitted = jax.jit(token_log_probabilities, static_argnums=0)


def log_probabilities(
    model: LanguageModel,
    params: Params,
    ids: ArrayLike,
    *,
    backend: str | Backend = "auto",
    counts: Counts | None = None,
) -> NDArray[np.float32]:
    """The log-probability of each token but the first, given those before it.

    Past the context the window moves by half its length, so every token sees at least half.
    """
    model, params = merged(model, params)
    check_language_model(model)
    require_causal(model, "score a text")
    tokens = np.array(check_prompt(ids, model), np.int32)
    size = min(power_of_two(len(tokens) - 1, 64), model.context)
    parts, done = [], 0
    with round_trip(params, backend, counts) as (boundary, params):
        while done < len(tokens) - 1:
            start = max(done - size // 2, 0)
            window = tokens[start : start + size + 1]
            padded = np.pad(window, (0, size + 1 - len(window)))
            scores = _jitted(model, params, boundary.put(padded[None]))
            parts.append((boundary.fetch(scores), (0, slice(done - start + 1, len(window)))))
            done = start + len(window) - 1
    return np.concatenate([np.zeros(0, np.float32), *(scores.value[new] for scores, new in parts)])
