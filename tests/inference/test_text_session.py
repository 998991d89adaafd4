from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnjax
from nnjax import TextSession, reference
from nnjax.data import CharTokenizer
from nnjax.decoding import generator, scheduler
from nnjax.errors import CheckpointError, InputError
from nnjax.models import MLP
from tests import oracles
from tests.helpers import (
    LLAMA,
    assert_close,
    compilations,
    lively_params,
    need_compiler,
    needs_telemetry,
    random_params,
    random_tokens,
)

TOKENIZER = CharTokenizer("abcdefghijklmnopq")
SHORT, LONG = replace(LLAMA, context=12), replace(LLAMA, depth=1, context=700)
GREEDY = {"temperature": 0}


def open_session(model, backend="auto"):
    return TextSession((model, lively_params(model), TOKENIZER), backend)


def greedy(model, prompt, count):
    return oracles.greedy(model, lively_params(model), prompt, count)


@pytest.fixture
def tokens_read(monkeypatch):
    """How many tokens each call has still to put in the cache when it starts."""
    counts, admit = [], scheduler.Scheduler.admit

    def counting(self, jobs):
        admit(self, jobs)
        counts.append(sum(job.behind for job in jobs.values()))

    monkeypatch.setattr(scheduler.Scheduler, "admit", counting)
    return counts


@pytest.mark.core
def test_unequal_prompts_are_continued_alike_together_and_alone(backend):
    session = open_session(SHORT, backend)
    prompts = [random_tokens(n, seed=n).tolist() for n in (2, 9, 15)]
    together = session.complete(prompts, max_tokens=20, **GREEDY)
    assert [each.ids for each in together] == [greedy(SHORT, each, 20) for each in prompts]
    sampled = session.generate(prompts, max_tokens=20, seed=[5, 6, 7])
    assert sampled == [
        session.generate(prompt, max_tokens=20, seed=5 + n) for n, prompt in enumerate(prompts)
    ]


CALLS = st.tuples(
    st.integers(0, 14),  # how much of the last text stays
    st.lists(st.integers(0, 16), min_size=1, max_size=6),
    st.integers(0, 9),
    st.lists(st.integers(0, 16), max_size=3),
)


@settings(max_examples=25)
@given(st.lists(CALLS, min_size=2, max_size=5))
def test_no_call_depends_on_what_earlier_ones_left_in_the_cache(backend, calls):
    session, text = open_session(SHORT, backend), []
    for kept, added, count, ends in calls:
        text = text[:kept] + added
        expected = greedy(SHORT, text, count)
        last = next((n for n, token in enumerate(expected) if token in ends), None)
        result = session.complete(text, max_tokens=count, end_ids=ends, **GREEDY)
        assert result.ids == expected[: count if last is None else last + 1]
        assert result.reason == ("length" if last is None else "stop")
        assert result.text == TOKENIZER.decode(expected[:last])
        text += result.ids


@pytest.mark.parametrize("grows", [False, True])
def test_long_prompts_are_read_in_chunks_and_a_cache_may_grow(backend, monkeypatch, grows):
    if grows:
        monkeypatch.setattr(generator, "_MOST_RESERVED_BYTES", 0)
        monkeypatch.setattr(generator, "_USUAL_BYTES", 0)
    session = open_session(LONG, backend)
    for length, count in ((100, 170), (600, 3)):  # the first outgrows 256 slots as it goes
        prompt = random_tokens(length).tolist()
        result = session.complete(prompt, max_tokens=count, seed=0, log_probabilities=True)
        tokens = np.array(prompt + result.ids)
        logits = oracles.decoder(LONG, lively_params(LONG), tokens[None, :-1])[0]
        expected = -oracles.cross_entropy(logits, tokens[1:])[length - 1 :]
        assert_close(np.array(result.log_probabilities), expected, 1e-3)


def test_nothing_compiles_after_the_first_piece_even_past_the_context(backend):
    session = open_session(replace(LONG, context=650), backend)
    stream = session.stream("ab", max_tokens=700, stride=100)
    next(stream)
    with compilations() as count:
        list(stream)
        assert (count(), len(stream.result.ids)) == (0, 700)


@pytest.mark.parametrize("implementation", ["xla", "native"])
def test_a_narrow_cache_is_half_the_size_and_nearly_exact(implementation):
    need_compiler()
    model, ids, found = replace(LONG, head_dim=20), random_tokens(100).tolist(), {}
    for cache in ("f32", "bf16"):
        source = model, random_params(model), TOKENIZER
        session = TextSession(source, "cpu", implementation=implementation, cache=cache)
        result = session.complete(ids, max_tokens=9, log_probabilities=True, **GREEDY)
        found[session._generator._kept.engine.state.cache.keys.itemsize] = result.log_probabilities
    assert 1e-6 < np.abs(np.subtract(found[4], found[2])).max() < 0.03


def test_a_step_in_xla_reads_no_tile_of_the_cache_past_its_tokens():
    params, tokens = lively_params(LONG), random_tokens(2, 131)
    _, cache = jax.jit(LONG.apply)(params, tokens[:, :130], cache=LONG.init_cache(2))
    cache = replace(cache, values=cache.values.at[:, :, 256:].set(np.nan))

    def step(params):
        return LONG.apply(params, tokens[:, 130:], cache=cache)[0]

    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(jax.jit(step)(params), oracles.decoder(LONG, params, tokens)[:, 130:], 1e-3)


