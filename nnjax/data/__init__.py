"""Text on the host: reading files, tokenizers, and batches of token windows."""

from nnjax.data._bpe import BPETokenizer
from nnjax.data._corpus import Corpus, TokenFile, read_corpus
from nnjax.data._tokenizers import ByteTokenizer, CharTokenizer, Tokenizer
from nnjax.data._windows import consecutive_windows, random_windows

__all__ = [
    "BPETokenizer",
    "ByteTokenizer",
    "CharTokenizer",
    "Corpus",
    "TokenFile",
    "Tokenizer",
    "consecutive_windows",
    "random_windows",
    "read_corpus",
]
