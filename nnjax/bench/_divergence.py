"""How far narrow weights take a model from itself in float32, here and in llama.cpp."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from scipy.special import log_softmax

from nnjax.bench._harness import attempt
from nnjax.bench._models import open_session
from nnjax.bench.plan import BenchPlan
from nnjax.bench.row_format import Row, skip
from nnjax.inference import TextSession
from nnjax.runtime import Backend

_CASE = "divergence"
_PASSAGES = 16
_TOKENS = 256
Reader = tuple[Callable[[list[int]], np.ndarray], int]  # ids to their logits, and its bytes


def run(plan: BenchPlan, backend: Backend, text: str) -> list[Row]:
    """The mean KL divergence of each next token's distribution, on passages from all the text."""
    exact = open_session(plan, backend, "f32")
    length = min(_TOKENS, exact.model.context)
    starts = range(0, len(text), max(len(text) // _PASSAGES, 8 * length))[:_PASSAGES]
    passages = [exact.tokenizer.encode(text[n : n + 8 * length])[:length] for n in starts]
    readers: dict[str, Reader] = {}
    rows = []
    with ExitStack() as stack:
        for name in (name for name in plan.weight_formats if name != "f32"):
            readers[f"nnjax {name}"] = _ours(open_session(plan, backend, name))
            found = attempt(partial(_theirs, plan, name, stack), "llama_cpp", "gguf")
            if isinstance(found, str):
                rows.append(skip(_CASE, f"llama.cpp for {name}", "cpu", found, peer=True))
            else:
                readers |= found
        sums = dict.fromkeys(readers, 0.0)
        standard, _ = _ours(exact)
        for ids in passages:
            wanted = log_softmax(np.asarray(standard(ids), np.float64), axis=1)
            for name, (read, _) in readers.items():
                found = log_softmax(np.asarray(read(ids), np.float64), axis=1)
                sums[name] += float(np.sum(np.exp(wanted) * (wanted - found)))
    count = sum(map(len, passages))
    for name, (_, size) in readers.items():
        note = f"{size / 1e6:.1f} MB; over {count:,} tokens"
        row = Row(_CASE, name, backend.name, peer=name.startswith("llama"), note=note)
        rows.append(replace(row, value=1e3 * sums[name] / count, unit="millinats"))
    return rows or [skip(_CASE, "nnjax", backend.name, "it needs narrow weights")]


def _ours(session: TextSession) -> Reader:
    resident = session.resident
    apply = jax.jit(resident.model.model.apply)

    def read(ids: list[int]) -> np.ndarray:
        with session.backend.as_target():
            return np.asarray(apply(resident.params, np.array([ids], np.int32))[0])

    return read, resident.weight_bytes


def _theirs(plan: BenchPlan, weight_format: str, stack: ExitStack) -> dict[str, Reader]:
    from nnjax.bench._llama_cpp import Peer, gguf_files

    files = stack.enter_context(gguf_files(plan.model, weight_format, "cpu"))
    found: dict[str, Reader] = {}
    for name, path in files.items():
        peer = Peer(path, capacity=_TOKENS, threads=plan.threads, flash=False)
        found[f"llama.cpp {name}"] = stack.enter_context(closing(peer)).logits, path.stat().st_size
    return found
