"""From a model's tokenizer files to one `tokenizer.json` that gives the ids of transformers.

transformers does not take that file as it is. A tokenizer class keeps its vocabulary, merges and
post-processor, and builds the rest from `tokenizer_config.json`, which may also add tokens.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from nnjax.errors import InputError
from nnjax.formats import word_patterns
from nnjax.formats._huggingface.files import Folder
from nnjax.formats.families import FAMILIES

Json = dict[str, Any]
TOKENIZER = "tokenizer.json"
_END_OF_TEXT = "<|endoftext|>"


def _byte_level(settings: Json, *, splits: bool = True) -> Json:
    prefix = bool(settings.get("add_prefix_space"))
    return {
        "type": "ByteLevel",
        "add_prefix_space": prefix,
        "trim_offsets": True,
        "use_regex": splits,
    }


def _gpt2(settings: Json) -> Json:
    steps = _byte_level(settings)
    return {"model": {"type": "BPE"}, "normalizer": None, "pre_tokenizer": steps, "decoder": steps}


def _neox(settings: Json) -> Json:
    return _gpt2(settings) | {"normalizer": {"type": "NFC"}, "post_processor": None}


def _qwen2(settings: Json) -> Json:
    words = {"type": "Split", "pattern": {"Regex": word_patterns.QWEN}, "behavior": "Isolated"}
    steps = [words | {"invert": False}, _byte_level(settings, splits=False)]
    return _gpt2(settings) | {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
    }


def _llama(settings: Json) -> Json:
    """A `legacy` tokenizer puts a space after each special token, and not only at the start."""
    prefix = settings.get("add_prefix_space") is not False
    scheme = "always" if settings.get("legacy") else "first"
    if not prefix:
        scheme = "never"
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return {
        "model": {"type": "BPE", "fuse_unk": True, "byte_fallback": True},
        "normalizer": None,
        "pre_tokenizer": spaces,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _code_llama(settings: Json) -> Json:
    always_stripped = _llama({})["decoder"]
    return _llama(settings | {"legacy": False}) | {"decoder": always_stripped}


def _bert(settings: Json) -> Json:
    pieces = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "model": {"type": "WordPiece", "unk_token": _spelling(settings["unk_token"])} | pieces,
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _gemma(settings: Json) -> Json:
    spaces = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}
    built = _llama({"add_prefix_space": False})
    return built | {
        "model": built["model"] | {"unk_token": _spelling(settings["unk_token"])},
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": spaces | {"invert": False},
    }


def _xlm_roberta(settings: Json) -> Json:
    scheme = "never" if settings.get("add_prefix_space") is False else "always"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": True}
    steps = [{"type": "WhitespaceSplit"}, spaces]
    return {
        "model": {"type": "Unigram", "unk_id": 3},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": spaces,
    }


class _Class(NamedTuple):
    build: Callable[[Json], Json]
    special: dict[str, str]  # the tokens of roles that the settings do not name


def _roles(**tokens: str) -> dict[str, str]:
    return {f"{role}_token": token for role, token in tokens.items()}


_ROLES = tuple(_roles(bos="", eos="", unk="", sep="", pad="", cls="", mask=""))
_GPT2_ROLES = _roles(unk=_END_OF_TEXT, bos=_END_OF_TEXT, eos=_END_OF_TEXT)
_LLAMA_ROLES = _roles(unk="<unk>", bos="<s>", eos="</s>")
_BERT_ROLES = _roles(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_ROBERTA_ROLES = _LLAMA_ROLES | _roles(sep="</s>", cls="<s>", pad="<pad>", mask="<mask>")
_INFILLING_ROLES = _roles(
    prefix="▁<PRE>", middle="▁<MID>", suffix="▁<SUF>", eot="▁<EOT>", fill="<FILL_ME>"
)
_CLASSES = {
    "GPT2Tokenizer": _Class(_gpt2, _GPT2_ROLES),
    "GPTNeoXTokenizer": _Class(_neox, _GPT2_ROLES | _roles(pad="<|padding|>")),
    "Qwen2Tokenizer": _Class(_qwen2, _roles(unk=_END_OF_TEXT, eos=_END_OF_TEXT, pad=_END_OF_TEXT)),
    "LlamaTokenizer": _Class(_llama, _LLAMA_ROLES),
    "CodeLlamaTokenizer": _Class(_code_llama, _LLAMA_ROLES | _INFILLING_ROLES),
    "GemmaTokenizer": _Class(
        _gemma, _roles(unk="<unk>", bos="<bos>", eos="<eos>", pad="<pad>", mask="<mask>")
    ),
    "BertTokenizer": _Class(_bert, _BERT_ROLES),
    "DistilBertTokenizer": _Class(_bert, _BERT_ROLES),
    "MPNetTokenizer": _Class(_bert, _ROBERTA_ROLES | _roles(unk="[UNK]")),
    "RobertaTokenizer": _Class(_gpt2, _ROBERTA_ROLES),
    "XLMRobertaTokenizer": _Class(_xlm_roberta, _ROBERTA_ROLES),
}
_WORD_PIECES = ("BertTokenizer", "DistilBertTokenizer", "MPNetTokenizer")


def read_tokenizer(files: Folder, config: Json) -> tuple[str, dict[str, str], Json] | None:
    """The definition, the special tokens by role, and the settings; or None if there are none."""
    settings = files.json("tokenizer_config.json")
    text = files.text(TOKENIZER)
    if "added_tokens_decoder" not in settings:
        settings |= files.json("special_tokens_map.json")
    if settings.get("split_special_tokens"):
        raise InputError("split_special_tokens is True, and nnjax implements only False.")
    name = _class_name(config, settings, text or "")
    kind = _CLASSES.get(name)
    definition = files.json(TOKENIZER) if text is not None else _from_vocabulary(files, name)
    if not definition:
        return None

    settings = (kind.special if kind else {}) | settings
    special = _special_tokens(settings)
    listed = _listed_tokens(files, settings, definition)
    if kind:
        built = kind.build(settings)
        stored = definition["model"]
        kept = {part: stored[part] for part in ("vocab", "merges") if part in stored}
        definition |= built | {"model": built["model"] | kept, "added_tokens": []}
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    _add_tokens(
        definition, listed, [*special.values(), *(extra if isinstance(extra, list) else ())]
    )

    spelled = {role: _spelling(token) for role, token in special.items()}
    ids = {token["content"]: token["id"] for token in definition["added_tokens"]}
    if kind and "cls_token" in kind.special:
        is_bert = kind.special is _BERT_ROLES
        around = surrounding(spelled["cls_token"], spelled["sep_token"], ids, typed=is_bert)
        definition["post_processor"] = around
    elif name == "CodeLlamaTokenizer":
        definition["post_processor"] = surrounding(spelled["bos_token"], None, ids)
    elif text is None:  # beside a tokenizer.json, transformers ignores these two settings
        first, last = (
            spelled.get(f"{x}_token") if settings.get(f"add_{x}_token") else None
            for x in ("bos", "eos")
        )
        definition["post_processor"] = surrounding(first, last, ids)
    return json.dumps(definition, ensure_ascii=False), spelled, settings


def _class_name(config: Json, settings: Json, text: str) -> str:
    """The class that `AutoTokenizer` picks. Outside `_CLASSES`, the file is used as it is."""
    family = FAMILIES[config["model_type"]]
    named = settings.get("tokenizer_class") or config.get("tokenizer_class") or ""
    named = named.removesuffix("Fast")
    if family.overrides_tokenizer_class:
        return family.tokenizer_class
    if named == "LlamaTokenizer" and '"ByteLevel"' in text:
        return ""
    return named or family.tokenizer_class


def _from_vocabulary(files: Folder, name: str) -> Json:
    """The files that tokenizers were saved in before tokenizer.json."""
    if name in _WORD_PIECES and (words := files.text("vocab.txt")):
        lines = words.removesuffix("\n").split("\n")
        return {"model": {"vocab": {word.rstrip(): id for id, word in enumerate(lines)}}}
    if name in _CLASSES and (pairs := files.text("merges.txt")):
        merges = [line for line in pairs.split("\n") if line and not line.startswith("#version")]
        return {"model": {"vocab": files.json("vocab.json"), "merges": merges}}
    return {}


def _special_tokens(settings: Json) -> Json:
    """By role. A model may have roles of its own, which its template can name too."""
    own = {
        key: x
        for key, x in settings.items()
        if key.endswith("_token") and isinstance(x, str | dict)
    }
    extra = settings.get("extra_special_tokens")
    usual = {role: settings[role] for role in _ROLES if settings.get(role)}
    named = usual | own | (extra if isinstance(extra, dict) else {})
    return {role: token for role, token in named.items() if token}


def _listed_tokens(files: Folder, settings: Json, definition: Json) -> list[Json]:
    """The added tokens that the files give ids to, in the order of those."""
    if "added_tokens_decoder" in settings:
        by_id = {int(id): token for id, token in settings["added_tokens_decoder"].items()}
    else:
        named = [
            *_special_tokens(settings).values(),
            *(settings.get("additional_special_tokens") or ()),
        ]
        special = set(map(_spelling, named))
        old = files.json("added_tokens.json").items()
        by_id = {id: {"content": text, "special": text in special} for text, id in old}
        by_id |= {token["id"]: token for token in definition.get("added_tokens", ())}
    return [by_id[id] for id in sorted(by_id)]


def _add_tokens(definition: Json, listed: list[Json], special: list[Any]) -> None:
    """As `tokenizers` adds them: with the vocabulary's id for the same text, or the next free."""
    vocab = definition["model"]["vocab"]
    ids = vocab if isinstance(vocab, dict) else {entry[0]: id for id, entry in enumerate(vocab)}
    added = {token["content"]: token for token in definition.get("added_tokens", ())}
    free = max([len(vocab), *(token["id"] + 1 for token in added.values())])
    known = {*added, *map(_spelling, listed)}
    spellings = set(map(_spelling, special))
    unlisted = [
        x if isinstance(x, dict) else {"content": x} for x in special if _spelling(x) not in known
    ]
    for token in [*listed, *(token | {"special": True} for token in unlisted)]:
        text = token["content"]
        id = added[text]["id"] if text in added else ids.get(text, free)
        if id == free:
            free += 1
        added[text] = {
            "id": id,
            "content": text,
            **{flag: bool(token.get(flag)) for flag in ("single_word", "lstrip", "rstrip")},
            "normalized": token.get("normalized", not token.get("special")),
            "special": bool(token.get("special")) or text in spellings,
        }
    definition["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])


def surrounding(
    first: str | None, last: str | None, ids: dict[str, int], *, typed: bool = False
) -> Json:
    """A post-processor that puts these tokens around a text.

    A pair's second text is of another kind if `typed`, and else follows a second `last`.
    """

    def token(spelling: str | None, kind: int = 0) -> list[Json]:
        return [{"SpecialToken": {"id": spelling, "type_id": kind}}] if spelling else []

    single = [*token(first), {"Sequence": {"id": "A", "type_id": 0}}, *token(last)]
    second = [{"Sequence": {"id": "B", "type_id": int(typed)}}, *token(last, int(typed))]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, *([] if typed else token(last)), *second],
        "special_tokens": {
            x: {"id": x, "ids": [ids[x]], "tokens": [x]} for x in (first, last) if x
        },
    }


def _spelling(token: Any) -> str:
    return str(token if isinstance(token, str) else token["content"])
