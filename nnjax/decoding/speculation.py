"""Speculative decoding: guess the next few tokens cheaply, and check them all in one pass.

A guess is kept only where the model's own draw equals it, so the text is what it would have been.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnjax.decoding.engine import GUESSES, Resident
from nnjax.decoding.job import Job, Piece
from nnjax.decoding.programs import Sizes
from nnjax.decoding.scheduler import Policy, Scheduler

LOOKUP = "lookup"
_SHORTEST_MATCH, _LONGEST_MATCH = 2, 8  # tokens
_SHORTEST_WAIT, _LONGEST_WAIT = 2, 16  # tokens between two looks, since each stops the device
# Costs are in plain decode steps. They are fixed, so that a seed repeats the same work.
_CHECK_COST = 1 + 0.2 * GUESSES
_PREFILL_COST = 0.15  # a token
_ALLOWANCE = 0.025  # of each plain step, which may be lost on wrong guesses
_FIRST_CREDIT, _MOST_CREDIT = 2.0, 8.0


class Lookup:
    """Guesses that the window's last tokens go on as they did earlier in it.

    It keeps an account of the steps that guessing has saved, and guesses only while not in debt.
    """

    def __init__(self) -> None:
        self._credit, self._wait = _FIRST_CREDIT, _SHORTEST_WAIT

    def admit(self, job: Job) -> None:
        self._credit, self._wait = _FIRST_CREDIT, _SHORTEST_WAIT

    def guess(self, jobs: Sequence[Job], run: int) -> tuple[dict[int, list[int]], int]:
        """Guesses by row, and if there are none, how many tokens to draw before asking again."""
        if self._credit < 0:
            return {}, min(run, max(int(-self._credit / _ALLOWANCE) + 1, self._wait))
        return self._propose(jobs), min(run, self._wait)

    def settle(self, tokens: float, *, guessed: bool) -> None:
        """Account for a run that drew so many tokens a row."""
        earned = tokens - _CHECK_COST if guessed else tokens * _ALLOWANCE
        self._credit = min(self._credit + earned, _MOST_CREDIT)
        paid = guessed and earned > 0
        self._wait = _SHORTEST_WAIT if paid else min(2 * self._wait, _LONGEST_WAIT)

    def _propose(self, jobs: Sequence[Job]) -> dict[int, list[int]]:
        return {job.row: continuation(job.window) for job in jobs}


class Draft(Lookup):
    """Guesses what a smaller model draws, with the same rules and the same random numbers."""

    def __init__(self, draft: Resident, target: Resident, sizes: Sizes, policy: Policy) -> None:
        context = min(sizes.context, draft.model.context)
        own = replace(sizes, capacity=min(sizes.capacity, context), context=context, alternatives=0)
        super().__init__()
        # After guesses that were all right, it has one token to catch up on.
        chunks = tuple(sorted({1, *(min(size, own.capacity) for size in policy.chunks)}))
        batch = 1 if policy.chunked else sizes.rows
        self._scheduler = Scheduler(draft, own, Policy((batch,), chunks, policy.chunked))
        self._scheduler.rehearse()
        self._step_cost = draft.weight_bytes / target.weight_bytes

    def admit(self, job: Job) -> None:
        """It reuses no more than the job may, or its speed would tell of another's prompt."""
        super().admit(job)
        del self._scheduler.kept[job.row][job.cached :]

    def _propose(self, jobs: Sequence[Job]) -> dict[int, list[int]]:
        if any(len(job.window) + GUESSES > self._scheduler.sizes.capacity for job in jobs):
            return {}
        drafts = {}
        for job in jobs:
            rules = replace(job.request, alternatives=None, scores_prompt=False)
            draft = Job(replace(rules, prompt=job.window, max_tokens=job.drawn + GUESSES))
            draft.drawn = job.drawn
            drafts[job.row] = draft
            self._scheduler.admit({job.row: draft})
        # Reading the prompt is not charged, since no later guess would have to repeat it.
        behind = max(min(draft.behind, draft.drawn) for draft in drafts.values())
        self._credit -= self._step_cost * (GUESSES + _PREFILL_COST * behind)
        guesses: dict[int, list[int]] = {row: [] for row in drafts}
        while self._scheduler.jobs:
            for draft, piece in self._scheduler.step(GUESSES):
                guesses[draft.row] += piece.ids if isinstance(piece, Piece) else []
        return guesses


def speculator_for(
    draft: Resident | str | None, target: Resident, sizes: Sizes, policy: Policy
) -> Lookup | None:
    if isinstance(draft, Resident):
        return Draft(draft, target, sizes, policy)
    return Lookup() if draft else None


def continuation(window: list[int]) -> list[int]:
    """What followed the longest earlier match of the window's end; among equals, the latest.

    >>> continuation([1, 2, 3, 4, 5, 6, 9, 2, 7, 1, 2])
    [3, 4, 5, 6]
    """
    tokens = np.array(window)
    ends = np.arange(len(window) - 1)
    matched = 0
    while matched < min(_LONGEST_MATCH, len(window)):
        longer = ends[(ends >= matched) & (tokens[ends - matched] == tokens[-1 - matched])]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if matched < _SHORTEST_MATCH:
        return []
    return list(np.resize(tokens[ends[-1] + 1 :], GUESSES).tolist())  # a short period repeats
