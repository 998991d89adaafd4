"""Importing this gives tiktoken a stand-in for OpenAI's vocabulary, which it would download."""

import tiktoken.registry

_RANKS = {bytes([byte]): 255 - byte for byte in range(256)} | {"é".encode(): 256}
tiktoken.registry.ENCODINGS["cl100k_base"] = tiktoken.Encoding(
    "cl100k_base", pat_str=r"(?s).+", mergeable_ranks=_RANKS, special_tokens={}
)