def test_only_the_new_part_of_a_prompt_is_read(backend, tokens_read):
    session, prompt = open_session(LONG, backend), "abc" * 20
    reply = session.generate(prompt, max_tokens=10, seed=0)
    session.generate(prompt + reply + "defg", max_tokens=1)
    session.generate(prompt[:30] + "qqq", max_tokens=1)
    assert tokens_read == [59, 4, 2]


def test_streams_may_interleave_or_be_dropped(backend):
    session, options = open_session(SHORT, backend), {"max_tokens": 150, "seed": 1}
    expected = [session.generate(prompt, **options) for prompt in ("ab", "cd")]
    next(session.stream("abq", **options))
    pairs = list(zip(session.stream("ab", **options), session.stream("cd", **options), strict=True))
    assert len(pairs) > 1
    assert list(map("".join, zip(*pairs, strict=True))) == expected


def test_a_stop_string_ends_only_its_own_row(backend):
    session, options = open_session(SHORT, backend), {"max_tokens": 30, "seed": [1, 2, 3]}
    whole = session.generate(["a", "b", "c"], **options)
    stop = whole[0][9:12]
    results = session.complete(["a", "b", "c"], stop=stop, **options)
    assert [each.text for each in results] == [text.partition(stop)[0] for text in whole]
    assert {each.reason for each in results} == {"stop", "length"}
    assert TOKENIZER.decode(results[0].ids) == results[0].text + stop
    assert "".join(session.stream("a", max_tokens=30, seed=1, stop=[stop])) == results[0].text


def test_the_penalty_covers_the_window_and_forgets_what_has_left_it(backend):
    ids, params = [3, 5], lively_params(SHORT)
    options = {"repetition_penalty": 9.0, **GREEDY}
    result = open_session(SHORT, backend).complete(ids, max_tokens=30, **options)
    for _ in range(30):
        logits = oracles.decoder(SHORT, params, np.array([ids[-12:]]))[0, -1]
        ids.append(int(reference.token_probabilities(logits, seen=ids[-12:], **options).argmax()))
    assert result.ids == ids[2:] != greedy(SHORT, ids[:2], 30)


@needs_telemetry
def test_a_second_call_moves_only_its_prompt_and_its_ids(backend, budget):
    session = open_session(LONG, backend)
    session.generate("abc", max_tokens=128)
    with budget(uploads=1, compiles=0, implicit=0, live_buffers=0, live_bytes=0, syncs=2) as seen:
        session.generate("defghi", max_tokens=128)
    assert [event.detail for event in seen.of("upload")] == ["int32[1, 732]"]  # a row and its rules
    assert [event.detail for event in seen.of("readback")] == ["int32[1, 64]"] * 2
    in_place = {program.name: runs.reused for program, runs in seen.programs.items()}
    assert in_place == {"jit(admit)": 1, "jit(prefill)": 3, "jit(decode)": 2 * 3}  # rows and cache


def test_other_prompts_and_rules_compile_nothing(backend):
    session = open_session(LONG, backend)
    session.generate("ab", max_tokens=1)
    with compilations() as count:
        for n in range(1, 41):
            rules = {"temperature": n % 3, "top_k": n % 5, "top_p": n / 40, "min_p": n / 80}
            rules |= {"repetition_penalty": n, "stride": n, "end_ids": range(n % 4)}
            list(session.stream([n % 17] * n, max_tokens=n, **rules))
        assert count() == 0


def test_the_session_keeps_its_own_weights(backend):
    params = jax.device_put(lively_params(SHORT), nnjax.runtime.select_backend(backend).devices[0])
    session = TextSession((SHORT, params, TOKENIZER), backend)
    jax.jit(lambda p: jax.tree.map(lambda x: -x, p), donate_argnums=0)(params)
    assert session.complete([1, 2], max_tokens=5, **GREEDY).ids == greedy(SHORT, [1, 2], 5)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([17], {}, "id 17"),
        ([], {}, "one or more ids"),
        (None, {}, "A prompt is a text"),
        (["a"] * 257, {}, "number of prompts"),
        (["a", "b"], {"seed": [1]}, "2 prompts and 1 seeds"),
        ("a", {"seed": -1}, "seed must be"),
        ("a", {"stop": ""}, "none empty"),
        ("a", {"stride": 13}, "stride must be"),
        ("a", {"end_ids": [17]}, "End token id 17"),
        ([{"role": "user"}], {}, "Message 1 needs"),
    ],
)
def test_a_bad_call_is_refused(prompt, options, message):
    with pytest.raises(InputError, match=message):
        open_session(SHORT).generate(prompt, **options)


def test_a_wrong_source_is_refused():
    with pytest.raises(InputError, match="Use DenseSession"):
        TextSession((MLP([1, 1], ["relu"]), {}))
    with pytest.raises(InputError, match="has 3 tokens and the model 17"):
        TextSession((SHORT, {}, CharTokenizer("abc")))
    with pytest.raises(CheckpointError, match="do not fit"):
        TextSession((SHORT, lively_params(LONG), TOKENIZER))
