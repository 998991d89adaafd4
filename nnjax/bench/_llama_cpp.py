"""Generation in llama.cpp, through its C interface. As a program it imports no JAX, to be timed."""

import ctypes
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import llama_cpp as llama
import numpy as np

from nnjax.errors import NnjaxError

# What stands against each of our weight formats.
FORMATS = {"f32": ["F32"], "bf16": ["BF16"], "int8": ["Q8_0"], "int4": ["Q4_0", "Q4_K_M"]}
_SILENCE = llama.llama_log_callback(lambda *_: None)


class Peer:
    """One context, with llama.cpp's defaults but for its size, threads and form of attention."""

    def __init__(self, path: Path, *, capacity: int, threads: int, flash: bool) -> None:
        llama.llama_log_set(_SILENCE, ctypes.c_void_p())
        llama.llama_backend_init()
        placement = llama.llama_model_default_params()
        placement.n_gpu_layers = 0
        self._model = llama.llama_model_load_from_file(bytes(path), placement)
        settings = llama.llama_context_default_params()
        settings.n_ctx = capacity
        settings.flash_attn_type = int(flash)
        settings.n_threads = settings.n_threads_batch = threads
        self._context = self._model and llama.llama_init_from_model(self._model, settings)
        if not self._context:
            raise NnjaxError("llama.cpp could not load the model")
        self._vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))

    def next_token(self, kept: int, ids: list[int]) -> int:
        """The best token after the first `kept` in the cache and then `ids`."""
        llama.llama_memory_seq_rm(llama.llama_get_memory(self._context), 0, kept, -1)
        tokens = (llama.llama_token * len(ids))(*ids)
        if llama.llama_decode(self._context, llama.llama_batch_get_one(tokens, len(ids))):
            raise NnjaxError("llama.cpp could not read the tokens")
        logits = llama.llama_get_logits_ith(self._context, -1)
        return int(np.ctypeslib.as_array(logits, (self._vocab,)).argmax())

    def logits(self, ids: list[int]) -> np.ndarray:
        """After each of these tokens, read afresh: [tokens, vocab]."""
        llama.llama_memory_seq_rm(llama.llama_get_memory(self._context), 0, 0, -1)
        tokens = (llama.llama_token * len(ids))(*ids)
        batch = llama.llama_batch_get_one(tokens, len(ids))
        batch.logits = (ctypes.c_int8 * len(ids))(*[1] * len(ids))
        if llama.llama_decode(self._context, batch):
            raise NnjaxError("llama.cpp could not read the tokens")
        found = llama.llama_get_logits(self._context)
        return np.ctypeslib.as_array(found, (len(ids), self._vocab)).copy()

    def close(self) -> None:
        llama.llama_free(self._context)
        llama.llama_model_free(self._model)


@contextmanager
def gguf_files(source: str, weight_format: str, backend: str) -> Iterator[dict[str, Path]]:
    """A model as temporary files, quantized by llama.cpp itself, by the names of their formats."""
    from nnjax import formats

    if backend != "cpu":
        raise NnjaxError("llama.cpp is compared on the CPU only")
    names = FORMATS[weight_format]
    with tempfile.TemporaryDirectory() as folder:
        whole = Path(folder, "whole.gguf")
        loaded = formats.load(source)
        dtype = "bfloat16" if weight_format == "bf16" else "float32"
        formats.export(whole, loaded.model, loaded.params, dtype=dtype)
        del loaded
        if weight_format in ("f32", "bf16"):
            yield dict.fromkeys(names, whole)
            return
        paths = {name: Path(folder, f"{name}.gguf") for name in names}
        for name, path in paths.items():
            quantize(whole, path, name)
        whole.unlink()
        yield paths


def quantize(source: Path, target: Path, name: str) -> None:
    """As `llama-quantize` does by default."""
    llama.llama_log_set(_SILENCE, ctypes.c_void_p())
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{name}")
    if llama.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise NnjaxError(f"llama.cpp has no {name} for this model")


def _print_greedy(path: str, prompt: list[int], count: int, threads: int, flash: bool) -> None:
    peer = Peer(Path(path), capacity=len(prompt) + count, threads=threads, flash=flash)
    kept, new = 0, prompt
    for _ in range(count):
        kept, new = kept + len(new), [peer.next_token(kept, new)]
        print(f"{new[0]} ", end="", flush=True)


if __name__ == "__main__":
    _print_greedy(*json.loads(sys.argv[1]))
