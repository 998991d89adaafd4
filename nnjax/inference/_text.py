"""Text from a language model whose weights and cache stay on a backend."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nnjax import decoding
from nnjax._checks import check_choice, check_int
from nnjax._tree import Params
from nnjax.data.chat import was_taught_to_chat
from nnjax.data.messages import Messages, check_messages
from nnjax.decoding.constraints import Vocabulary
from nnjax.decoding.engine import Resident
from nnjax.decoding.generator import Generator, check_vocab, checked_request
from nnjax.decoding.job import Job
from nnjax.decoding.programs import LONGEST_RUN
from nnjax.decoding.runner import Runner, runner_for
from nnjax.decoding.speculation import LOOKUP
from nnjax.decoding.text import (
    answer_ends,
    answer_text,
    check_stops,
    is_conversation,
)
from nnjax.errors import InputError
from nnjax.formats.source import say_if_rounded_twice
from nnjax.inference._packer import Options, Packer
from nnjax.inference._prompts import Prompt, encode_to_answer, encode_whole, is_single, seeds_for
from nnjax.inference.resident import Opened, Source, entry_on_disk, open_model, upload
from nnjax.layers.probes import Patches
from nnjax.layers.splits import leaf_splits
from nnjax.models.language import features_of, is_language_model, logits_of
from nnjax.runtime import Backend
from nnjax.runtime.memory import memory_explained
from nnjax.runtime.placement import Placement
from nnjax.telemetry import Counts

_MOST_PROMPTS = 256
_STOP_RUN = 8
_CACHE_DTYPES = {"f32": jnp.float32, "bf16": jnp.bfloat16}
_MEMORY_REMEDY = (
    "Use narrower weights (--weights), a bf16 cache (--cache), fewer or shorter prompts, or more "
    "devices (--placement model=N)."
)
_RUN_BYTES = 600_000_000  # of weights, read between a stream's readbacks: about 20 ms on a CPU
_ACCELERATOR_SPEED = 32  # times a CPU's: about a terabyte a second


@dataclass
class Completion:
    """One prompt's result. `reason` is `stop` for an end token or a stop string, else `length`.

    `ids` are all that were drawn, with those that ended it. Their `log_probabilities`, if asked
    for, are the model's own, before any sampling rule. `forgotten` counts the oldest messages of a
    conversation that did not fit in the context.
    """

    seed: int
    text: str = ""
    ids: list[int] = field(default_factory=list)
    log_probabilities: list[float] | None = None
    reason: str = "length"
    forgotten: int = 0


class Stream(Iterator[str]):
    """Pieces of text. `result` fills as they are taken."""

    def __init__(self, result: Completion, pieces: Iterator[str]) -> None:
        self.result, self._pieces = result, pieces

    def __next__(self) -> str:
        return next(self._pieces)


class TextSession:
    """A `LanguageModel` on a backend. A call uploads its prompt, and only token ids come back.

    A prompt is a text, its ids, or a conversation: a list of `{"role": ..., "content": ...}`. The
    prefix that it shares with the last call's text stays in the KV cache.

    Args:
        source: anything that `nnjax.load` opens, what that returned, or `(model, params,
            tokenizer)`.
        backend: a name such as `cuda`, or a `Backend`.
        weights: the weight format: `f32`, `bf16`, `int8` or `int4`. `auto` keeps a bfloat16 file's
            weights so on an accelerator that multiplies in it, and is otherwise `f32`. The
            attribute `weights` has the choice.
        tiles: the threads of the native kernels. Results are the same for any number.
        implementation: `native`, the CPU kernels; `xla`; or `auto`, which leaves its choice in
            `implementation` and `implementation_reason`.
        cache: the KV cache's format: `f32` or `bf16`. `auto` is `bf16` where such an accelerator
            has narrow weights.
        draft: turns on speculative decoding, which gives the same text. It is `"lookup"`, to guess
            from the prompt, or the source of a smaller model with the same tokenizer.
        keep_packed: on a CPU, keep a Hugging Face model's packed weights on disk.
        placement: `model=N` splits each layer, and the cache, over N devices.

    The methods that generate take `Sampling`'s fields, and these options.

    Other Parameters:
        max_tokens: the most to draw, 200 by default. A reply also ends when the context is full.
        seed: repeats a sample; for a list of prompts, one for all or a list. By default, random.
        stop: a string or a list of them. The text ends before the first, or at an end token.
        end_ids: the end tokens, by default the model's own and, in a conversation, the one with
            which its template ends an answer.
        stride: past the context, the tokens that the window drops at once. 1 is exact, and prefills
            the window again for every token; n does so n times less often.
        schema, regex, choices, grammar: one of them constrains the text. A JSON schema, a regular
            expression, a list of texts, or a grammar in Lark or GBNF.
        log_probabilities: whether `complete` brings those back too.
        patch: steers each step, as in `nnjax.probe`. Such a call is compiled anew, and shares no
            cache with any other.

    >>> from nnjax.data import ByteTokenizer
    >>> from nnjax.models import Decoder
    >>> model = Decoder.llama(vocab=256, width=16, depth=1, heads=2, context=8)
    >>> session = TextSession((model, model.init(jax.random.key(0)), ByteTokenizer()))
    >>> len(session.complete("To be", max_tokens=20).ids)
    20
    """

    def __init__(
        self,
        source: Source,
        backend: str | Backend = "auto",
        weights: str = "auto",
        *,
        tiles: int = 1,
        implementation: str = "auto",
        cache: str = "auto",
        draft: Source | None = None,
        keep_packed: bool = False,
        placement: str | None = None,
    ) -> None:
        options = Options(weights, tiles, implementation)
        check_choice("cache", cache, ("auto", *_CACHE_DTYPES))
        mesh = _session_mesh(placement)
        self.backend = mesh.on(backend, mesh.model)
        self.counts = Counts()

        @memory_explained(_MEMORY_REMEDY)
        def place(opened: Opened) -> tuple[Resident, Packer]:
            splits = leaf_splits(opened.model) if mesh.shards else None
            where = mesh.on(self.backend, None, splits)
            calls = partial(_every_call, runner_for(opened.model))
            stored = opened.metadata.get("dtype")
            packer = Packer(opened.model, where, options, calls, opened.file_bytes, stored)
            packer.require_room()
            if packer.weights != "f32":
                say_if_rounded_twice(opened.metadata, packer.weights)
            entry = entry_on_disk(opened, packer) if keep_packed else None
            params = upload(opened, where, self.counts, packer, entry)
            # Programs are kept only where that is known to work; see `Backend.donates`.
            keeps_programs = packer.layout and jax.__version_info__ >= (0, 10)
            programs = entry if keeps_programs and entry and os.path.isdir(entry) else None
            cache_dtype = _CACHE_DTYPES[packer.precision if cache == "auto" else cache]
            runner = replace(runner_for(packer.model), cache_dtype=cache_dtype)
            vocab = check_vocab(opened.tokenizer.vocab_size, runner)
            return Resident(runner, params, vocab, self.backend, self.counts, programs), packer

        opened = open_model(source, is_language_model, "a language model")
        guesser = _open_draft(draft, opened)
        self.model, self.tokenizer = opened.model, opened.tokenizer
        self.taught_to_chat = was_taught_to_chat(self.tokenizer, opened.metadata)
        self.resident, packer = place(opened)
        self.implementation, self.implementation_reason = packer.name, packer.reason
        self.weights = packer.weights
        drafter: Resident | str | None
        if isinstance(guesser, Opened):
            drafter, _ = place(guesser)
            drafter = replace(drafter, vocab=self.resident.vocab)
        else:
            drafter = guesser
        self._draft = drafter
        self._generator = Generator(self.resident, drafter)
        self._vocabulary = Vocabulary(self.tokenizer, self.resident.vocab)
        run_bytes = _RUN_BYTES * (1 if self.backend.name == "cpu" else _ACCELERATOR_SPEED)
        self._stream_run = min(max(run_bytes // self.resident.weight_bytes, 1), LONGEST_RUN)

    def generate(self, prompt: Prompt | Sequence[Prompt], **options: Any) -> Any:
        """The continuation of a prompt, or a list of them for a list of prompts."""
        result = self.complete(prompt, **options)
        return [each.text for each in result] if isinstance(result, list) else result.text

    def complete(self, prompt: Prompt | Sequence[Prompt], **options: Any) -> Any:
        """As `generate`, but a `Completion` for each prompt."""
        single = is_single(prompt)
        results, pieces = self._start([prompt] if single else prompt, streamed=False, **options)
        for _ in pieces:
            pass
        return results[0] if single else results

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """The continuation in pieces, which join to what `generate` gives."""
        (result,), pieces = self._start([prompt], streamed=True, **options)
        return Stream(result, pieces)

    def chat(self, messages: Messages, **options: Any) -> str:
        """The reply to a user's text, or to a conversation."""
        return str(self.complete(check_messages(messages), **options).text)

    def beam_search(self, prompt: Prompt, **options: Any) -> list[tuple[str, float]]:
        """Continuations and their scores, best first. See `decoding.beam_search`."""
        check_int("max_tokens", options.setdefault("max_tokens", 50))
        ids, _ = encode_to_answer(self.model, self.tokenizer, prompt, options["max_tokens"])
        options.setdefault("end_ids", answer_ends(self.tokenizer, prompt))
        options.setdefault("vocab", self.tokenizer.vocab_size)
        found = self._with_weights(decoding.beam_search, ids, **options)

        def text(new: list[int]) -> str:
            kept = new[:-1] if new[-1] in options["end_ids"] else new
            return answer_text(self.tokenizer, prompt, ids).add(kept, last=True)

        return [(text(new), score) for new, score in found]

    def log_probabilities(self, text: Prompt) -> NDArray[np.float32]:
        """Of each token but the first. See `decoding.log_probabilities`."""
        ids = encode_whole(self.model, self.tokenizer, text)
        return self._with_weights(decoding.log_probabilities, ids)

    def score(
        self, sequences: Sequence[Sequence[int]], **options: Any
    ) -> list[decoding.TokenScores]:
        """The scores of many lists of ids, in batches. See `decoding.score_sequences`."""
        return self._with_weights(decoding.score_sequences, sequences, **options)

    def perplexity(self, text: Prompt) -> float:
        """`exp` of the mean loss of each token but the first."""
        if not (scores := self.log_probabilities(text)).size:
            raise InputError("Perplexity needs a text of two tokens or more.")
        return math.exp(min(-scores.mean(dtype=np.float64), 709))

    def _start(
        self,
        prompts: Any,
        /,
        *,
        streamed: bool,
        max_tokens: int = 200,
        seed: int | Sequence[int] | None = None,
        stop: str | Sequence[str] | None = None,
        end_ids: Sequence[int] | None = None,
        stride: int = 1,
        log_probabilities: bool = False,
        patch: Patches | None = None,
        schema: Any = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
        grammar: str | None = None,
        **sampling: Any,
    ) -> tuple[list[Completion], Iterator[str]]:
        """Check the arguments now. The results fill as the pieces of text are taken."""
        check_int("The number of prompts", len(prompts), high=_MOST_PROMPTS)
        check_int("max_tokens", max_tokens, low=0)
        stops = check_stops(stop)
        rules = decoding.Sampling(**sampling)
        constraint = self._vocabulary.grammar(
            schema=schema, regex=regex, choices=choices, grammar=grammar
        )
        results: dict[Job, Completion] = {}
        for prompt, own_seed in zip(prompts, seeds_for(seed, len(prompts)), strict=True):
            ids, forgotten = encode_to_answer(self.model, self.tokenizer, prompt, max_tokens)
            room = self.model.context - len(ids) if is_conversation(prompt) else max_tokens
            ends = answer_ends(self.tokenizer, prompt) if end_ids is None else end_ids
            request = replace(
                checked_request(self.model, ids, min(max_tokens, room), own_seed, stride, ends),
                sampling=rules,
                grammar=constraint,
                alternatives=0 if log_probabilities else None,
            )
            if constraint:
                job = Job(request, constraint.text(stops))
            else:
                job = Job(request, answer_text(self.tokenizer, prompt, ids, stops))
            scores: list[float] | None = [] if log_probabilities else None
            results[job] = Completion(own_seed, log_probabilities=scores, forgotten=forgotten)

        run = self._stream_run if streamed else LONGEST_RUN
        if any(job.text and job.text.stops for job in results):
            # Only the host sees a stop string, and the rest of that run is wasted.
            run = min(run, max(self._stream_run, _STOP_RUN))
        generator = self._generator
        if patch:
            steered = self.resident.model.patched(patch)
            generator = Generator(replace(self.resident, model=steered, programs=None))

        def pieces() -> Iterator[str]:
            with memory_explained(_MEMORY_REMEDY):
                for job, piece in chain.from_iterable(generator.stream(list(results), run)):
                    result = results[job]
                    result.text += piece.text
                    result.ids += piece.ids
                    result.reason = piece.reason or result.reason
                    if result.log_probabilities is not None:
                        result.log_probabilities += [score for (_, score), *_ in piece.scores]
                    yield piece.text

        return list(results.values()), filter(None, pieces())

    def _with_weights(
        self, function: Callable[..., Any], ids: Sequence[Any], **options: Any
    ) -> Any:
        model, params = self.resident.model.model, self.resident.params
        return function(model, params, ids, backend=self.backend, counts=self.counts, **options)


