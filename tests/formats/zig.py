"""Writers of zig-nn's two formats, from their description and with no code of the readers'."""

import struct

import numpy as np

from nnjax.models import Decoder
from tests.helpers import normal

GPT = Decoder.gpt2(vocab=96, width=8, depth=2, heads=2, context=6, tied_head=False, head_bias=True)
ALPHABET = bytes([*range(32, 127), 10])


def fnv1a(data):
    value = 0xCBF29CE484222325
    for byte in data:
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value


def tgpt(params, version=3, notes=b'{"steps": 7}', alphabet=ALPHABET):
    def module(leaves, *layer):
        return [leaves.get("kernel", leaves.get("scale"))[layer], leaves["bias"][layer]]

    blocks = params["blocks"]
    order = [
        blocks["attention_norm"],
        *(blocks["attention"][name] for name in ("qkv", "out")),
        blocks["feed_forward_norm"],
        *(blocks["feed_forward"][name] for name in ("up", "down")),
    ]
    matrices = [params["tokens"]["embedding"], params["positions"]["embedding"]]
    matrices += [x for n in range(GPT.depth) for leaves in order for x in module(leaves, n)]
    matrices += module(params["final_norm"]) + module(params["head"])
    data = b"TGPT" + struct.pack("<6I", version, GPT.context, GPT.depth, GPT.heads, GPT.width, 96)
    data += struct.pack("<Q", fnv1a(alphabet)) * (version == 3)
    for matrix in map(np.atleast_2d, matrices):
        data += struct.pack("<2I", *matrix.shape) + matrix.astype("<f8").tobytes()
    return data + (struct.pack("<I", len(notes)) + notes) * (version > 1)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


ACTIVATIONS = [
    sigmoid,
    np.tanh,
    lambda x: np.maximum(x, 0),
    lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
    lambda value, gate: value * sigmoid(gate),
    lambda value, gate: value * gate * sigmoid(gate),
    lambda x: x,
]


def znn(codes, version=3):
    """A file with a layer for each activation code, some rows, and its outputs for them."""
    sizes = [3 + n for n in range(len(codes) + 1)]
    data = b"ZNN\0" + struct.pack("<Iq", version, 1_700_000_000_000)
    data += struct.pack("<dB", 0.25, 1) * (version > 1)
    data += struct.pack("<3I", sizes[0], sizes[-1], len(codes))
    x = rows = normal(5, 3)
    for n, code in enumerate(codes):
        gated = code in (4, 5)
        data += struct.pack("<B2IB", gated, *sizes[n : n + 2], code)
        layers = [
            normal(sizes[n] + 1, sizes[n + 1], seed=s).astype("<f8") for s in range(1 + gated)
        ]
        data += b"".join(layer.tobytes() for layer in layers)  # the last row is the bias
        x = ACTIVATIONS[code](*(x @ layer[:-1] + layer[-1] for layer in layers))
    return data, rows, x
