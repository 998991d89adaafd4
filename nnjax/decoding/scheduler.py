"""Which rows are prefilled and which are decoded, for one caller or for a server's many."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import jax
import numpy as np

from nnjax._arrays import shared_start
from nnjax.decoding.engine import GUESSES, Engine, Guidance, Resident
from nnjax.decoding.job import Job, Piece, Scored, check_finite
from nnjax.decoding.programs import END_IDS, NO_TOKEN, Scores, Sizes, blank_rows, expiries
from nnjax.errors import NnjaxError
from nnjax.layers.cache import keys_and_values
from nnjax.ops.cached_attention import RING_SLACK

News = list[tuple[Job, Piece | Exception]]
_LONG_CHUNK_FROM = 256  # tokens
_LONGEST_GUIDED_RUN = 8


@dataclass(frozen=True)
class Policy:
    """The shapes of the work. Each is a program to compile, and a step takes the least that fits.

    With `chunked`, rows are prefilled one at a time, and no more than the largest chunk between two
    decode steps. Without it all rows are prefilled together, to their ends.
    """

    batches: tuple[int, ...]  # of rows, in a decode step
    chunks: tuple[int, ...]  # of tokens, in a prefill
    chunked: bool = False


class Speculator(Protocol):
    """Guesses at the next tokens. See `speculation.py`."""

    def admit(self, job: Job) -> None: ...
    def guess(self, jobs: Sequence[Job], run: int) -> tuple[dict[int, list[int]], int]: ...
    def settle(self, tokens: float, *, guessed: bool) -> None: ...


class Scheduler:
    """Jobs in the rows of an engine. A row that is left keeps its tokens for a later job."""

    def __init__(
        self, resident: Resident, sizes: Sizes, policy: Policy, speculator: Speculator | None = None
    ) -> None:
        self.engine = Engine(resident, sizes)
        self.policy = policy
        self.speculator = speculator
        self.jobs: dict[int, Job] = {}  # by row; the one that was prefilled longest ago is first
        self.kept: list[list[int]] = [[] for _ in range(sizes.rows)]  # of each row that was left
        self._unfinished: set[int] = set()  # the rows that the device would go on with
        self._reached = [0] * sizes.rows  # the furthest that each row may have been written
        self._expiries = expiries(self.engine.state.cache)

    @property
    def sizes(self) -> Sizes:
        return self.engine.sizes

    def reusable(self, row: int, window: Sequence[int]) -> int:
        """How many tokens of a window an idle row has in its cache."""
        shared = shared_start(self.kept[row], window[:-1])
        if any((len(self.kept[row]) > n) != (len(window) > n) for n in self._expiries):
            return 0
        if not self.engine.resident.model.rewinds:
            return shared if shared == len(self.kept[row]) else 0
        # A ring that has come round has forgotten what an early token saw.
        rings = (stack.capacity for stack in keys_and_values(self.engine.state.cache))
        reached = min(self._reached[row], self.sizes.capacity)
        return 0 if reached > max(min(rings, default=reached), shared + RING_SLACK) else shared

    def admit(self, jobs: Mapping[int, Job], *, reuse: bool = True) -> None:
        """Start jobs in these idle rows, with one upload."""
        for row, job in jobs.items():
            reuses = reuse and not job.request.scores_prompt
            job.row, job.cached = row, self.reusable(row, job.window) if reuses else 0
            if not job.cached:
                self._reached[row] = 0
            if self.speculator:
                self.speculator.admit(job)
        self.jobs |= jobs
        self._upload(jobs)

    def release(self, job: Job) -> None:
        """Free a job's row, whether or not it has finished."""
        del self.jobs[job.row]
        is_whole = job.checked and not self._expires_between(job.cached, len(job.window))
        self.kept[job.row] = job.window[: job.cached] if is_whole else []
        if not job.checked:
            self.engine.wipe(job.row)

    def grow(self, capacity: int) -> None:
        """Only a cache that rewinds is known to keep its tokens in order from its first slot."""
        resident = self.engine.resident
        sizes = replace(self.sizes, capacity=capacity)
        self.engine = Engine(resident, sizes, self.engine if resident.model.rewinds else None)
        self._unfinished = set()
        if not self.engine.took_over:
            self.kept = [[] for _ in self.kept]
            for job in self.jobs.values():
                job.cached = 0
        for row, job in self.jobs.items():
            self._upload({row: job})

    def compile(self, behind: Collection[int]) -> None:
        """The programs for rows that are this far behind."""
        prefills = {
            (self._prefill_batch, size, False) for each in behind for size in self._chunks(each)
        }
        self.engine.compile(sorted(prefills), self._decodes)

    def rehearse(self) -> None:
        """Compile every program, and run it on blank rows, since a first run is slow too."""
        engine, chunks = self.engine, self.policy.chunks
        prefills = [(self._prefill_batch, size, False) for size in chunks]
        prefills += [(self._prefill_batch, chunks[-1], True)] if self.sizes.alternatives else []
        engine.compile(prefills, self._decodes)
        engine.admit([0], blank_rows(1, self.sizes))
        for shape in prefills:
            engine.prefill([], (), *shape)
        for batch, guessed in self._decodes:
            engine.decode([0], (), batch, 1, Guidance({0: []} if guessed else {}))
        engine.wipe(0)
        engine.read()

    def step(self, run: int, paused: Collection[Job] = ()) -> News:
        """Draw up to `run` tokens for each job that can, and wait once. What ends is released."""
        with jax.transfer_guard("disallow"):
            news: News = []
            if self.policy.chunked and any(job.behind for job in self.jobs.values()):
                news, run = self._prefill_some(), 1
            jobs = [job for job in self.jobs.values() if job not in paused]
            if self.policy.chunked:
                jobs = [job for job in jobs if not job.behind]
            return news + (self._decode(jobs, run) if jobs else [])

    @property
    def _prefill_batch(self) -> int:
        """The batch of a prefill, and of a step that checks guesses."""
        return 1 if self.policy.chunked else self.sizes.rows

    @property
    def _decodes(self) -> list[tuple[int, bool]]:
        """The batch of each kind of decode step, and whether it takes guesses."""
        guided = self.policy.chunked or any(job.guide for job in self.jobs.values())
        checks = self.speculator or (guided and self.engine.resident.model.rewinds)
        checking = [(self._prefill_batch, True)] if checks else []
        return [(batch, False) for batch in self.policy.batches] + checking

    def _chunks(self, behind: int) -> list[int]:
        """The sizes in which so many tokens are prefilled."""
        *smaller, largest = self.policy.chunks
        sizes = []
        while behind > 0:
            fitting = (size for size in smaller if size >= behind)
            is_long = self.policy.chunked or behind > _LONG_CHUNK_FROM or not smaller
            sizes.append(next(fitting, largest if is_long else smaller[-1]))
            behind -= sizes[-1]
        return sizes

    def _prefill_some(self) -> News:
        """Chunked prefill goes round the prompts, so a short one does not wait for a long one."""
        news: News = []
        budget = largest = self.policy.chunks[-1]
        for job in [job for job in self.jobs.values() if job.behind]:
            scored = job.request.scores_prompt and not job.drawn
            size = largest if scored else self._chunks(job.behind)[0]
            if (budget := budget - size) < 0:
                break
            scores = self.engine.prefill([job.row], (), 1, size, scored)
            count = min(size, job.behind)
            job.cached, job.checked = job.cached + count, False
            self._reached[job.row] = max(self._reached[job.row], job.cached)
            self.jobs[job.row] = self.jobs.pop(job.row)
            if scores is not None:
                news += self._take_prompt_scores(job, self.engine.read(scores), count)
        if all(job.behind for job in self.jobs.values()):
            self.engine.wait()  # or a whole prompt would queue on the device, before any newcomer
        return news

    def _take_prompt_scores(self, job: Job, scores: Scores, count: int) -> News:
        try:
            check_finite(scores.ids[0].tolist())
        except NnjaxError as error:
            self.release(job)
            return [(job, error)]
        job.prompt_scores += _scored(scores, 0, slice(count), job.request.alternatives or 0)
        job.checked = True
        if job.behind or job.request.max_tokens:
            return []
        self.release(job)
        return [(job, Piece(reason="length"))]

    def _decode(self, jobs: list[Job], run: int) -> News:
        guidance = Guidance()
        speculator = self.speculator
        if any(job.guide for job in jobs):
            guidance, run = self._constrain(jobs, run)
            speculator = None
        elif speculator and len(jobs) <= self._prefill_batch and self._can_take_back(jobs, GUESSES):
            guesses, run = speculator.guess(jobs, run)
            guidance = Guidance({row: ids for row, ids in guesses.items() if ids})
        self._start_run(jobs, run, guidance)

        wanted = [job.request.alternatives for job in jobs]
        # The ids always come back, and their log-probabilities and alternatives only if asked for.
        fields = 1 + any(each is not None for each in wanted) + any(wanted)
        drawn = self.engine.read(fields=fields)
        if speculator:
            tokens = np.mean([np.sum(drawn.ids[job.row] != NO_TOKEN) for job in jobs])
            speculator.settle(float(tokens), guessed=bool(guidance.guesses))
        return [(job, self._take(job, drawn, guidance)) for job in jobs]

    def _constrain(self, jobs: list[Job], run: int) -> tuple[Guidance, int]:
        """A mask depends on the token before it, and two things spare the host a visit for each.

        Tokens that a constraint forces are guesses that cannot be wrong. And a mask that has
        stopped changing, as in a JSON string, is used for a whole run, and checked afterwards.
        """
        guides = {job.row: job.guide for job in jobs if job.guide}
        steady = min(guide.steady for guide in guides.values())
        run = min(run, 4 * steady, _LONGEST_GUIDED_RUN)
        guidance = Guidance()
        if run > 1 and self._can_take_back(jobs, run):
            for row, guide in guides.items():
                guidance.masks[row] = guide.allowed[None]
                guidance.pauses[row] = guide.pauses
            return guidance, run
        may_guess = len(jobs) <= self._prefill_batch and self._can_take_back(jobs, GUESSES)
        for row, guide in guides.items():
            forced, guidance.masks[row] = guide.forced(GUESSES if may_guess else 0)
            if forced:
                guidance.guesses[row] = forced
        return guidance, 1

    def _can_take_back(self, jobs: list[Job], tokens: int) -> bool:
        lengths = [len(job.window) for job in jobs]
        fits = max(lengths) + tokens <= self.sizes.capacity
        expires = any(self._expires_between(length, length + tokens + 1) for length in lengths)
        return fits and not expires and self.engine.resident.model.rewinds

    def _expires_between(self, length: int, longer: int) -> bool:
        return any(length <= expiry < longer for expiry in self._expiries)

    def _start_run(self, jobs: list[Job], run: int, guidance: Guidance) -> None:
        """Queue all the work for a run, slides included, without waiting for any of it.

        The host forecasts the windows as if no end token came. If one does, the device skips what
        is no longer needed, and at worst the run is short.
        """
        rows = [job.row for job in jobs]
        capacity = self.sizes.capacity
        held = self._unfinished.difference(rows)
        fitting = (size for size in self.policy.batches if size >= len(jobs))
        batch = self._prefill_batch if guidance.guesses else next(fitting)

        def queue(behind: int) -> None:
            for size in self._chunks(behind):
                self.engine.prefill(rows, held, batch, size, False)
            self.engine.decode(rows, held, batch, run, guidance)

        queue(max(job.behind for job in jobs))
        fits = all(len(job.window) + run <= capacity for job in jobs)
        if fits or guidance.guesses or self.policy.chunked:
            return
        lengths = np.array([len(job.window) for job in jobs])
        strides = np.array([job.request.stride for job in jobs])
        left = np.array([min(job.request.max_tokens - job.drawn, run) for job in jobs])
        while True:
            steps = capacity + 1 - lengths[left > 0].max()
            lengths, left = lengths + steps, left - steps
            if not (over := (left > 0) & (lengths > self.sizes.context)).any():
                return
            lengths -= strides * over
            queue(lengths[over].max() - 1)

    def _take(self, job: Job, drawn: Scores, guidance: Guidance) -> Piece | Exception:
        real = drawn.ids[job.row] != NO_TOKEN
        ids = drawn.ids[job.row, real].tolist()
        alternatives = job.request.alternatives
        scores = [] if alternatives is None else _scored(drawn, job.row, real, alternatives)
        written = len(job.window) + len(ids) + GUESSES
        self._reached[job.row] = max(self._reached[job.row], written)
        try:
            check_finite(ids)
            if job.guide and job.row in guidance.pauses:
                ids = ids[: job.guide.under_one_mask(ids)]
            job.follow(ids, self.sizes.context)
            if len(job.window) - 1 in self._expiries:
                job.cached = 0
            piece = job.take(ids, scores)
        except NnjaxError as error:
            job.checked = False
            self.release(job)
            return error
        known_ends = [*job.request.end_ids][:END_IDS]
        if job.drawn >= job.request.max_tokens or (ids and ids[-1] in known_ends):
            self._unfinished.discard(job.row)
        if piece.reason:
            self.release(job)
        elif len(ids) < real.sum():  # the others were drawn under a mask that no longer held
            self._upload({job.row: job})
        return piece

    def _upload(self, jobs: Mapping[int, Job]) -> None:
        new = blank_rows(len(jobs), self.sizes)
        for n, job in enumerate(jobs.values()):
            request = job.request
            ends = [*request.end_ids][:END_IDS]
            new.tokens[n, : len(job.window)] = job.window
            new.length[n] = len(job.window)
            new.cached[n] = job.cached
            new.drawn[n] = job.drawn
            new.end_ids[n, : len(ends)] = ends
            new.bias_ids[n, : len(request.bias)] = list(request.bias)
            new.biases[n, : len(request.bias)] = list(request.bias.values())
            new.alternatives[n] = request.alternatives or 0
            for name in ("max_tokens", "seed", "stride", "presence_penalty", "frequency_penalty"):
                getattr(new, name)[n] = getattr(request, name)
            for name, value in vars(request.sampling).items():
                getattr(new.sampling, name)[n] = value
        self.engine.admit(list(jobs), new)
        self._unfinished.update(jobs)


def _scored(scores: Scores, row: int, times: Any, alternatives: int) -> list[list[Scored]]:
    ids = scores.ids[row, times, None]
    if alternatives:
        ids = np.hstack([ids, scores.alternatives[row, times, :alternatives]])
    values = scores.log_probabilities[row, times, : 1 + alternatives]
    return [
        list(zip(*pair, strict=True)) for pair in zip(ids.tolist(), values.tolist(), strict=True)
    ]
