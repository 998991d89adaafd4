"""The generation loop. The host only counts; tokens stay on the device and return in runs."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from nnjax import runtime
from nnjax._checks import check_int
from nnjax._ids import check_ids
from nnjax._tree import Params
from nnjax.data import Tokenizer
from nnjax.decoding._sampling import Sampling, sample
from nnjax.errors import InputError, NonFiniteError
from nnjax.layers import KVCache
from nnjax.models import Decoder
from nnjax.ops._choice import narrow
from nnjax.runtime import Backend
from nnjax.telemetry import Counts

_RUN = 32  # tokens between readbacks
_SMALLEST_PREFILL = 64


class _Window(NamedTuple):
    """The last `context` tokens, and what it takes to draw the next."""

    tokens: Any  # [context], filled from the left
    length: Any
    drawn: Any
    seed: Any


def stream(
    model: Decoder,
    params: Params,
    prompt: ArrayLike,
    *,
    max_tokens: int = 200,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int = 0,
    backend: str | Backend = "auto",
    counts: Counts | None = None,
) -> Iterator[list[int]]:
    """Continue the ids of `prompt`, yielding the new ids a few at a time. See `Sampling`.

    Each token is drawn from the last `context` tokens, numbered from 0. Up to the context that
    costs one cached step. Past it every position shifts, so the window is read afresh.
    """
    sampling = Sampling(temperature, top_k, top_p)
    check_int("max_tokens", max_tokens, low=0, high=2**31 - 1)
    check_int("seed", seed, low=0, high=2**32 - 1)
    ids = check_ids(prompt, model.vocab)
    if ids.ndim != 1 or not ids.size:
        raise InputError(f"The prompt must be a list of one or more ids, got shape {ids.shape}.")
    backend, counts = runtime.select_backend(backend, 1), counts or Counts()
    ids = ids[-model.context :]
    tokens = np.pad(ids, (0, model.context - len(ids))).astype(np.int32)
    window = _Window(tokens, np.int32(len(ids)), np.int32(0), np.uint32(seed))
    with runtime.batch(backend, counts=counts) as boundary:
        params, window, sampling = boundary.put((params, window, sampling))
    decode = _decode_in_place if backend.donates else _decode

    def runs(window: _Window) -> Iterator[list[int]]:
        run, cache = min(_RUN, model.context), None
        for start in range(0, max_tokens, run):
            end = min(start + run, max_tokens)
            with runtime.batch(backend, counts=counts) as boundary, jax.transfer_guard("disallow"):
                for length in range(len(ids) + start, len(ids) + end):
                    if cache is None or length > model.context:
                        logits, cache = _prefill(model, _bucket(length, model), params, window)
                    else:
                        logits, cache = decode(model, params, window, cache)
                    window = _append(
                        narrow("top_k", model.implementation), window, logits, sampling
                    )
                fetched = boundary.fetch(window.tokens)
            new = fetched.value[: len(ids) + end][start - end :]
            if new.min() < 0:
                raise NonFiniteError("The model's logits are not finite; its weights are unusable.")
            yield new.tolist()

    return runs(window)


def generate(model: Decoder, params: Params, prompt: ArrayLike, **options: Any) -> list[int]:
    """The ids that continue `prompt`. The options are those of `stream`.

    >>> model = Decoder.llama(vocab=16, width=16, depth=1, heads=2, context=8)
    >>> len(generate(model, model.init(jax.random.key(0)), [1, 2], max_tokens=20))
    20
    """
    return [token for run in stream(model, params, prompt, **options) for token in run]


def stream_text(
    model: Decoder, params: Params, tokenizer: Tokenizer, prompt: str, **options: Any
) -> Iterator[str]:
    """`stream` from text to text. No piece ends inside a character, and an empty prompt starts
    a new line (or, where there is no newline, starts from token 0)."""
    if tokenizer.vocab_size != model.vocab:
        raise InputError(
            f"The tokenizer has {tokenizer.vocab_size} tokens and the model {model.vocab}; "
            "use the tokenizer that the model was trained with."
        )
    ids = tokenizer.encode(prompt) or _new_line(tokenizer)
    return _whole_characters(stream(model, params, ids, **options), tokenizer)


def _new_line(tokenizer: Tokenizer) -> list[int]:
    try:
        return tokenizer.encode("\n")
    except InputError:
        return [0]


def _whole_characters(runs: Iterator[list[int]], tokenizer: Tokenizer) -> Iterator[str]:
    held: list[int] = []
    for run in runs:
        held += run
        if not (text := tokenizer.decode(held)).endswith("\ufffd"):  # its last bytes may follow
            held = []
            yield text
    if held:
        yield tokenizer.decode(held)


def _bucket(length: int, model: Decoder) -> int:
    """Prompts are padded to a power of two, so few lengths are ever compiled."""
    return min(max(1 << (length - 1).bit_length(), _SMALLEST_PREFILL), model.context)


@partial(jax.jit, static_argnums=(0, 1))
def _prefill(
    model: Decoder, size: int, params: Params, window: _Window
) -> tuple[jax.Array, KVCache | None]:
    cache = model.init_cache(1, params["tokens"]["embedding"].dtype)
    mask = jnp.arange(size) < window.length
    x, filled = model.features(params, window.tokens[None, :size], mask=mask[None], cache=cache)
    return model.logits(params, x[0, window.length - 1]), filled


def _step(
    model: Decoder, params: Params, window: _Window, cache: KVCache
) -> tuple[jax.Array, KVCache]:
    logits, cache = model.apply(params, window.tokens[window.length - 1][None, None], cache=cache)
    return logits[0, 0], cache


_decode = jax.jit(_step, static_argnums=0)
_decode_in_place = jax.jit(_step, static_argnums=0, donate_argnums=3)


@partial(jax.jit, static_argnums=0)
def _append(implementation: str, window: _Window, logits: jax.Array, sampling: Sampling) -> _Window:
    key = jax.random.fold_in(jax.random.key(window.seed), window.drawn)
    token = sample(logits, key, sampling, implementation=implementation)
    token = jnp.where(jnp.isfinite(logits.max()), token, -1)
    full = window.length == len(window.tokens)
    tokens = jnp.where(full, jnp.roll(window.tokens, -1), window.tokens)
    at = window.length - full
    return _Window(
        tokens.at[at].set(token.astype(tokens.dtype)), at + 1, window.drawn + 1, window.seed
    )
