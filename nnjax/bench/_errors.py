"""How far a model's sampled results are from NumPy float64, in nats."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from nnjax._conformance import decoder
from nnjax._tree import Params, map_named, parameter_shapes
from nnjax.formats.source import whole_weights
from nnjax.inference import TextSession
from nnjax.inference.resident import Source, open_model
from nnjax.models import Decoder

SAMPLED_TOKENS = 4
# Narrow weights make another model, whose distance is reported and not judged.
TOLERANCES = {"f32": 5e-2, "bf16": np.inf, "int8": np.inf, "int4": np.inf}


def of_loss(model: Any, params: Params, window: NDArray, loss: float) -> float:
    """Of the mean loss on one window of ids. `params` are on the host."""

    def block(n: int) -> Params:
        return jax.tree.map(lambda stack: stack[n], params["blocks"])

    logits = decoder.logits(model, params, block, window[None, :-1])
    return abs(loss + float(decoder.log_probabilities(logits[0], window[1:]).mean()))


def of_session(session: TextSession, source: Source, prompt: list[int], rows: int = 1) -> float:
    """Of the last of `rows` greedy continuations of one prompt."""
    options = {"max_tokens": SAMPLED_TOKENS, "temperature": 0, "end_ids": ()}
    found = session.complete([prompt] * rows, log_probabilities=True, **options)[-1]
    return of_tokens(source, prompt, found.ids, found.log_probabilities)


def of_tokens(source: Source, prompt: list[int], ids: list[int], scores: Sequence[float]) -> float:
    """Of the log-probabilities that were given to `ids` after a prompt."""
    opened = open_model(source, lambda model: isinstance(model, Decoder), "a language model")
    model = opened.model
    tokens = np.array([prompt + ids[:-1]])
    if not decoder.knows(model):  # so its own plain implementation is the standard
        params = whole_weights(model, opened.read)
        found = jax.jit(replace(model, implementation="plain").apply)(params, tokens)
        last = np.asarray(found[0, -len(ids) :])
        return float(np.abs(decoder.log_probabilities(last, ids) - scores).max())
    shapes = parameter_shapes(model)
    blocks = shapes["blocks"]
    outer = {name: tree for name, tree in shapes.items() if name != "blocks"}
    logits = decoder.logits(
        model,
        map_named(lambda name, _: np.asarray(opened.read(name, None)), outer),
        lambda n: map_named(lambda name, _: opened.read(f"blocks/{name}", n), blocks),
        tokens,
        last=len(ids),
    )
    return float(np.abs(decoder.log_probabilities(logits[0], ids) - scores).max())
