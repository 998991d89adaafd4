"""The models that the suites measure: made up where none is downloaded, and opened for each use."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, product
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nnjax import formats
from nnjax._tree import Params, map_named, parameter_shapes
from nnjax.bench.plan import BenchPlan
from nnjax.data import BPETokenizer, ByteTokenizer
from nnjax.formats.loading import is_checkpoint
from nnjax.inference import TextSession
from nnjax.models import Decoder
from nnjax.runtime import Backend

LLAMA_1B = Decoder.llama(
    vocab=128256,
    width=2048,
    depth=16,
    heads=32,
    kv_heads=8,
    hidden=8192,
    context=8192,
    tied_head=True,
)


def open_session(
    plan: BenchPlan, backend: Backend, weight_format: str, **options: Any
) -> TextSession:
    """The plan's model, on as many threads as the peers get."""
    return TextSession(plan.model, backend, weight_format, tiles=plan.threads, **options)


@contextmanager
def for_transformers(source: str) -> Iterator[str]:
    """A name that transformers can load. A checkpoint is exported for as long as this is open."""
    if not is_checkpoint(source):
        yield source
        return
    loaded = formats.load(source)
    with tempfile.TemporaryDirectory() as folder:
        formats.export(folder, loaded.model, loaded.params)
        yield folder


def save_small_llama(folder: Path) -> None:
    """A checkpoint of half a million parameters, which are large enough for errors to show."""
    model = Decoder.llama(vocab=256, width=128, depth=2, heads=4, context=640)
    normal = np.random.default_rng(0).normal
    params = jax.tree.map(
        lambda leaf: normal(0, 0.1, leaf.shape).astype(np.float32), parameter_shapes(model)
    )
    params = map_named(lambda name, leaf: leaf + name.endswith("scale"), params)
    formats.save(folder, model, params, tokenizer=ByteTokenizer())


def export_random_1b(folder: Path) -> None:
    """`LLAMA_1B` as it would be published, with a tokenizer of its vocabulary's size."""
    pairs = islice(product(range(512), range(256)), LLAMA_1B.vocab - 256)
    tokenizer = BPETokenizer(tuple(pairs))
    formats.export(folder, LLAMA_1B, random_params(LLAMA_1B), tokenizer=tokenizer, dtype="bf16")


def random_params(model: Decoder) -> Params:
    """Weights on the host. To save memory there, all layers are views of one."""
    rng = np.random.default_rng(0)

    def draw(name: str, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        shape = leaf.shape[1:] if name.startswith("blocks/") else leaf.shape
        layer = rng.random(shape, np.float32)
        layer -= 0.5
        layer *= 0.05
        if name.endswith("scale"):
            layer += 1
        return np.broadcast_to(layer, leaf.shape)

    return map_named(draw, parameter_shapes(model))
