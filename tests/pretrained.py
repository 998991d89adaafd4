"""Tiny random models and tokenizers, as transformers saves them."""

import json

import numpy as np
import pytest

from tests.helpers import TEXT

torch = pytest.importorskip("torch")
tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

VOCAB, CONTEXT = 300, 48
SIZE = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}\n"
    "{% if message.role == 'tool' %}{{ raise_exception('No tools here') }}{% endif %}\n"
    "<turn>{{ message.role }}\n{{ message.content | trim }}<end>\n{% endfor %}\n"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def make_tokenizer(template=TEMPLATE):
    """Byte pairs with a start token, and fewer tokens than the models have."""
    core = tokenizers.ByteLevelBPETokenizer()
    special = ["<end>", "<start>", "<turn>"]
    core.train_from_iterator([TEXT], 280, show_progress=False, special_tokens=special)
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<start> $A", special_tokens=[("<start>", 1)]
    )
    roles = {"eos_token": "<end>", "bos_token": "<start>", "pad_token": "<end>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core._tokenizer, chat_template=template, **roles
    )


def make_model(family, **settings):
    """Every tensor matters, which fresh biases and norms do not."""
    size = SIZE | {"bos_token_id": 1, "eos_token_id": 0}
    size |= {} if family == "gpt2" else {"intermediate_size": 24}
    size |= {} if family in ("gpt2", "bert") else {"num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, **size | settings)
    kind = transformers.AutoModel if family == "bert" else transformers.AutoModelForCausalLM
    model, generator = kind.from_config(config).eval(), torch.Generator().manual_seed(0)
    for name, tensor in model.named_parameters():
        scale = tensor.ndim == 1 and name.endswith("weight")
        tensor.data.normal_(1.5 if scale else 0, 0.3, generator=generator)
    return model


def saved(folder, family="llama", **settings):
    model = make_model(family, **settings)
    model.save_pretrained(folder)
    make_tokenizer(None if family == "bert" else TEMPLATE).save_pretrained(folder)
    return model


def logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor(np.asarray(tokens)).long()).logits.numpy()


def edit(path, *absent, **changes):
    """Change a JSON file."""
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in content.items() if k not in absent} | changes))