def _session_mesh(placement: str | None) -> Placement:
    """A session has one replica of its model, so its mesh has no data axis."""
    mesh = Placement() if placement is None else Placement.parse(placement)
    if mesh.fsdp or (mesh.data or 1) > 1:
        raise InputError(
            f"A session's placement is model=N, to split each layer over N devices; got "
            f"{placement!r}. For more replicas, start more sessions."
        )
    return mesh


def _every_call(runner: Runner, params: Params) -> Any:
    """Scoring, and a cached step. A model may read its weights differently in each."""
    tokens = jnp.zeros((1, min(2, runner.context)), jnp.int32)
    scores = logits_of(runner.model, params, features_of(runner.model, params, tokens))
    cache = runner.init_cache(params, 1, tokens.shape[1])
    return scores, runner.step(params, tokens[:, :1], jnp.ones((1, 1), bool), cache)


def _open_draft(draft: Source | None, target: Opened) -> Opened | str | None:
    if draft is None:
        return None
    if not runner_for(target.model).rewinds:
        raise InputError(
            "Speculation takes wrong guesses back, and this model's cache cannot rewind. "
            "Leave draft out."
        )
    if isinstance(draft, str) and draft == LOOKUP:
        return LOOKUP
    opened = open_model(draft, is_language_model, "a language model")
    ids = range(min(target.tokenizer.vocab_size, target.model.vocab))
    sample = ids[:: len(ids) // 256 + 1]
    fits = min(opened.tokenizer.vocab_size, opened.model.vocab) >= len(ids)
    if not (fits and opened.tokenizer.decode(sample) == target.tokenizer.decode(sample)):
        raise InputError(
            f"The draft model has another tokenizer. Choose one of the same family, or {LOOKUP!r}."
        )
    return opened
