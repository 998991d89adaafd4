"""Generation for one caller: a row for each prompt, in a cache that lasts from call to call."""

import collections.abc
import threading
from collections.abc import Collection, Sequence
from functools import cached_property

import jax
from numpy.typing import ArrayLike

from nnjax._arrays import check_ids
from nnjax._checks import check_int
from nnjax.decoding.engine import Resident
from nnjax.decoding.job import Job, Piece, Request
from nnjax.decoding.programs import LONGEST_RUN, Sizes
from nnjax.decoding.runner import Runner
from nnjax.decoding.scheduler import Policy, Scheduler
from nnjax.decoding.speculation import speculator_for
from nnjax.errors import InputError
from nnjax.layers.cache import KVCache, stacks_of
from nnjax.models import LanguageModel
from pallas_kernels.launch import power_of_two

Runs = collections.abc.Generator[list[tuple[Job, Piece]], None, None]
_CHUNKS = 64, 512  # the only lengths at which a prompt is prefilled
_SMALLEST_CACHE, _USUAL_CACHE = 256, 2048  # tokens
_USUAL_BYTES, _MOST_RESERVED_BYTES = 2**27, 2**31


class Generator:
    """A call borrows the cache. One that starts meanwhile makes its own, so calls may interleave.

    `draft` is a smaller model, or `"lookup"`, to speculate with.
    """

    def __init__(self, resident: Resident, draft: Resident | str | None = None) -> None:
        self.resident, self.draft = resident, draft
        self._lock = threading.Lock()
        self._kept: Scheduler | None = None

    def stream(self, jobs: Sequence[Job], run: int = LONGEST_RUN) -> Runs:
        """The pieces of each run of up to `run` tokens, until all the jobs are over."""
        if not (jobs := [job for job in jobs if job.request.max_tokens]):
            return
        scheduler = self._borrow(jobs)
        scheduler.admit(dict(enumerate(jobs)))
        self._compile(scheduler)
        while scheduler.jobs:
            if max(len(job.window) for job in scheduler.jobs.values()) > scheduler.sizes.capacity:
                self._grow(scheduler, 2 * scheduler.sizes.capacity)
            pieces = []
            for job, news in scheduler.step(run):
                if isinstance(news, Exception):
                    raise news
                pieces.append((job, news))
            if not scheduler.jobs:  # before the caller sees it, who need not ask for more
                self._kept = scheduler
                yield pieces
                return
            try:
                yield pieces
            except GeneratorExit:
                for job in list(scheduler.jobs.values()):
                    scheduler.release(job)
                self._kept = scheduler
                raise

    def _borrow(self, jobs: Sequence[Job]) -> Scheduler:
        with self._lock:
            scheduler = self._kept
            self._kept = None
        capacity = self._capacity(jobs)
        context = self.resident.model.context
        if scheduler and scheduler.sizes.rows == len(jobs):
            if scheduler.sizes.capacity < capacity:
                self._grow(scheduler, capacity)
            if scheduler.sizes.capacity <= 4 * capacity:
                return scheduler
        del scheduler  # first, so that both caches need not fit
        sizes = Sizes(len(jobs), capacity, context, self.resident.vocab)
        policy = Policy((len(jobs),), tuple(sorted({min(size, context) for size in _CHUNKS})))
        speculator = speculator_for(self.draft, self.resident, sizes, policy)
        return Scheduler(self.resident, sizes, policy, speculator)

    def _grow(self, scheduler: Scheduler, capacity: int) -> None:
        scheduler.grow(min(capacity, self.resident.model.context))
        sizes, policy = scheduler.sizes, scheduler.policy
        scheduler.speculator = speculator_for(self.draft, self.resident, sizes, policy)

    def _compile(self, scheduler: Scheduler) -> None:
        """For the prompts, and for any slide that may come."""
        jobs = scheduler.jobs.values()
        context = scheduler.sizes.context
        behind = [max(job.behind for job in jobs)]
        for job in jobs if scheduler.sizes.capacity == context else ():
            if len(job.window) + job.request.max_tokens > context + 1:
                behind.append(context - job.request.stride)
        scheduler.compile(set(behind))

    def _capacity(self, jobs: Sequence[Job]) -> int:
        """Room for the whole answers, since a cache that grew would have to wait for new programs.

        It is a power of two, so that few sizes are ever compiled.
        """
        prompt = max(len(job.window) for job in jobs)
        wanted = max(len(job.window) + job.request.max_tokens - 1 for job in jobs)
        if self._token_bytes is None:
            tokens = min(wanted, prompt + _SMALLEST_CACHE)
        else:
            size = 2 * self._token_bytes * len(jobs)  # rounding up may double it
            usual = min(_USUAL_CACHE, _USUAL_BYTES // size)
            tokens = max(min(wanted, _MOST_RESERVED_BYTES // size), prompt + 1, usual)
        return min(power_of_two(tokens, _SMALLEST_CACHE), self.resident.model.context)

    @cached_property
    def _token_bytes(self) -> int | None:
        """What a token takes of the cache; None if a step may read all of it, filled or not."""
        model, params = self.resident.model, self.resident.params
        stacks = stacks_of(jax.eval_shape(lambda: model.init_cache(params, 1, 1)))
        nodes = jax.tree.leaves(stacks, is_leaf=lambda node: isinstance(node, KVCache))
        if not (nodes and all(isinstance(node, KVCache) for node in nodes)):
            return None
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(nodes))


def checked_request(
    model: LanguageModel | Runner,
    prompt: ArrayLike,
    max_tokens: int,
    seed: int,
    stride: int,
    end_ids: Collection[int] = (),
) -> Request:
    """A prompt that is longer than the context loses its start."""
    check_int("max_tokens", max_tokens, low=0, high=2**31 - 1 - LONGEST_RUN)
    check_int("stride", stride, high=model.context)
    check_int("seed", seed, low=0, high=2**32 - 1)
    ends = tuple(check_ids(list(end_ids), model.vocab, "End token id").tolist())
    ids = check_prompt(prompt, model)[-model.context :]
    return Request(ids, max_tokens, seed, end_ids=ends, stride=stride)


def window_stride(context: int) -> int:
    """For a waiting reader. Dropping one token is exact, and costs a short window little."""
    return 1 if context <= _SMALLEST_CACHE else context // 4


def check_vocab(vocab: int | None, model: LanguageModel | Runner) -> int:
    """How many of the model's ids may be drawn."""
    if vocab is None:
        return model.vocab
    check_int("vocab", vocab)
    return min(vocab, model.vocab)


def check_prompt(prompt: ArrayLike, model: LanguageModel | Runner) -> list[int]:
    """The ids as a list, if there are any and the model knows them."""
    ids = check_ids(prompt, model.vocab)
    if ids.ndim != 1 or not ids.size:
        raise InputError(f"The prompt must be a list of one or more ids, got shape {ids.shape}.")
    return list(ids.tolist())
