"""Text on the host: reading files, tokenizers, and batches of token windows."""

from nnjax.data._bpe import BPETokenizer
from nnjax.data._corpus import Corpus, TokenFile, read_corpus
from nnjax.data._pretrained import PretrainedTokenizer
from nnjax.data._tokenizers import AsciiTokenizer, ByteTokenizer, CharTokenizer, Tokenizer
from nnjax.data._windows import consecutive_windows, random_windows

__all__ = [
    "AsciiTokenizer",
    "BPETokenizer",
    "ByteTokenizer",
    "CharTokenizer",
    "Corpus",
    "PretrainedTokenizer",
    "TokenFile",
    "Tokenizer",
    "consecutive_windows",
    "random_windows",
    "read_corpus",
]
