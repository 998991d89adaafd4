"""The scheduler, step by step, without HTTP."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

import nnjax
from nnjax.data import CharTokenizer
from nnjax.decoding import Sampling
from nnjax.decoding.engine import Engine
from nnjax.decoding.programs import from_words
from nnjax.decoding.scheduler import Scheduler
from nnjax.errors import NonFiniteError
from tests import oracles
from tests.helpers import LLAMA, lively_params, need_compiler, random_tokens
from tests.serving import batchers

MODEL, TOKENIZER = replace(LLAMA, depth=1, context=256), CharTokenizer("abcdefghijklmnopq")
PARAMS, POISON = lively_params(MODEL), 16
PARAMS["tokens"]["embedding"][POISON] = np.nan


@functools.cache
def open_session(implementation):
    backend = "cpu" if implementation == "native" and need_compiler() else "auto"
    return nnjax.TextSession((MODEL, PARAMS, TOKENIZER), backend, implementation=implementation)


@pytest.fixture(params=["xla", "native"])
def batcher(request):
    with batchers.batching(open_session(request.param), 4, 256) as batcher:
        yield batcher


def prompt(length, seed=0):
    return random_tokens(length, vocab=POISON, seed=seed).tolist()


def run(batcher, *requests, penalty=1, **options):
    """Greedy jobs of (prompt, count)."""
    rules = {"sampling": Sampling(0, repetition_penalty=penalty), "bias": {POISON: -1e9}}
    return batchers.run(batcher, [batchers.ticket(*each, **rules) for each in requests], **options)


def expected(ids, count):
    params = PARAMS | {"head": {"kernel": PARAMS["head"]["kernel"][:, :POISON]}}
    params["tokens"] = {"embedding": PARAMS["tokens"]["embedding"][:POISON]}
    return oracles.greedy(replace(MODEL, vocab=POISON), params, ids, count)


def test_jobs_that_join_and_leave_get_what_each_gets_alone_also_past_the_context(batcher):
    sizes = [(1, 3), (130, 9), (65, 1), (254, 6), (2, 12), (66, 4), (256, 2)]
    requests = [(prompt(length, seed=length), count) for length, count in sizes]
    assert run(batcher, *requests)[0] == [expected(*request) for request in requests]


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt(batcher):
    _, order = run(batcher, (prompt(1), 9), (prompt(250, 1), 1), (prompt(9, 2), 1))
    assert order.index(2) < order.index(1)
    assert order[: order.index(1)].count(0) >= 4  # a token after each of the four chunks


def test_a_paused_job_stays_as_it_is_while_the_others_fill_a_batch(batcher):
    requests = [(prompt(3, seed), 80 - 10 * seed) for seed in range(4)]
    tickets = [batchers.ticket(*each, bias={POISON: -1e9}) for each in requests]
    tickets[0].paused = lambda: tickets[0].ids and len(tickets[1].ids) < 70
    found, order = batchers.run(batcher, tickets)
    assert found == [expected(*request) for request in requests]
    assert order[-1] == 0


def test_past_the_context_a_penalised_job_is_what_a_session_draws(batcher):
    options = {"max_tokens": 300, "temperature": 0, "repetition_penalty": 1.5}
    healthy = PARAMS | {"head": {"kernel": PARAMS["head"]["kernel"][:, :POISON]}}
    healthy["tokens"] = {"embedding": PARAMS["tokens"]["embedding"][:POISON]}
    alone = nnjax.decoding.generate(replace(MODEL, vocab=POISON), healthy, [1], **options)
    assert run(batcher, ([1], 300), penalty=1.5)[0] == [alone]


def test_a_job_is_not_penalised_for_the_tokens_of_its_slots_last_job(batcher):
    requests = [([token], 6) for token in range(4)]
    fresh, _ = run(batcher, *requests, penalty=50)
    run(batcher, *[(list(range(POISON)), 1)] * 4)
    assert run(batcher, *requests, penalty=50)[0] == fresh


def test_a_cancelled_job_leaves_before_its_next_run(batcher):
    left = []

    def leave(ticket):
        if ticket.job.request.max_tokens > 100:
            ticket.cancelled = True
            left.append(ticket.job)

    run(batcher, (prompt(3), 200), (prompt(3), 20), watch=leave)
    assert [job.drawn for job in left] == [1]


def test_a_job_that_meets_nan_fails_alone_and_leaves_its_slot_clean(batcher):
    good, bad = (prompt(5), 8), ([*prompt(30), POISON, 1], 8)
    (before, *failures), _ = run(batcher, good, bad, bad)
    assert all(isinstance(failure, NonFiniteError) for failure in failures)
    assert [before, *run(batcher, *[good] * 4)[0]] == [expected(*good)] * 5


def test_after_a_failed_step_its_jobs_are_told_and_the_next_are_served(batcher, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "_decode", lambda *_: 1 / 0)
        assert isinstance(run(batcher, (prompt(5), 3))[0][0], ZeroDivisionError)
    assert run(batcher, (prompt(5), 3))[0] == [expected(prompt(5), 3)]


@pytest.fixture
def prefilled(monkeypatch):
    """The ids that have gone through the model as prompts."""
    ids, real = [], Engine.prefill

    def noting(engine, rows, *others):
        with jax.transfer_guard("allow"):
            before = from_words(np.array(engine.state.rows), engine.sizes).cached
            real(engine, rows, *others)
            after = from_words(np.array(engine.state.rows), engine.sizes)
            ids.extend(
                x for n in rows for x in after.tokens[n, before[n] : after.cached[n]].tolist()
            )

    monkeypatch.setattr(Engine, "prefill", noting)
    return ids


def test_a_chat_reads_only_its_new_turn_even_after_a_stranger(batcher, prefilled):
    (reply,), _ = run(batcher, (prompt(100), 5))
    run(batcher, ([*prompt(100)[:4], *prompt(20, 1)], 2))
    prefilled.clear()
    turn = [*prompt(100), *reply, 1, 2, 3]
    assert run(batcher, (turn, 4))[0] == [expected(turn, 4)]
    assert prefilled == [reply[-1], 1, 2]


@pytest.mark.parametrize("right", [10, 99, 100])
def test_a_guess_at_anothers_prompt_costs_the_same_however_much_is_right(batcher, prefilled, right):
    run(batcher, (prompt(100), 5))
    prefilled.clear()
    guess = [*prompt(100)[:right], *prompt(100 - right, 1)]
    run(batcher, (guess, 1))
    assert prefilled == guess[:-1]
