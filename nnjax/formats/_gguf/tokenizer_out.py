"""A tokenizer as a GGUF file's settings. One that llama.cpp would run otherwise is refused."""

import json
from typing import Any

from nnjax.data import ByteTokenizer, CharTokenizer, PretrainedTokenizer, Tokenizer
from nnjax.errors import InputError
from nnjax.formats._gguf import splitting
from nnjax.formats._gguf.splitting import BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED, Json

_REMEDY = "Export a folder for transformers, or call formats.export without the tokenizer."


def tokenizer_settings(tokenizer: Tokenizer | None, vocab: int) -> Json:
    """The vocabulary is filled up to the model's."""
    if tokenizer is None:
        return {"tokenizer.ggml.model": "none"}
    if isinstance(tokenizer, PretrainedTokenizer):
        own = _pretrained(tokenizer, vocab)
    elif isinstance(tokenizer, ByteTokenizer | CharTokenizer):
        own = _without_merges(tokenizer, vocab)
    else:
        raise InputError(f"llama.cpp cannot cut text as a {type(tokenizer).__name__}. {_REMEDY}")
    template = getattr(tokenizer, "chat_template", None)
    settings = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    return settings | ({"tokenizer.chat_template": template} if template else {})


def _without_merges(tokenizer: ByteTokenizer | CharTokenizer, vocab: int) -> Json:
    """RWKV's kind looks up escaped bytes, and is the only one that assumes no end token."""
    pieces = [bytes([byte]) for byte in range(256)]
    if isinstance(tokenizer, CharTokenizer):
        pieces = [letter.encode() for letter in tokenizer.alphabet]
    tokens = ["".join(f"\\x{byte:02x}" for byte in piece) for piece in pieces]
    return {"model": "rwkv"} | _filled({n: (x, NORMAL) for n, x in enumerate(tokens)}, vocab)


def _filled(known: dict[int, tuple[str, int]], vocab: int) -> Json:
    entries = [known.get(id, (f"[PAD{id}]", UNUSED)) for id in range(vocab)]
    return {"tokens": [token for token, _ in entries], "token_type": [kind for _, kind in entries]}


def _pretrained(tokenizer: PretrainedTokenizer, vocab: int) -> Json:
    definition = json.loads(tokenizer.definition)
    model = definition["model"]
    if not model.get("merges"):
        raise InputError(f"For llama.cpp, nnjax writes only tokenizers that have merges. {_REMEDY}")
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    known = {
        id: (token, BYTE if tokenizer._is_byte(id) else NORMAL)
        for token, id in model["vocab"].items()
    }
    for added in definition.get("added_tokens", ()):
        kind = CONTROL if added["special"] else USER_DEFINED
        is_unknown = added["content"] == model.get("unk_token")
        known[added["id"]] = added["content"], UNKNOWN if is_unknown else kind
    own = _filled(known, vocab)

    if model.get("byte_fallback"):
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        own["scores"] = [-float(ranks.get(token, len(merges))) for token in own["tokens"]]
        first = tokenizer.encode("a", bare=True)[0]
        own |= {"model": "llama", "add_space_prefix": own["tokens"][first].startswith("▁")}
    else:
        own |= {
            "model": "gpt2",
            "pre": _pre_tokenizer_name(definition),
            "merges": list(map(" ".join, merges)),
        }

    for role, name in splitting.ROLES.items():
        id = tokenizer.token_id(tokenizer.special.get(role, ""))
        if id is not None and id < vocab:
            own[f"{name}_token_id"] = id
    if starts := tokenizer._start_ids:
        own["bos_token_id"] = starts[0]
    ends = [id for id in tokenizer.end_ids if id != own.get("eos_token_id")]
    spare = [name for name in ("eos", "eot", "eom") if f"{name}_token_id" not in own]
    own |= {f"{name}_token_id": id for name, id in zip(spare, ends, strict=False)}
    around = len(tokenizer.encode(""))
    return own | {"add_bos_token": bool(starts), "add_eos_token": around > len(starts)}


def _pre_tokenizer_name(definition: Json) -> str:
    """llama.cpp's name for how it cuts words."""
    given = definition.get("pre_tokenizer") or {}
    steps = list(map(_meaning, given.get("pretokenizers", [given])))
    skips = bool(definition["model"].get("ignore_merges"))
    is_plain = (definition.get("normalizer") or {"type": "NFC"}) in (
        {"type": "NFC"},
        {"type": "Sequence", "normalizers": []},
    )
    for names, known, ignore_merges in splitting.PRE_TOKENIZERS:
        if is_plain and (steps, skips) == (list(map(_meaning, known)), ignore_merges):
            return names[0]
    raise InputError(f"llama.cpp is not known to cut words as this tokenizer does. {_REMEDY}")


def _meaning(step: Json) -> Any:
    match step:
        case {"type": "ByteLevel"}:
            return "ByteLevel", bool(step.get("add_prefix_space")), step.get("use_regex", True)
        case {"type": "Split", "behavior": "Removed", "invert": True}:  # which keeps each match
            return step | {"behavior": "Isolated", "invert": False}
    return step
