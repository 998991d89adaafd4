"""A server's batcher, without HTTP."""

import contextlib
import functools
import queue

import pytest

from nnjax.decoding import Sampling
from nnjax.decoding.job import Job, Request
from nnjax.telemetry import Counts

pytest.importorskip("fastapi")
pytest.importorskip("prometheus_client")
from nnjax.serving._batcher import Batcher, Ticket
from nnjax.serving._metrics import Metrics


def batching(session, slots, context):
    return contextlib.closing(Batcher(session, slots, context, 20, Metrics(Counts())))


def ticket(ids, count, owner="", **rules):
    """By default, a greedy one."""
    return Ticket(Job(Request(ids, count, **{"sampling": Sampling(0)} | rules)), owner=owner)


def run(batcher, tickets, watch=lambda ticket: None):
    """Each one's ids or error, and the order in which their news came."""
    inbox, errors, order = queue.Queue(), {}, []

    def deliver(n, news):
        watch(tickets[n])
        order.append(n)
        if isinstance(news, Exception):
            errors[n] = news
        if n in errors or news.reason or tickets[n].cancelled:
            inbox.put(n)

    for n, each in enumerate(tickets):
        each.deliver = functools.partial(deliver, n)
    batcher.submit(tickets)
    for _ in tickets:
        inbox.get(timeout=120)
    return [errors.get(n, each.ids) for n, each in enumerate(tickets)], order
