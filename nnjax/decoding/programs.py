"""The device's side of generation: a window of tokens for each row, and a cache that follows it.

The cache holds all of a row's window but its last token. `prefill` restores that after a new
prompt or a slide of the window, and `decode` draws tokens while it holds. These are pure functions.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnjax import ops
from nnjax._tree import Params, Tree
from nnjax.decoding.runner import Runner
from nnjax.decoding.sampling import Sampling, choose, penalise
from nnjax.layers.cache import keys_and_values, stacks_of, with_stacks

LONGEST_RUN = 64  # decode steps between readbacks
END_IDS = 16  # that the device knows of a row; the host looks for all of them
NO_TOKEN, NOT_FINITE = -1, -2


class Rows(NamedTuple):
    """Each row's text and rules, on axis 0. All are arrays, so other values compile nothing."""

    tokens: Any  # [rows, capacity + 1], the window, filled from the left
    length: Any
    cached: Any  # how many of the tokens the cache holds
    drawn: Any
    max_tokens: Any  # an end token lowers it to `drawn`
    seed: Any
    stride: Any  # tokens that the window drops when it outgrows the context
    end_ids: Any  # [rows, END_IDS], padded with NO_TOKEN
    sampling: Any  # a `Sampling` of arrays
    presence_penalty: Any
    frequency_penalty: Any
    bias_ids: Any  # [rows, biases], padded with any id
    biases: Any  # which is then given 0
    alternatives: Any  # how many of the best tokens are wanted beside each one


class State(NamedTuple):
    rows: Any  # `to_words` of them, since each array of a call costs the host some time
    cache: Any  # without its lengths, which `rows` has


class Scores(NamedTuple):
    """Tokens, each with the best ones in its place, and the model's own log-probabilities."""

    ids: Any  # [rows, time], or NO_TOKEN, or NOT_FINITE
    log_probabilities: Any  # [rows, time, 1 + alternatives]; the token's own comes first
    alternatives: Any  # [rows, time, alternatives]


class Drawn(NamedTuple):
    """What has been drawn in a run, which may take several calls of `decode`."""

    drawn: Scores
    steps: Any


@dataclass(frozen=True)
class Sizes:
    """What the programs are compiled for."""

    rows: int
    capacity: int  # tokens of a row that the cache has room for
    context: int  # a longer window slides
    vocab: int  # ids from here on have no text
    biases: int = 0
    alternatives: int = 0
    run: int = LONGEST_RUN


def blank_rows(count: int, sizes: Sizes, xp: Any = np) -> Rows:
    """Rows with nothing to draw, in NumPy or in `jax.numpy`."""

    def zeros(*shape: int, dtype: Any = np.int32) -> Any:
        return xp.zeros((count, *shape), dtype)

    def per_row(value: float) -> Any:
        return zeros(dtype=np.float32 if isinstance(value, float) else np.int32) + value

    return Rows(
        tokens=zeros(sizes.capacity + 1),
        length=zeros(),
        cached=zeros(),
        drawn=zeros(),
        max_tokens=zeros(),
        seed=zeros(dtype=np.uint32),
        stride=zeros(),
        end_ids=zeros(END_IDS) + NO_TOKEN,
        sampling=jax.tree.map(per_row, Sampling(temperature=0)),
        presence_penalty=per_row(0.0),
        frequency_penalty=per_row(0.0),
        bias_ids=zeros(sizes.biases),
        biases=zeros(sizes.biases, dtype=np.float32),
        alternatives=zeros(),
    )


def start(model: Runner, sizes: Sizes, params: Params) -> tuple[State, Drawn]:
    """Blank rows, an empty cache, and a report of nothing."""
    cache = _shelved(model.init_cache(params, sizes.rows, sizes.capacity))
    shape = sizes.rows, sizes.run
    nothing = Scores(
        jnp.full(shape, NO_TOKEN, jnp.int32),
        jnp.zeros((*shape, 1 + sizes.alternatives), jnp.float32),
        jnp.zeros((*shape, sizes.alternatives), jnp.int32),
    )
    rows = to_words(blank_rows(sizes.rows, sizes, jnp), jnp)
    return State(rows, cache), Drawn(nothing, jnp.int32(0))


