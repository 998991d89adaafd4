"""How likely a model finds some texts, scored side by side."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnjax import ops
from nnjax._checks import check_int
from nnjax._tree import Params
from nnjax.decoding.engine import round_trip
from nnjax.decoding.generator import check_prompt
from nnjax.errors import InputError
from nnjax.layers.parts import require_causal
from nnjax.losses.tokens import by_positions, positions_at_once
from nnjax.models import LanguageModel
from nnjax.models.language import check_language_model, features_of, logits_of
from nnjax.models.lora import merged
from nnjax.runtime import Backend
from nnjax.telemetry import Counts
from pallas_kernels.launch import power_of_two

_SHORTEST, _FEW_LABELS = 32, 16  # tokens; few shapes mean few programs
_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 16384  # in a batch


class TokenScores(NamedTuple):
    """For each token that was scored: its log-probability, and whether it was the likeliest."""

    log_probabilities: NDArray[np.float32]
    is_best: NDArray[np.bool_]


class _Window(NamedTuple):
    """What the model reads at once. The scores of its last `scored` tokens go in at `at`."""

    ids: NDArray[np.int32]
    scored: int
    scores: TokenScores
    at: int


def score_sequences(
    model: LanguageModel,
    params: Params,
    sequences: Sequence[ArrayLike],
    *,
    starts: Sequence[int] | None = None,
    context: int | None = None,
    backend: str | Backend = "auto",
    counts: Counts | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[TokenScores]:
    """Score each sequence's tokens, given those before them, in batches of like length.

    Args:
        model, params, backend, counts: as in `stream`.
        sequences: lists of ids, of any lengths.
        starts: each one's first token to score, such as its answer's. By default, its second.
        context: the most tokens to read at once, by default the model's. Past that the window moves
            by half its length, so every token sees at least half.
        progress: told how many windows are done, and of how many.

    Returns:
        A `TokenScores` for each sequence.

    >>> from nnjax.models import Decoder
    >>> model = Decoder.llama(vocab=16, width=16, depth=1, heads=2, context=8)
    >>> found = score_sequences(model, model.init(jax.random.key(0)), [[1, 2, 3]], starts=[2])
    >>> found[0].log_probabilities.shape
    (1,)
    """
    model, params = merged(model, params)
    check_language_model(model)
    require_causal(model, "score a text")
    context = model.context if context is None else context
    check_int("context", context, high=model.context)
    starts = [1] * len(sequences) if starts is None else starts
    if len(starts) != len(sequences):
        raise InputError(f"There are {len(sequences)} sequences and {len(starts)} starts.")

    results, by_size = [], defaultdict(list)
    for sequence, start in zip(sequences, starts, strict=True):
        ids = np.array(check_prompt(sequence, model), np.int32)
        check_int("A start", start, high=len(ids))
        count = len(ids) - start
        results.append(TokenScores(np.zeros(count, np.float32), np.zeros(count, bool)))
        for window in _windows(ids, start, context, results[-1]):
            size = min(power_of_two(len(window.ids) - 1, _SHORTEST), context)
            by_size[size].append(window)

    done = 0
    total = sum(map(len, by_size.values()))
    with round_trip(params, backend, counts) as (boundary, params):
        backend = boundary.backend
    tokens = _CPU_TOKENS if backend.name == "cpu" else _ACCELERATOR_TOKENS
    for size, windows in by_size.items():
        rows = min(max(tokens // size, 1), power_of_two(len(windows), 1))
        windows.sort(key=lambda window: window.scored)
        for at in range(0, len(windows), rows):
            batch = windows[at : at + rows]
            _score_batch(model, params, batch, (rows, size + 1), backend, counts)
            done += len(batch)
            progress(done, total)
    return results


def log_probabilities(
    model: LanguageModel,
    params: Params,
    ids: ArrayLike,
    *,
    backend: str | Backend = "auto",
    counts: Counts | None = None,
) -> NDArray[np.float32]:
    """Score one text. For many, `score_sequences` is faster.

    Args:
        model, params, backend, counts: as in `stream`.
        ids: [time], of any length.

    Returns:
        The log-probability of each token but the first, [time - 1].

    >>> from nnjax.models import Decoder
    >>> model = Decoder.llama(vocab=16, width=16, depth=1, heads=2, context=8)
    >>> log_probabilities(model, model.init(jax.random.key(0)), [1, 2, 3]).shape
    (2,)
    """
    [scores] = score_sequences(model, params, [ids], backend=backend, counts=counts)
    return scores.log_probabilities


def _windows(
    ids: NDArray[np.int32], first: int, context: int, scores: TokenScores
) -> Iterator[_Window]:
    done = first  # the next token to score
    start = max(min(done - 1 - context // 2, len(ids) - 1 - context), 0)
    while done < len(ids):
        end = min(start + context + 1, len(ids))
        yield _Window(ids[start:end], end - done, scores, done - first)
        done, start = end, end - 1 - context // 2


def _score_batch(
    model: LanguageModel,
    params: Params,
    windows: list[_Window],
    shape: tuple[int, int],
    backend: Backend,
    counts: Counts | None,
) -> None:
    tokens, lengths = np.zeros(shape, np.int32), np.zeros(shape[0], np.int32)
    for row, window in enumerate(windows):
        tokens[row, : len(window.ids)] = window.ids
        lengths[row] = len(window.ids)
    few = max(window.scored for window in windows) <= _FEW_LABELS
    labels = min(_FEW_LABELS, shape[1] - 1) if few else shape[1] - 1
    with round_trip(params, backend, counts) as (boundary, params):
        fetched = boundary.fetch(
            _last_tokens(model, labels, params, *boundary.put((tokens, lengths)))
        )
    for row, window in enumerate(windows):
        for whole, found in zip(window.scores, fetched.value, strict=True):
            whole[window.at : window.at + window.scored] = found[row, -window.scored :]


@partial(jax.jit, static_argnums=(0, 1))
def _last_tokens(
    model: LanguageModel, count: int, params: Params, tokens: jax.Array, lengths: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The scores of each row's last `count` tokens. No other position needs its logits."""
    rows = jnp.arange(len(tokens))[:, None]
    places = jnp.maximum(lengths[:, None] - count + jnp.arange(count), 1)
    features = features_of(model, params, tokens[:, :-1])[rows, places - 1]

    def score(features: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = logits_of(model, params, features).astype(jnp.float32)
        own = jnp.take_along_axis(logits, labels[..., None], axis=2)[..., 0]
        return -ops.cross_entropy(logits, labels), own == logits.max(axis=2)

    chunk = positions_at_once(len(tokens), model.vocab)
    return by_positions(score, chunk, features, tokens[rows, places])
