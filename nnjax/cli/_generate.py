"""`nnjax generate`."""

import secrets
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from nnjax.cli._output import show, show_json
from nnjax.cli._runtime import BackendOption, JsonOption, start_backend
from nnjax.errors import CheckpointError


def generate(
    model: Annotated[Path, Option(metavar="DIR", help="A checkpoint folder.")],
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue.")] = "",
    max_tokens: Annotated[int, Option(metavar="N", help="May exceed the context.")] = 400,
    temperature: Annotated[float, Option(metavar="T", help="0 takes the best token.")] = 0.8,
    top_k: Annotated[int, Option(metavar="K", help="Keep the K best tokens; 0 keeps all.")] = 0,
    top_p: Annotated[
        float, Option(metavar="P", help="Keep the fewest best tokens that reach probability P.")
    ] = 1.0,
    seed: Annotated[
        int | None, Option(metavar="N", help="Repeat a sample.  [default: random]")
    ] = None,
    backend: BackendOption = "auto",
    json: JsonOption = False,
) -> None:
    """Continue a prompt with a trained model, and print the continuation."""
    started = time.perf_counter()
    from nnjax import decoding, formats
    from nnjax.models import Decoder
    from nnjax.telemetry import Counts

    where, counts = start_backend(backend, host_devices=1), Counts()
    loaded = formats.load(model)
    if not isinstance(loaded.model, Decoder):
        raise CheckpointError(f"{model} is not a language model. Name one from `nnjax train`.")
    if loaded.tokenizer is None:
        raise CheckpointError(f"{model} has no tokenizer. Save it with nnjax.save(tokenizer=...).")
    seed = secrets.randbits(32) if seed is None else seed
    pieces = decoding.stream_text(
        loaded.model,
        loaded.params,
        loaded.tokenizer,
        prompt.replace("\r\n", "\n"),  # as in the training text
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        backend=where,
        counts=counts,
    )
    if json:
        result = {"prompt": prompt, "text": "".join(pieces), "tokens": max_tokens, "seed": seed}
        run = {"seconds": time.perf_counter() - started, "backend": where.name}
        show_json(result | run | {"telemetry": asdict(counts)})
        return
    for piece in pieces:
        show(piece, end="")
    show("")
