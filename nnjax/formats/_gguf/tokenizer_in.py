"""From a GGUF file's vocabulary to a tokenizer that gives the ids of llama.cpp."""

import json

from nnjax.data import ByteTokenizer, CharTokenizer, PretrainedTokenizer, Tokenizer
from nnjax.formats._gguf import splitting
from nnjax.formats._gguf.splitting import CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED, Json
from nnjax.formats._huggingface.tokenizer_in import surrounding
from nnjax.formats.families.family import refuse

_PREFIX = "tokenizer.ggml."
# llama.cpp also stops at these, which many files do not list as ends.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>")
_LONGEST_PIECE = 256


def read_tokenizer(keys: Json, vocab: int) -> Tokenizer | None:
    """None if the file has none."""
    own = {key.removeprefix(_PREFIX): x for key, x in keys.items() if key.startswith(_PREFIX)}
    kind, tokens = own.get("model"), own.get("tokens", [])
    if kind in (None, "none", "no_vocab"):
        return None
    types = own["token_type"].tolist() if "token_type" in own else [NORMAL] * len(tokens)
    while types and types[-1] == UNUSED and tokens[-1].startswith("[PAD"):  # that fill the head
        tokens, types = tokens[:-1], types[:-1]
    if kind == "rwkv" and (plain := _without_merges(tokens)):
        return plain
    if kind not in ("gpt2", "llama"):
        refuse(f"{_PREFIX}model", kind, "gpt2", "llama")

    if kind == "llama":
        own = {"add_bos_token": True, "bos_token_id": 1, "eos_token_id": 2} | own
    ids = {token: id for id, token in enumerate(tokens)}
    definition = _byte_pairs(own, ids) if kind == "gpt2" else _sentence_pieces(own, ids, types)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    strips = any(name in str(keys.get("general.name")).lower() for name in ("phi-3", "phi3"))
    definition["added_tokens"] = [
        flags
        | {"id": id, "content": token, "special": types[id] != USER_DEFINED}
        | {"rstrip": strips and token not in ("<unk>", "<s>", "<|endoftext|>")}
        for token, id in ids.items()
        if types[id] in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    special = {
        role: tokens[own[f"{name}_token_id"]]
        for role, name in splitting.ROLES.items()
        if 0 <= own.get(f"{name}_token_id", -1) < len(tokens)
    }
    starts = own.get("add_bos_token", definition["model"].get("ignore_merges"))
    first = special.get("bos_token") if starts else None
    last = special.get("eos_token") if own.get("add_eos_token") else None
    definition["post_processor"] = surrounding(first, last, ids)

    ends = [own.get(f"{name}_token_id", -1) for name in ("eos", "eot", "eom")]
    ends += [ids[token] for token in _ENDS if token in ids and types[ids[token]] != NORMAL]
    return PretrainedTokenizer(
        json.dumps(definition, ensure_ascii=False),
        special,
        end_ids=tuple(dict.fromkeys(id for id in ends if 0 <= id < vocab)),
        chat_template=keys.get("tokenizer.chat_template"),
    )


def _without_merges(tokens: list[str]) -> Tokenizer | None:
    """Our bytes and characters, as `tokenizer_out` spells them."""
    pieces = [token.encode().decode("unicode_escape").encode("latin-1") for token in tokens]
    if pieces == [bytes([byte]) for byte in range(256)]:
        return ByteTokenizer()
    letters = [piece.decode(errors="replace") for piece in pieces]
    return CharTokenizer("".join(letters)) if set(map(len, letters)) == {1} else None


def _byte_pairs(own: Json, ids: dict[str, int]) -> Json:
    known = {name: rules for names, *rules in splitting.PRE_TOKENIZERS for name in names}
    if own.get("pre") not in known:
        refuse(f"{_PREFIX}pre", own.get("pre"), *known)
    steps, ignore_merges = known[own["pre"]]
    merges = [merge.split(" ", 1) for merge in own["merges"]]
    return {
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": ignore_merges},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": splitting.BYTE_LEVEL,
    }


def _sentence_pieces(own: Json, ids: dict[str, int], types: list[int]) -> Json:
    """SentencePiece joins the two neighbours that make the token with the best score."""
    scores = own["scores"].tolist()
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        if types[ids[token]] == NORMAL and len(token) <= _LONGEST_PIECE
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    unknown = next((token for token, id in ids.items() if types[id] == UNKNOWN), None)
    model = {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True}
    before: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    after: list[Json] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
    after += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if own.get("add_space_prefix", True):
        before.append({"type": "Prepend", "prepend": "▁"})
        after.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "model": model | {"unk_token": unknown, "fuse_unk": True},
        "normalizer": {"type": "Sequence", "normalizers": before},
        "decoder": {"type": "Sequence", "decoders": after},
    }
