"""GGUF files beside llama.cpp, both ways; and files that are cut short, or lie."""

import ctypes
import json
import struct
import tracemalloc
from contextlib import suppress
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnjax
from nnjax import formats
from nnjax.data import BPETokenizer, ByteTokenizer, CharTokenizer
from nnjax.errors import CheckpointError, InputError
from nnjax.formats._gguf.header import read_header
from nnjax.formats._gguf.splitting import PRE_TOKENIZERS
from nnjax.formats.foreign import open_source
from nnjax.models import Decoder
from tests.formats.families import CONTEXT, ORIGINAL, VOCAB, build, draw_config
from tests.helpers import TEXT, assert_close, random_params, random_tokens, run_nnjax
from tests.pretrained import TEMPLATE, logits, make_tokenizer, tokenizers

gguf = pytest.importorskip("gguf")
TOKENS = random_tokens(1, 40, vocab=VOCAB)
SMALL = Decoder.llama(vocab=VOCAB, width=32, depth=1, heads=2, hidden=64, context=64)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": ORIGINAL, "rope_theta": 100.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 50}
LINEAR, PLAIN = {"rope_type": "linear", "factor": 4.0}, {"rope_type": "default"}
SILU = {"hidden_act": "silu", "attention_bias": False, "rope_parameters": PLAIN}
QWEN = SILU | {"use_sliding_window": False, "layer_types": None}
GEMMA = {"hidden_activation": "gelu_new", "attention_bias": False, "final_logit_softcapping": 3.0}
GEMMA |= {"head_dim": 16, "query_pre_attn_scalar": 16, "tie_word_embeddings": True}
LOCAL = {"sliding_attention": PLAIN | {"rope_theta": 30.0}, "full_attention": LINEAR}
# What llama.cpp can run of each family. The rest is drawn.
RUNNABLE = {
    "gpt2": {"activation_function": "gelu_new"},
    "llama": SILU | {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "mistral": SILU | {"rope_parameters": LINEAR, "sliding_window": 45},
    "qwen2": QWEN | {"rope_parameters": YARN},
    "qwen3": QWEN,
    "smollm3": QWEN | {"num_hidden_layers": 5, "no_rope_layers": None, "mlp_bias": False},
    "phi3": {"hidden_act": "silu", "sliding_window": None},
    "olmo2": SILU | {"tie_word_embeddings": False},
    "gpt_neox": {"hidden_act": "gelu", "attention_bias": True, "tie_word_embeddings": False}
    | {"rope_parameters": PLAIN | {"partial_rotary_factor": 0.5}},
    "gemma2": GEMMA | {"rope_parameters": PLAIN},
    "gemma3_text": GEMMA | {"rope_parameters": LOCAL},
    "mixtral": SILU | {"sliding_window": None},
    "qwen3_moe": QWEN | {"mlp_only_layers": [], "norm_topk_prob": True},
}


@pytest.fixture
def llama():
    return pytest.importorskip("llama_cpp")


def in_llama_cpp(llama, path, tokens=TOKENS):
    exact = {"type_k": 0, "type_v": 0, "flash_attn": False}  # a cache in float32
    peer = llama.Llama(str(path), n_ctx=CONTEXT, logits_all=True, verbose=False, **exact)
    peer.eval(tokens[0].tolist())
    return peer.scores[None, : tokens.shape[1]].copy()


def ours(path):
    loaded = nnjax.load(path)
    return jax.jit(loaded.model.apply)(loaded.params, TOKENS)


def write(path, model=SMALL, **options):
    params = jax.tree.map(lambda x: x / 3, random_params(model))
    formats.export(path, model, params, **options)
    return path


@pytest.mark.parametrize("family", RUNNABLE)
def test_llama_cpp_and_nnjax_read_an_export_as_transformers_ran_it(llama, tmp_path, family):
    peer = build(draw_config(family, 0, **RUNNABLE[family]))
    peer.save_pretrained(tmp_path)
    loaded, path, expected = nnjax.load(tmp_path), tmp_path / "a.gguf", logits(peer, TOKENS)
    formats.export(path, loaded.model, loaded.params, tokenizer=ByteTokenizer(), dtype="f32")
    assert_close(ours(path), expected, 5e-4)
    # llama.cpp looks GELU up in a table of 16 bits.
    assert_close(in_llama_cpp(llama, path), expected, 2e-2 if family[0] == "g" else 2e-3)
    assert nnjax.load(path).model.context == (45 if family == "mistral" else CONTEXT)


@pytest.mark.parametrize(
    ("dtype", "kind", "tolerance"),
    [(None, "F16", 2e-3), ("Q8_0", "Q8_0", 0.03), ("q4_0", "Q4_0", 0.03)],
)
def test_each_type_that_is_written(llama, tmp_path, dtype, kind, tolerance):
    path = write(
        tmp_path / "a.GGUF", replace(SMALL, hidden=40), tokenizer=ByteTokenizer(), dtype=dtype
    )
    kinds = {x.name: x.tensor_type.name for x in gguf.GGUFReader(path).tensors}
    assert (kinds["blk.0.ffn_up.weight"], kinds["blk.0.ffn_down.weight"]) == (kind, "F16")
    assert_close(ours(path), in_llama_cpp(llama, path), tolerance)


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q5_1", "IQ4_NL", "BF16"])
def test_a_file_that_llama_cpp_quantized(llama, tmp_path, name):
    model = replace(SMALL, width=256, hidden=256)
    source = write(tmp_path / "a.gguf", model, tokenizer=ByteTokenizer(), dtype="f32")
    options, path = llama.llama_model_quantize_default_params(), tmp_path / "b.gguf"
    options.ftype = gguf.LlamaFileType[f"MOSTLY_{name}"]
    assert not llama.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options))
    expected = in_llama_cpp(llama, path)  # which also rounds its activations
    assert np.std(ours(path) - expected) < 0.03 * np.std(expected)


