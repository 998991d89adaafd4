"""llama.cpp's names for the ways in which a byte-pair tokenizer cuts a text into words."""

from typing import Any

from nnjax.formats import word_patterns

Json = dict[str, Any]
# The kinds of token.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}

_DIGITS = {"type": "Digits", "individual_digits": True}
_AS_GPT2 = BYTE_LEVEL | {"use_regex": True}


def _by(pattern: str) -> list[Json]:
    words = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    return [words | {"invert": False}, BYTE_LEVEL | {"use_regex": False}]


# Names, of which export writes the first; the steps; and whether a whole word skips the merges.
PRE_TOKENIZERS: list[tuple[tuple[str, ...], list[Json], bool]] = [
    (("gpt-2", "olmo", "mpt", "phi-2"), [_AS_GPT2], False),
    (("smollm", "starcoder", "refact", "command-r"), [_DIGITS, _AS_GPT2], False),
    (("qwen2", "deepseek-r1-qwen", "stablelm2"), _by(word_patterns.QWEN), False),
    (("llama-bpe", "llama3", "llama-v3"), _by(word_patterns.LLAMA3), True),
    (("dbrx", "smaug-bpe"), _by(word_patterns.LLAMA3), False),
    (("tekken", "pixtral"), _by(word_patterns.TEKKEN), True),
    (("gpt-4o",), _by(word_patterns.GPT4O), False),
]
