"""llama.cpp's GGUF files, in and out: a second container for the same families."""

from nnjax.formats._gguf.export import QUANTIZED, has_gguf_name, write
from nnjax.formats._gguf.header import MAGIC, package
from nnjax.formats._gguf.source import open_file

__all__ = ["MAGIC", "QUANTIZED", "has_gguf_name", "open_file", "package", "write"]