@pytest.mark.parametrize("kind", gguf.quants._type_traits, ids=lambda kind: kind.name)
def test_every_type_that_the_package_dequantizes_is_read(tmp_path, kind):
    shape = gguf.quant_shape_to_byte_shape((3, 512), kind)
    data = np.random.default_rng(0).integers(0, 60, shape, np.uint8)  # small, so that it is finite
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_tensor("first", np.ones(3, np.float32))
    writer.add_tensor("second", data, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    found = read_header(tmp_path / "a.gguf", "a")[1]["second"].read()
    np.testing.assert_array_equal(found, gguf.dequantize(data, kind))


def byte_pairs(way):
    """A trained tokenizer that cuts words in one of llama.cpp's ways."""
    definition = json.loads(make_tokenizer().backend_tokenizer.to_str())
    definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": way[1]}
    definition["model"]["ignore_merges"] = way[2]
    special = {"bos_token": "<start>", "eos_token": "<end>"}
    return nnjax.data.PretrainedTokenizer(json.dumps(definition), special, (0, 2), TEMPLATE)


def sentence_pieces():
    core = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True, unk_token="<unk>"))
    spaces = tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")
    core.normalizer = tokenizers.normalizers.Sequence(list(spaces))
    special, fallback = ["<unk>", "<start>", "<end>"], [f"<0x{n:02X}>" for n in range(256)]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB - 2, special_tokens=special + fallback
    )
    core.train_from_iterator(TEXT.split("\n"), trainer)
    definition = json.loads(core.to_str())
    del definition["added_tokens"][len(special) :]
    return nnjax.data.PretrainedTokenizer(json.dumps(definition), {"eos_token": "<end>"}, (2,))


WORDS = [
    "the",
    " fox",
    " ",
    "  ",
    "\n",
    "\n\n",
    "12345",
    "It's",
    " Café",
    "你好",
    "😀",
    "?!",
    "<end>",
]


@pytest.mark.parametrize(
    "kind", [*(way[0][0] for way in PRE_TOKENIZERS), "pieces", "bytes", "chars"]
)
def test_ids_are_those_of_llama_cpp_and_of_the_tokenizer_that_was_exported(llama, tmp_path, kind):
    makers = {way[0][0]: lambda way=way: byte_pairs(way) for way in PRE_TOKENIZERS}
    makers |= {"pieces": sentence_pieces, "bytes": ByteTokenizer}
    makers["chars"] = lambda: CharTokenizer("".join(sorted(set("".join(WORDS)))))
    original = makers[kind]()
    path = write(tmp_path / "a.gguf", tokenizer=original)
    read, peer = (
        open_source(path).tokenizer(),
        llama.Llama(str(path), vocab_only=True, verbose=False),
    )
    assert read.vocab_size == original.vocab_size
    for fact in ("end_ids", "chat_template"):
        assert getattr(read, fact, None) == getattr(original, fact, None)

    @given(st.lists(st.sampled_from(WORDS), max_size=8).map("".join))
    def check(text):
        assert (
            read.encode(text) == peer.tokenize(text.encode(), special=True) == original.encode(text)
        )
        if "<end>" not in text:
            assert read.decode(read.encode(text)).removeprefix("<start>") == text

    check()


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (
            replace(SMALL, activation="relu"),
            {},
            "activation='relu' has no counterpart in llama.cpp",
        ),
        (replace(SMALL, qk_norm=True, rope_scaling=(8, 1, 4, 16)), {}, "no counterpart"),
        (SMALL, {"tokenizer": BPETokenizer.train(TEXT, 280)}, "cannot cut text as a BPETokenizer"),
        (SMALL, {"dtype": "q4_k"}, "dtype must be one of"),
    ],
)
def test_what_llama_cpp_would_run_otherwise_is_refused(tmp_path, model, options, cause):
    with pytest.raises(InputError, match=cause):
        write(tmp_path / "new/a.gguf", model, **options)
    assert not list(tmp_path.iterdir())


