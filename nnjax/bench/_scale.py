"""Whole commands at a usual size and at ten times that, to see how time and memory grow."""

import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from nnjax.bench._processes import Process, run_module
from nnjax.bench.plan import BenchPlan
from nnjax.bench.row_format import Row
from nnjax.data import token_cache
from nnjax.runtime import Backend

_CORPUS_CHARACTERS = 10**7
_BATCH = 16
_PROMPT_CHARACTERS = 1000


def train(path: Path, backend: str, *flags: object, cache: dict[str, str] | None = None) -> Process:
    """`nnjax train`, which must tokenize its text unless `cache` names a folder of tokens."""
    out = ("--out", path.with_name("run"), "--overwrite", "--backend", backend, "--json")
    with tempfile.TemporaryDirectory() as tokens:
        variables = {token_cache.VARIABLE: tokens} | (cache or {})
        return run_module("nnjax", ("train", path, *out, *flags), variables)


def training(text: str, backend: str) -> Iterator[list[Row]]:
    """The quick preset, with the corpus and then with the batch enlarged."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "text.txt")

        def sized(characters: int, batch: int) -> Process:
            path.write_bytes(_repeated(text, characters).encode())
            return train(path, backend, "--batch", batch)

        yield _pair(backend, _CORPUS_CHARACTERS, "characters", lambda n: sized(n, _BATCH))
        yield _pair(backend, _BATCH, "rows", lambda n: sized(_CORPUS_CHARACTERS // 10, n))


def prompting(plan: BenchPlan, backend: Backend, text: str) -> list[Row]:
    """`nnjax generate` to its first token."""

    def generate(characters: int) -> Process:
        flags = (f"--prompt={_repeated(text, characters)}", "--max-tokens=1", "--json")
        command = ("generate", "--model", plan.model, *flags, "--backend", backend.name)
        return run_module("nnjax", command)

    return _pair(backend.name, _PROMPT_CHARACTERS, "characters", generate)


def _pair(backend: str, usual: int, unit: str, run: Callable[[int], Process]) -> list[Row]:
    small, large = run(usual), run(10 * usual)
    rows = []
    for size, done in ((usual, small), (10 * usual, large)):
        for name, value, own_unit, growth in (
            ("time", done.seconds, "s", done.seconds / small.seconds),
            ("peak memory", done.peak_bytes / 1e6, "MB", done.peak_bytes / small.peak_bytes),
        ):
            row = Row("scale", f"{name}, {size:,} {unit}", backend, "ok", value, own_unit)
            if done is large:
                row.note = f"{growth:.1f} times that of the smaller"
            rows.append(row)
    return rows


def _repeated(text: str, characters: int) -> str:
    return (text * math.ceil(characters / len(text)))[:characters]
