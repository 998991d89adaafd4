"""Decoding a model of Llama 3.2 1B's shape, as a share of the memory's bandwidth."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.bench._harness import Contestant, Pace, contest
from nnjax.bench._models import LLAMA_1B, random_params
from nnjax.bench.plan import BenchPlan
from nnjax.bench.row_format import Row
from nnjax.data import WordTokenizer
from nnjax.inference import TextSession
from nnjax.planning.cards import card_of
from nnjax.runtime import Backend

READS = "memory reads"
_READ_BYTES = 2**30
_DEVICE_READS = 20  # to a wait


def run(plan: BenchPlan, backend: Backend, text: str, weight_format: str) -> list[Row]:
    """The weights are random, which the speed does not depend on. Only they count as read."""
    tokenizer = WordTokenizer(("<unk>", *map(str, range(1, LLAMA_1B.vocab))))
    source = LLAMA_1B, random_params(LLAMA_1B), tokenizer
    session = TextSession(source, backend, weight_format, tiles=plan.threads)
    tokens = 16 if backend.name == "cpu" else 256
    call = partial(session.complete, [1, 2, 3], max_tokens=tokens, temperature=0, end_ids=())
    ours = {f"nnjax {session.implementation}": Contestant(call, "tokens/s", tokens)}
    with ThreadPoolExecutor(plan.threads) as pool:
        peers = {READS: memory_reads(backend, pool, plan.threads)}
        row, reads = contest(f"bandwidth {weight_format}", backend.name, ours, peers, Pace())

    card = card_of(backend.devices[0].device_kind)
    bandwidth = card.bandwidth if card else 1e9 * (reads.value or 0)
    if row.value and bandwidth:
        row.share = row.value * session.resident.weight_bytes / bandwidth
        row.note = f"of {bandwidth / 1e9:,.0f} GB/s, {'as published' if card else 'as measured'}"
    row.model = reads.model = "Llama 3.2 1B's shape"
    return [row, reads]


def memory_reads(backend: Backend, pool: ThreadPoolExecutor, threads: int) -> Contestant:
    """Plain passes over an array that is far larger than any cache."""
    if backend.name == "cpu":
        parts = np.array_split(np.ones(_READ_BYTES // 8, np.int64), threads)
        return Contestant(lambda: [*pool.map(np.max, parts)], "GB/s", _READ_BYTES / 1e9)
    array = jnp.ones(_READ_BYTES // 4, device=backend.replicated)
    largest = jax.jit(jnp.max)
    return Contestant(
        lambda: jax.block_until_ready([largest(array) for _ in range(_DEVICE_READS)]),
        "GB/s",
        _DEVICE_READS * _READ_BYTES / 1e9,
    )
