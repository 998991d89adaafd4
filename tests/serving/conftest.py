from dataclasses import replace

import numpy as np
import pytest

import nnjax
from nnjax.data import ByteTokenizer
from tests.helpers import LLAMA, random_params


@pytest.fixture(scope="session")
def parrot(tmp_path_factory):
    """A model without a chat template that, whatever it is told, says `says` again and again."""
    says, model = b"<b>\x1b[2J", replace(LLAMA, vocab=256, depth=1, context=96)
    params = random_params(model)
    for branch in (params["blocks"]["attention"]["out"], params["blocks"]["feed_forward"]["down"]):
        branch["kernel"] *= 0
    params["final_norm"]["scale"] = np.ones(16, np.float32)
    table, head = params["tokens"]["embedding"], params["head"]["kernel"]
    table[:], head[:] = np.eye(16)[len(says) - 1], 0
    for n, byte in enumerate(says):
        table[byte], head[n, says[(n + 1) % len(says)]] = np.eye(16)[n], 20
    folder = tmp_path_factory.mktemp("models") / "parrot"
    nnjax.save(folder, model, params, tokenizer=ByteTokenizer(), metadata={"chats": True})
    return folder