def to_words(rows: Rows, xp: Any = np) -> Any:
    """All fields side by side, as 32-bit words [rows, words]."""
    leaves = jax.tree.leaves(rows)
    return xp.hstack([x.view(np.int32).reshape(len(x), math.prod(x.shape[1:])) for x in leaves])


def from_words(words: Any, sizes: Sizes) -> Rows:
    """The inverse of `to_words`."""
    blanks, structure = jax.tree.flatten(blank_rows(1, sizes))
    ends = np.cumsum([blank.size for blank in blanks])
    leaves = [
        words[:, end - blank.size : end].view(blank.dtype).reshape(len(words), *blank.shape[1:])
        for blank, end in zip(blanks, ends, strict=True)
    ]
    return jax.tree.unflatten(structure, leaves)


def admit(rows: jax.Array, new: jax.Array) -> jax.Array:
    """Put rows in place of old ones. The first word of each says where."""
    return rows.at[new[:, 0]].set(new[:, 1:])


def take_over(state: State, smaller: Any) -> State:
    """Start the cache as a smaller one."""

    def copy(larger: jax.Array, array: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice(larger, array, (0,) * larger.ndim)

    stacks = jax.tree.map(copy, stacks_of(state.cache), stacks_of(smaller))
    return state._replace(cache=with_stacks(state.cache, stacks))


def wipe(model: Runner, sizes: Sizes, params: Params, state: State, row: jax.Array) -> State:
    """Attention gives a stale entry no weight, but a NaN there would still reach its result."""
    empty = stacks_of(model.init_cache(params, 1, sizes.capacity))
    stacks = jax.tree.map(lambda x, new: x.at[:, row].set(new[:, 0]), stacks_of(state.cache), empty)
    return state._replace(cache=with_stacks(state.cache, stacks))


def prefill(
    model: Runner,
    sizes: Sizes,
    size: int,
    scored: bool,
    params: Params,
    state: State,
    selected: jax.Array,
) -> tuple[State, Scores | None]:
    """Cache up to `size` more tokens of each selected row.

    `selected` [batch] lists rows, padded with -1; if it is as long as the cache, each is in its own
    place. If `scored`, it also scores the token that follows each one read.
    """
    rows = from_words(_take(state.rows, selected), sizes)
    places = rows.cached[:, None] + jnp.arange(size, dtype=jnp.int32)
    real = (places < rows.length[:, None] - 1) & (selected >= 0)[:, None]
    if not scored:
        real &= _unfinished(rows)[:, None]
    chunk = jnp.take_along_axis(rows.tokens, places, axis=1, mode="clip")
    logits, cache = model.step(params, chunk, real, _in_use(state.cache, rows, selected))
    scores = None
    if scored:
        following = jnp.take_along_axis(rows.tokens, places + 1, axis=1, mode="clip")
        scores = _score(model, logits.astype(jnp.float32), following, real, rows, sizes)
    rows = rows._replace(cached=rows.cached + real.sum(axis=1, dtype=jnp.int32))
    return State(_put(state.rows, to_words(rows, jnp), selected), _shelved(cache)), scores


def decode(
    model: Runner,
    sizes: Sizes,
    params: Params,
    state: State,
    report: Drawn,
    selected: jax.Array,
    steps: Any,
    allowed: Any,
    pauses: Any,
    guesses: jax.Array | None = None,
) -> tuple[State, Drawn]:
    """Draw a token for each selected row, again and again, until the run has `steps`.

    It stops sooner if the rows have all finished, if one of them outgrows the cache, or after a
    token of `pauses`. With `guesses` [batch, n] of the next tokens, padded with NO_TOKEN, one pass
    gives a token and another for each right guess. `allowed` [batch, 1 + n, vocab / 32] has a bit
    for each token that may be drawn, and `pauses` [batch, vocab / 32] is laid out alike.
    """

    def active(rows: Rows) -> jax.Array:
        return (selected >= 0) & _unfinished(rows)

    def forward(rows: Rows, cache: Any, more: jax.Array) -> tuple[jax.Array, Any]:
        last = jnp.take_along_axis(rows.tokens, rows.cached[:, None], axis=1, mode="clip")
        tokens = jnp.hstack([last, more])
        real = active(rows)[:, None] & (tokens >= 0)
        logits, cache = model.step(params, tokens.clip(0), real, _in_use(cache, rows, selected))
        return logits.astype(jnp.float32), _shelved(cache)

    def draw(rows: Rows, report: Drawn, logits: jax.Array, n: Any, going: jax.Array) -> Any:
        logits = logits[:, n]
        token = _next_token(model, rows, logits, allowed[:, n])
        new = _score(model, logits[:, None], token[:, None], going[:, None], rows, sizes)
        drawn = jax.tree.map(
            lambda run, one: jax.lax.dynamic_update_slice_in_dim(run, one, report.steps, axis=1),
            report.drawn,
            new,
        )
        rows = _append(rows, token, going, expiries(state.cache))
        return rows, Drawn(drawn, report.steps + 1), token

    def can_step(carry: Any) -> jax.Array:
        rows, _, report = carry
        ready = (rows.cached == rows.length - 1) & (rows.length <= sizes.capacity)
        return (report.steps < steps) & active(rows).any() & (ready | ~active(rows)).all()

    def step(carry: Any) -> Any:
        rows, cache, report = carry
        logits, cache = forward(rows, cache, rows.tokens[:, :0])
        rows, report, token = draw(rows, report, logits, 0, active(rows))
        word = jnp.take_along_axis(pauses, token[:, None] // 32, axis=1, mode="clip")[:, 0]
        bit = (word >> (token % 32).astype(jnp.uint32)) & 1
        pausing = jnp.any(active(rows) & (bit == 1))
        return rows, cache, report._replace(steps=jnp.where(pausing, steps, report.steps))

    def check(rows: Rows, cache: Any, report: Drawn, guesses: jax.Array) -> Any:
        logits, cache = forward(rows, cache, guesses)
        guesses = jnp.pad(guesses, ((0, 0), (0, 1)), constant_values=NO_TOKEN)

        def check_one(carry: Any) -> Any:
            n, rows, report, going = carry
            rows, report, token = draw(rows, report, logits, n, going)
            return n + 1, rows, report, going & active(rows) & (token == guesses[:, n])

        first = 0, rows, report, active(rows)
        _, rows, report, _ = jax.lax.while_loop(lambda carry: carry[3].any(), check_one, first)
        return rows, cache, report

    own = report._replace(drawn=_take(report.drawn, selected))
    carry = from_words(_take(state.rows, selected), sizes), state.cache, own
    if guesses is None:
        rows, cache, own = jax.lax.while_loop(can_step, step, carry)
    else:
        rows, cache, own = check(*carry, guesses)
    words = to_words(_slide(rows, sizes.context), jnp)
    report = own._replace(drawn=_put(report.drawn, own.drawn, selected))
    return State(_put(state.rows, words, selected), cache), report


def _next_token(model: Runner, rows: Rows, logits: jax.Array, allowed: jax.Array) -> jax.Array:
    """A row's random number depends on its seed and its count of tokens, and on nothing else."""
    sampling = jax.tree.map(lambda field: field[:, None], rows.sampling)
    each = jnp.arange(len(logits))[:, None]
    if rows.biases.size:
        logits = logits.at[each, rows.bias_ids].add(rows.biases)
    penalties = rows.presence_penalty, rows.frequency_penalty, rows.sampling.repetition_penalty - 1
    logits = jax.lax.cond(
        jnp.any(jnp.stack(penalties) != 0), _penalised, lambda _, x: x, rows, logits
    )
    bits = allowed[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1
    logits = jnp.where(bits.reshape(len(bits), -1)[:, : model.vocab] == 1, logits, -jnp.inf)

    def uniform(seed: jax.Array, drawn: jax.Array) -> jax.Array:
        return jax.random.uniform(jax.random.fold_in(jax.random.key(seed), drawn), (1,))

    return choose(logits, jax.vmap(uniform)(rows.seed, rows.drawn), sampling, model.implementation)


def _penalised(rows: Rows, logits: jax.Array) -> jax.Array:
    """With the penalties for what is in the window."""
    each = jnp.arange(len(logits))[:, None]
    places = jnp.arange(rows.tokens.shape[1])
    in_window = places < rows.length[:, None]
    in_answer = in_window & (places >= (rows.length - rows.drawn)[:, None])

    def count(among: jax.Array) -> jax.Array:
        return jnp.zeros_like(logits).at[each, rows.tokens].add(among.astype(logits.dtype))

    repeats = count(in_answer)
    logits -= rows.frequency_penalty[:, None] * repeats
    logits -= rows.presence_penalty[:, None] * (repeats > 0)
    return penalise(logits, count(in_window) > 0, rows.sampling.repetition_penalty[:, None])


def _score(
    model: Runner, logits: jax.Array, ids: jax.Array, real: jax.Array, rows: Rows, sizes: Sizes
) -> Scores:
    """Of ids [batch, time], where they are `real`, from the logits that came before them."""
    count, known = sizes.alternatives, logits[..., : sizes.vocab]
    best = none = jnp.zeros((*ids.shape, count), jnp.int32)
    if count:
        best = jax.lax.cond(
            jnp.any(rows.alternatives > 0),
            lambda: ops.top_k(known, count, implementation=model.implementation)[1],
            lambda: none,
        )
    chosen = jnp.take_along_axis(logits, jnp.dstack([ids, best]), axis=2, mode="clip")
    scores = chosen - jax.nn.logsumexp(logits, axis=2, keepdims=True)
    ids = jnp.where(jnp.isfinite(scores[..., 0]), ids, NOT_FINITE)
    return Scores(jnp.where(real, ids, NO_TOKEN), scores, best)


def expiries(cache: Any) -> set[int]:
    """The lengths past which a text must be prefilled again."""
    return {stack.expires_past for stack in keys_and_values(cache) if stack.expires_past}


def _append(rows: Rows, token: jax.Array, going: jax.Array, expiries: set[int]) -> Rows:
    """Add a token to each row that is `going`. The one before it is in the cache by now."""
    is_next = (jnp.arange(rows.tokens.shape[1]) == rows.length[:, None]) & going[:, None]
    ends = going & (token[:, None] == rows.end_ids).any(axis=1)
    cached = rows.cached + going
    for length in expiries:
        cached = jnp.where(going & (rows.length == length), 0, cached)
    return rows._replace(
        tokens=jnp.where(is_next, token[:, None], rows.tokens),
        length=rows.length + going,
        cached=cached,
        drawn=rows.drawn + going,
        max_tokens=jnp.where(ends, rows.drawn + 1, rows.max_tokens),
    )


def _slide(rows: Rows, context: int) -> Rows:
    """A window that has outgrown the context drops its start, and so must be prefilled again."""
    over = (rows.length > context) & _unfinished(rows)
    return rows._replace(
        tokens=jax.vmap(jnp.roll)(rows.tokens, -rows.stride * over),
        length=rows.length - rows.stride * over,
        cached=rows.cached * ~over,
    )


def _unfinished(rows: Rows) -> jax.Array:
    return rows.drawn < rows.max_tokens


def _take(tree: Tree, selected: jax.Array) -> Tree:
    return jax.tree.map(lambda x: x if len(x) == len(selected) else x[selected.clip(0)], tree)


def _put(whole: Tree, part: Tree, selected: jax.Array) -> Tree:
    def put(x: jax.Array, new: jax.Array) -> jax.Array:
        if len(x) == len(selected):
            return new
        return x.at[jnp.where(selected < 0, len(x), selected)].set(new, mode="drop")

    return jax.tree.map(put, whole, part)


def _in_use(cache: Any, rows: Rows, selected: jax.Array) -> Any:
    """The cache as a model reads it."""
    whole = all(x.shape[1] == len(selected) for x in jax.tree.leaves(stacks_of(cache)))
    lengths = jnp.minimum(rows.cached, cache.capacity - 1)  # a finished row may have filled it
    chosen = None if whole else selected.clip(0)
    return replace(cache, lengths=lengths, rows=chosen, text_lengths=rows.length)


def _shelved(cache: Any) -> Any:
    return replace(cache, lengths=None, rows=None, text_lengths=None)
