"""Continuous batching: between two runs of tokens, jobs join and leave the rows of one cache."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax

from nnjax.decoding.engine import Resident
from nnjax.decoding.job import Job, Piece
from nnjax.decoding.programs import Sizes
from nnjax.decoding.scheduler import Policy, Scheduler
from nnjax.decoding.speculation import speculator_for
from nnjax.inference import TextSession
from nnjax.layers.attention import refuse_functions_of_the_row
from nnjax.runtime.memory import require_room
from nnjax.serving._answers import AnswerReader, Delta
from nnjax.serving._metrics import Metrics
from nnjax.serving._prefix_cache import Exchange, choose_row
from nnjax.serving.errors import busy
from nnjax.serving.settings import MOST_ALTERNATIVES, MOST_BIASES

_log = logging.getLogger(__name__)
_PAUSE_SECONDS = 0.005
_CPU_CHUNKS, _GPU_CHUNKS = (16, 32, 64), (512,)  # tokens of prompts read between two steps


@dataclass(eq=False)
class Ticket:
    """A job in a server. `deliver` gets each delta, or else an exception, on the batcher's thread.

    No token is drawn while `paused` says so.
    """

    job: Job
    reader: AnswerReader = field(default_factory=AnswerReader)
    transcript: str = ""  # the prompt as the client knows it
    owner: str = ""  # who may reuse any part of it
    deliver: Callable[[Delta | Exception], None] = lambda news: None
    paused: Callable[[], bool] = lambda: False
    cancelled: bool = False
    created: float = field(default_factory=time.perf_counter)
    ids: list[int] = field(default_factory=list)  # of the answer


class Batcher:
    """A thread that admits tickets to a scheduler's rows, and steps it. All is compiled at once."""

    def __init__(
        self, session: TextSession, slots: int, context: int, queue: int, metrics: Metrics
    ) -> None:
        refuse_functions_of_the_row(session.model)
        self._session = session
        self._slots = slots
        self._context = context
        self.room, self._metrics = slots + queue, metrics
        self._waiting: deque[Ticket] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._start_afresh()
        metrics.waiting.set_function(lambda: len(self._waiting))
        metrics.running.set_function(lambda: len(self._running))
        self._thread = threading.Thread(target=self._serve, name="batcher", daemon=True)
        self._thread.start()

    def submit(self, tickets: Sequence[Ticket]) -> None:
        """Take all of these or none."""
        with self._changed:
            if len(self._waiting) + len(self._running) + len(tickets) > self.room:
                raise busy()
            self._waiting += tickets
            self._changed.notify()

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        """Stop after the current step."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _start_afresh(self) -> None:
        self._running: dict[Job, Ticket] = {}
        self._idle = dict.fromkeys(range(self._slots), Exchange())  # the longest idle is first
        vars(self).pop("scheduler", None)  # first, so that both caches need not fit
        resident = self._session.resident
        slots = self._slots
        context = self._context
        on_cpu = resident.backend.name == "cpu"
        # On a CPU padding costs time, so there are more shapes to choose from.
        chunks = {min(size, context) for size in (_CPU_CHUNKS if on_cpu else _GPU_CHUNKS)}
        batches = {slots, *(1 << n for n in range(slots.bit_length()) if on_cpu)}
        policy = Policy(tuple(sorted(batches)), tuple(sorted(chunks)), chunked=True)
        alternatives = min(MOST_ALTERNATIVES, resident.vocab)
        sizes = Sizes(slots, context, context, resident.vocab, MOST_BIASES, alternatives)
        _require_room(resident, sizes)
        speculator = speculator_for(self._session._draft, resident, sizes, policy)
        self.scheduler = Scheduler(resident, sizes, policy, speculator)
        self.scheduler.rehearse()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._waiting or self._running)
                if self._closed:
                    return
            try:
                self._step()
            except Exception as error:  # the cache was donated to what failed, and is gone
                _log.exception("A step failed; its requests are told so, and the rows start afresh")
                for ticket in self._running.values():
                    ticket.deliver(error)
                self._start_afresh()

    def _step(self) -> None:
        for job, ticket in list(self._running.items()):
            if ticket.cancelled:
                self.scheduler.release(job)
                self._finish(ticket)
        self._admit()
        paused = [job for job, ticket in self._running.items() if ticket.paused()]
        if paused and len(paused) == len(self._running) and not any(job.behind for job in paused):
            time.sleep(_PAUSE_SECONDS)
        for job, news in self.scheduler.step(self._session._stream_run, paused):
            self._report(self._running[job], news)

    def _admit(self) -> None:
        with self._changed:
            self._waiting = deque(ticket for ticket in self._waiting if not ticket.cancelled)
        while self._waiting and self._idle:
            with self._changed:
                ticket = self._waiting.popleft()
                self._running[ticket.job] = ticket
            job = ticket.job
            self._metrics.queued.observe(time.perf_counter() - ticket.created)
            self._metrics.tokens.labels("prompt").inc(len(job.window))
            if not (job.request.max_tokens or (job.request.scores_prompt and job.behind)):
                self._report(ticket, Piece(reason="length"))
                continue
            row, reuse = choose_row(
                self._idle, self.scheduler, job, ticket.transcript, ticket.owner
            )
            del self._idle[row]
            self.scheduler.admit({row: job}, reuse=reuse)
            self._metrics.tokens.labels("reused").inc(job.cached)

    def _report(self, ticket: Ticket, news: Piece | Exception) -> None:
        if isinstance(news, Exception):
            self._finish(ticket)
            ticket.deliver(news)
            return
        if news.ids and not ticket.ids:
            self._metrics.first_token.observe(time.perf_counter() - ticket.created)
        self._metrics.tokens.labels("completion").inc(len(news.ids))
        ticket.ids += news.ids
        delta = ticket.reader.read(news, ticket.job.prompt_scores)
        if news.reason:
            self._finish(ticket)
        ticket.deliver(delta)

    def _finish(self, ticket: Ticket) -> None:
        job = ticket.job
        del self._running[job]
        if job.row >= 0:
            answer = ticket.reader.transcript
            text = answer and ticket.transcript and ticket.transcript + answer
            ids = [*job.request.prompt, *ticket.ids] if ticket.ids else []
            self._idle[job.row] = Exchange(ids, text, ticket.owner)


def _require_room(resident: Resident, sizes: Sizes) -> None:
    model, params = resident.model, resident.params
    cache = jax.eval_shape(lambda: model.init_cache(params, sizes.rows, sizes.capacity))
    cache_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache))
    require_room(
        (resident.weight_bytes + cache_bytes) // resident.backend.model_axis,
        resident.backend,
        f"With {sizes.rows} slots of {sizes.capacity:,} tokens, the server",
        "Lower --slots or --context, or use --cache bf16 or narrower --weights.",
    )
