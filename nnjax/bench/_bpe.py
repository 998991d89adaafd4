"""Learning BPE merges, beside Hugging Face's tokenizers."""

import sysconfig
from collections.abc import Iterator
from pathlib import Path

from nnjax.bench._harness import Row, seconds, skip
from nnjax.data import BPETokenizer

_CHARACTERS, _VOCAB = 10**7, 256 + 4000


def run() -> Iterator[Row]:
    """One row for each learner. Repeating a short text would flatter both, which count words."""
    text = _library_source()
    ours = seconds(lambda: BPETokenizer.train(text, _VOCAB))
    note = f"{len(text.encode()) / 1e6:.1f} MB"
    yield Row("bpe", "nnjax", "cpu", value=ours, unit="s", speedup=1.0, note=note)
    try:
        from tokenizers import ByteLevelBPETokenizer
    except ImportError:
        yield skip("bpe", "tokenizers", "cpu", "tokenizers is not installed")
        return
    peer, lines = ByteLevelBPETokenizer(), text.splitlines(keepends=True)
    theirs = seconds(lambda: peer.train_from_iterator(lines, _VOCAB, show_progress=False))
    yield Row("bpe", "tokenizers", "cpu", value=theirs, unit="s", speedup=theirs / ours)


def _library_source() -> str:
    text = ""
    for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")):
        if "site-packages" not in path.parts and len(text) < _CHARACTERS:
            text += path.read_text("utf-8", errors="replace")
    return text[:_CHARACTERS]