def test_the_commands_say_when_weights_are_rounded_a_second_time(tmp_path, caplog):
    path = write(tmp_path / "a.gguf", tokenizer=byte_pairs(PRE_TOKENIZERS[0]), dtype="q8_0")
    for weights, says in (("auto", False), ("int4", True)):
        nnjax.TextSession(path, "cpu", weights)
        assert ("to Q8_0, and are now rounded a second time, to int4" in caplog.text) == says
    done = run_nnjax("export", path, "--out", tmp_path / "b.gguf", "--dtype", "q4_0")
    assert "rounded a second time, to Q4_0" in done.stderr
    with pytest.raises(CheckpointError, match="exists"):
        write(path)
    with pytest.raises(CheckpointError, match=r"Name a file in it, such as .*gguf"):
        nnjax.load(tmp_path)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "a.gguf"
    return write(path, tokenizer=byte_pairs(PRE_TOKENIZERS[0]), dtype="q4_0").read_bytes()


def load_in_little_memory(path, content):
    path.write_bytes(content)
    tracemalloc.start()
    try:
        return nnjax.load(path)
    finally:
        peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
        assert peak < 2e7


@given(st.data())
def test_a_cut_file_is_refused(whole, tmp_path, data):
    cut = data.draw(st.integers(0, len(whole) - 33))  # the end is padding
    with pytest.raises(CheckpointError, match="cut short"):
        load_in_little_memory(tmp_path / "a.gguf", whole[:cut])


@pytest.mark.parametrize(
    ("key", "skip", "lie", "cause"),
    [
        (b"GGUF", 0, struct.pack(">I", 3), "version"),
        (b"GGUF", 4, struct.pack("<Q", 2**40), "claims over"),
        (b"GGUF", 20, struct.pack("<Q", 2**40), "header claims"),
        (b"ggml.tokens", 8, struct.pack("<Q", 2**62), "arrays claim"),
        (b"ggml.token_type", 8, struct.pack("<Q", 2**21), "header claims"),
        (b"general.architecture", 12, b"mamba", "knows gemma2, .*Adding a family"),
        (b"block_count", 4, struct.pack("<I", 2**31), "depth must be"),
        (b"block_count", 4, struct.pack("<I", 4000), "is missing"),
        (b"feed_forward_length", 4, struct.pack("<I", 2**28), "implies"),
        (b"token_embd.weight", 12, struct.pack("<Q", 2**40), "ends at byte"),
        (b"token_embd.weight", 20, struct.pack("<I", 99), "type 99"),
        (b"token_embd.weight", 24, struct.pack("<Q", 0), "overlaps"),
        (b"ggml.pre", 12, b"other", "pre is 'other'"),
    ],
)
def test_a_lie_is_refused_by_name(whole, tmp_path, key, skip, lie, cause):
    at = whole.index(key) + len(key) + skip
    with pytest.raises(CheckpointError, match=cause):
        load_in_little_memory(tmp_path / "a.gguf", whole[:at] + lie + whole[at + len(lie) :])


@settings(max_examples=100)
@given(st.data())
def test_a_changed_setting_or_shape_loads_or_is_refused(whole, tmp_path, data):
    tensors = whole.index(b"output_norm.weight")
    at = data.draw(st.integers(0, whole.index(b"tokenizer.")) | st.integers(tensors, tensors + 600))
    changed = whole[:at] + data.draw(st.binary(min_size=1, max_size=1)) + whole[at + 1 :]
    with suppress(CheckpointError):
        assert load_in_little_memory(tmp_path / "a.gguf", changed).model.vocab == VOCAB
