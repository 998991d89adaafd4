"""The decoder against transformers' GPT-2 and Llama, given the same random weights."""

import jax
import numpy as np
import pytest

from tests.helpers import GPT2, LLAMA, assert_close, random_params, random_tokens

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def blocks(params):
    return [jax.tree.map(lambda x, i=i: x[i], params["blocks"]) for i in range(2)]


def compare(model, params, peer, weights):
    peer.load_state_dict({name: torch.tensor(np.array(x)) for name, x in weights.items()})
    tokens = random_tokens(2, 12)
    expected = peer.eval()(torch.tensor(tokens).long()).logits.detach().numpy()
    assert_close(jax.jit(model.apply)(params, tokens), expected)


def test_gpt2(backend):
    params = random_params(GPT2)
    modules = {"wte": params["tokens"], "wpe": params["positions"], "ln_f": params["final_norm"]}
    for i, block in enumerate(blocks(params)):
        modules |= {
            f"h.{i}.ln_1": block["attention_norm"],
            f"h.{i}.attn.c_attn": block["attention"]["qkv"],
            f"h.{i}.attn.c_proj": block["attention"]["out"],
            f"h.{i}.ln_2": block["feed_forward_norm"],
            f"h.{i}.mlp.c_fc": block["feed_forward"]["up"],
            f"h.{i}.mlp.c_proj": block["feed_forward"]["down"],
        }
    weights = {"lm_head.weight": params["tokens"]["embedding"]} | {
        f"transformer.{name}.{'bias' if role == 'bias' else 'weight'}": leaf
        for name, module in modules.items()
        for role, leaf in module.items()
    }
    config = transformers.GPT2Config(vocab_size=17, n_positions=12, n_embd=16, n_layer=2, n_head=4)
    compare(GPT2, params, transformers.GPT2LMHeadModel(config), weights)


def test_llama_with_grouped_heads(backend):
    params = random_params(LLAMA)
    weights = {
        "lm_head.weight": params["head"]["kernel"].T,
        "model.embed_tokens.weight": params["tokens"]["embedding"],
        "model.norm.weight": params["final_norm"]["scale"],
    }
    for i, block in enumerate(blocks(params)):
        qkv = np.split(block["attention"]["qkv"]["kernel"], [16, 24], axis=1)
        kernels = zip("qkvo", [*qkv, block["attention"]["out"]["kernel"]], strict=True)
        layer = {
            "input_layernorm": block["attention_norm"]["scale"],
            "post_attention_layernorm": block["feed_forward_norm"]["scale"],
            **{f"self_attn.{name}_proj": kernel.T for name, kernel in kernels},
            **{f"mlp.{name}_proj": x["kernel"].T for name, x in block["feed_forward"].items()},
        }
        weights |= {f"model.layers.{i}.{name}.weight": x for name, x in layer.items()}
    config = transformers.LlamaConfig(
        vocab_size=17,
        hidden_size=16,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        rms_norm_eps=1e-5,
    )
    compare(LLAMA, params, transformers.LlamaForCausalLM(config), weights)
