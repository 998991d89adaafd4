"""Which of a GGUF file's tensors make up each of our leaves."""

from dataclasses import replace
from typing import Any

import numpy as np

from nnjax.formats.families import InGGUF
from nnjax.formats.leaves import Leaf, Tensor, half_of, whole_tensors

_GATE = "blocks/feed_forward/gate"
_UP = "blocks/feed_forward/up"
_QKV = "blocks/attention/qkv"
_NAMES = {
    "tokens": "token_embd",
    "positions": "position_embd",
    "final_norm": "output_norm",
    "head": "output",
    "blocks/attention_norm": "attn_norm",
    _QKV: "attn_qkv",
    "blocks/attention/q_norm": "attn_q_norm",
    "blocks/attention/k_norm": "attn_k_norm",
    "blocks/attention/out": "attn_output",
    "blocks/attention_out_norm": "post_attention_norm",
    "blocks/feed_forward_norm": "ffn_norm",
    _GATE: "ffn_gate",
    _UP: "ffn_up",
    "blocks/feed_forward/down": "ffn_down",
    "blocks/feed_forward/router": "ffn_gate_inp",
    "blocks/feed_forward/experts/gate": "ffn_gate_exps",
    "blocks/feed_forward/experts/up": "ffn_up_exps",
    "blocks/feed_forward/experts/down": "ffn_down_exps",
    "blocks/feed_forward_out_norm": "post_ffw_norm",
}


def tensors(layout: InGGUF, model: Any, leaf: Leaf) -> list[Tensor]:
    """For a leaf, or one expert's share of it."""
    is_fused_half = layout.fused_gate and leaf.module in (_GATE, _UP)
    names = [_NAMES[_UP if is_fused_half else leaf.module]]
    if leaf.module == _QKV and not layout.fused_qkv:
        names = ["attn_q", "attn_k", "attn_v"]
    prefix = "" if leaf.layer is None else "blk.{layer}."
    found = whole_tensors([prefix + name for name in names], leaf, model)
    if is_fused_half:
        return [half_of(found[0], first=leaf.module == _GATE)]
    if leaf.module == _QKV and layout.paired_rotary:
        pairs = model.blocks[0].attention.head_dim // 2

        def in_halves(heads: np.ndarray) -> np.ndarray:
            """Each pair's first feature, and then each pair's second."""
            return heads.reshape(*heads.shape[:-1], -1, pairs, 2).swapaxes(-2, -1)

        return [replace(found[0], view=in_halves), replace(found[1], view=in_halves), found[2]]
    if (expert := leaf.expert) is not None:  # one tensor holds them all
        shape = model.blocks[leaf.layer].feed_forward.experts, *found[0].shape
        return [replace(found[0], shape=shape, view=lambda kernels: kernels[..., expert])]
    return found
