"""Batches for GRPO: the model's own answers, drawn with the weights that are being trained."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from nnjax import runtime
from nnjax._checks import check_int, check_number
from nnjax._tree import Params
from nnjax.data import Tokenizer, pad, shuffled_batches
from nnjax.data.questions import Judge, Question, as_asked, judged, prompt_ids, read_question
from nnjax.data.share import own_rows
from nnjax.decoding import Sampling, sample_sequences
from nnjax.decoding.job import Job, Request
from nnjax.decoding.programs import END_IDS
from nnjax.decoding.text import answer_ends, answer_text, check_stops
from nnjax.errors import InputError, RewardError
from nnjax.models import LanguageModel
from nnjax.runtime import Backend
from nnjax.runtime.cluster import largest
from nnjax.runtime.gathering import call_gathered
from nnjax.telemetry import Counts
from nnjax.training._fit import Run


@dataclass(frozen=True)
class Rollouts:
    """Draws a group of answers to each prompt, and has a Python function reward them.

    The weights stay where they are, and a prompt is prefilled once for its whole group. Ids go up,
    ids come down to be rewarded, and the batch of `losses.reward_loss` goes up.

    Args:
        reward: `reward(answer, example)` gives a number, the higher the better. `example` is the
            record, as a dict.
        max_tokens: the longest answer.
        chat: whether a prompt that is a text is a user's message, or is to be continued.
        stop: texts before which an answer ends, as it does at an end token.
        prompt_tokens: room for the longest prompt. `batches` finds it.

    >>> import optax, nnjax
    >>> model = nnjax.models.Decoder.llama(vocab=256, width=16, depth=1, heads=2, context=16)
    >>> shout = lambda answer, example: answer.count("!")
    >>> rollouts = Rollouts(model, nnjax.data.ByteTokenizer(), shout, max_tokens=4)
    >>> batches = rollouts.batches([{"prompt": "Hi"}, {"prompt": "Oh"}], batch=2)
    >>> loss_fn, params = nnjax.losses.reward_loss(model), model.init(jax.random.key(0))
    >>> "reward" in nnjax.fit(loss_fn, params, optax.adam(0.01), batches, steps=1).history[0]
    True
    """

    model: LanguageModel
    tokenizer: Tokenizer
    reward: Judge
    _: KW_ONLY
    max_tokens: int
    group: int = 8
    temperature: float = 1.0
    chat: bool = False
    stop: Sequence[str] = ()
    seed: int = 0
    prompt_tokens: int | None = None

    def __post_init__(self) -> None:
        check_int("max_tokens", self.max_tokens, high=self.model.context - 1)
        check_int("group", self.group)
        check_int("seed", self.seed, low=0, high=2**32 - 1)
        check_number("temperature", self.temperature, at_least=0)
        check_stops(self.stop)

    def batches(self, examples: Sequence[Any], *, batch: int) -> Callable[..., Any]:
        """The `batches` for `fit`: at each step, rollouts for `batch` of the examples.

        An example is a text, or a record with a `prompt` or `messages`. Each pass shuffles them.
        """
        questions = list(map(read_question, examples))
        numbers = shuffled_batches(len(questions), batch=batch, seed=self.seed)
        longest = max(len(self._encode(question)) for question in questions)
        if longest + self.max_tokens > self.model.context:
            raise InputError(
                f"The longest prompt has {longest} tokens, and with {self.max_tokens} more does "
                f"not fit in the context of {self.model.context}. Shorten it, or lower max_tokens."
            )
        sized = replace(self, prompt_tokens=self.prompt_tokens or longest)

        def draw(step: int, run: Run) -> Any:
            chosen = [questions[n] for n in numbers(step)]
            return sized.draw(chosen, run.params, step, run.backend, run.telemetry)

        return draw

    def draw(
        self,
        questions: Sequence[Question],
        params: Params,
        step: int,
        backend: Backend,
        counts: Counts,
    ) -> dict[str, NDArray[Any]]:
        """This process's share of a batch. All processes give the same questions."""
        own = questions[own_rows(len(questions), backend.share)]
        prompts = list(map(self._encode, own))
        ends = [answer_ends(self.tokenizer, as_asked(each.prompt, self.chat)) for each in questions]
        shared_ends = set.intersection(*map(set, ends))
        drawn = self._sample(prompts, shared_ends, params, step, backend, counts)
        longest = max(self.prompt_tokens or 0, *map(len, prompts))
        shape = len(own), self.group, longest + drawn.shape[2]
        tokens, mask = np.zeros(shape, np.int32), np.zeros(shape, bool)
        rewards = np.zeros(shape[:2], np.float32)
        try:
            for n, member in np.ndindex(rewards.shape):
                text, ids = self._answer(own[n], prompts[n], drawn[n, member].tolist())
                rewards[n, member] = judged(self.reward, text, own[n])
                end = len(prompts[n]) + len(ids)
                tokens[n, member, :end] = prompts[n] + ids
                mask[n, member, len(prompts[n]) : end] = True
        except RewardError:
            largest(True, backend, counts)
            raise
        if largest(False, backend, counts):
            raise RewardError("The reward failed in another process; its output has the example.")
        return {"tokens": tokens, "mask": mask, "rewards": rewards}

    def _encode(self, question: Question) -> list[int]:
        return prompt_ids(self.tokenizer, as_asked(question.prompt, self.chat))

    def _sample(
        self,
        prompts: list[list[int]],
        ends: set[int],
        params: Params,
        step: int,
        backend: Backend,
        counts: Counts,
    ) -> NDArray[np.int32]:
        """[prompts, group, max_tokens]. What follows an end token means nothing."""
        settings = (self.max_tokens, self.group, self.temperature, self.tokenizer.vocab_size)
        sharded = not all(leaf.is_fully_replicated for leaf in jax.tree.leaves(params))
        static = self.model, settings, tuple(sorted(ends))[:END_IDS], backend, sharded
        with runtime.batch(backend, counts=counts) as boundary:
            padded = boundary.put(pad(prompts, self.prompt_tokens), split=True)
            seeds = boundary.put(np.array([self.seed, step], np.uint32))
            drawn = boundary.fetch(_sample(*static, params, *padded, seeds))
        return drawn.value[own_rows(len(drawn.value), backend.share)]

    def _answer(
        self, question: Question, prompt: list[int], drawn: list[int]
    ) -> tuple[str, list[int]]:
        """The text and the ids, cut where a session would have stopped."""
        asked = as_asked(question.prompt, self.chat)
        request = Request(prompt, self.max_tokens, end_ids=answer_ends(self.tokenizer, asked))
        job = Job(request, answer_text(self.tokenizer, asked, prompt, check_stops(self.stop)))
        job.follow(drawn, self.model.context)
        piece = job.take(drawn, [])
        return piece.text, piece.ids


@partial(jax.jit, static_argnums=range(5))
def _sample(
    model: LanguageModel,
    settings: tuple[int, int, float, int],
    end_ids: tuple[int, ...],
    backend: Backend,
    sharded: bool,
    params: Params,
    prompts: jax.Array,
    mask: jax.Array,
    seeds: jax.Array,
) -> jax.Array:
    max_tokens, group, temperature, vocab = settings

    def sample(params: Params) -> jax.Array:
        return sample_sequences(
            model,
            params,
            prompts,
            jax.random.fold_in(jax.random.key(seeds[0]), seeds[1]),
            max_tokens=max_tokens,
            group=group,
            mask=mask,
            sampling=Sampling(temperature=temperature),
            end_ids=end_ids,
            vocab=vocab,
        ).tokens

    with backend.as_target():
        tokens = call_gathered(sample, params, backend.sharded(params) if sharded else None)
    places = mask.sum(axis=1)[:, None, None] + np.arange(max_tokens)
    return jax.numpy.take_along_axis(tokens.reshape(len(prompts), group, -1), places, axis=2)
