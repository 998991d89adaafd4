"""Learning BPE merges, beside Hugging Face's tokenizers."""

import sysconfig
from functools import partial
from pathlib import Path

from nnjax.bench._harness import Contestant, Pace, attempt, contest
from nnjax.bench.row_format import Row
from nnjax.data import BPETokenizer

_CHARACTERS, _VOCAB = 10**7, 256 + 4000


def run() -> list[Row]:
    """One row for each learner. Repeating a short text would flatter both, which count words."""
    text = _library_source()
    ours = Contestant(partial(BPETokenizer.train, text, _VOCAB), "s")
    peer = attempt(partial(_tokenizers, text.splitlines(keepends=True)), "tokenizers")
    rows = contest("bpe", "cpu", {"nnjax": ours}, {"tokenizers": peer}, Pace(3, 0))
    rows[0].note = f"{len(text.encode()) / 1e6:.1f} MB"
    return rows


def _tokenizers(lines: list[str]) -> Contestant:
    from tokenizers import ByteLevelBPETokenizer

    def learn() -> None:
        ByteLevelBPETokenizer().train_from_iterator(lines, _VOCAB, show_progress=False)

    return Contestant(learn, "s")


def _library_source() -> str:
    text = ""
    for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")):
        if "site-packages" not in path.parts and len(text) < _CHARACTERS:
            text += path.read_text("utf-8", errors="replace")
    return text[:_CHARACTERS]
