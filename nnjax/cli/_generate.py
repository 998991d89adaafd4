"""`nnjax generate`."""

import time
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from nnjax.cli._output import show, show_json
from nnjax.cli._parts import ImportOption
from nnjax.cli._runtime import (
    BackendOption,
    JsonOption,
    ModelOption,
)
from nnjax.cli._session import (
    CacheOption,
    ChoiceOption,
    DraftOption,
    GrammarOption,
    MinPOption,
    PenaltyOption,
    PlacementOption,
    RegexOption,
    SchemaOption,
    SessionFlags,
    TemperatureOption,
    TilesOption,
    TopKOption,
    TopPOption,
    WeightsOption,
    constraint_flags,
    sampling_flags,
)
from nnjax.errors import InputError


def generate(
    model: ModelOption,
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue.")] = "",
    chat: Annotated[
        bool, Option("--chat", help="Reply to the prompt, as a user's message.")
    ] = False,
    max_tokens: Annotated[int, Option(metavar="N", help="May exceed the context.")] = 400,
    temperature: TemperatureOption = 0.8,
    top_k: TopKOption = 0,
    top_p: TopPOption = 1.0,
    min_p: MinPOption = 0.0,
    repetition_penalty: PenaltyOption = 1.0,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End before this text. May be repeated.")
    ] = None,
    stride: Annotated[
        int, Option(metavar="N", help="Past the context, drop N tokens at once; 1 is exact.")
    ] = 1,
    seed: Annotated[
        int | None, Option(metavar="N", help="Repeat a sample.  [default: random]")
    ] = None,
    schema: SchemaOption = None,
    regex: RegexOption = None,
    choice: ChoiceOption = None,
    grammar: GrammarOption = None,
    weights: WeightsOption = "auto",
    cache: CacheOption = "auto",
    draft: DraftOption = None,
    placement: PlacementOption = None,
    tiles: TilesOption = None,
    imports: ImportOption = None,
    backend: BackendOption = "auto",
    json: JsonOption = False,
) -> None:
    """Continue a prompt with a language model, and print the continuation."""
    started = time.perf_counter()
    from nnjax.data.text_io import as_typed
    from nnjax.inference import TextSession

    options: dict[str, Any] = {
        "max_tokens": max_tokens,
        "stop": stop,
        "stride": stride,
        "seed": seed,
    }
    options |= sampling_flags(temperature, top_k, top_p, min_p, repetition_penalty)
    constraint = constraint_flags(schema, regex, choice, grammar)
    options |= constraint
    flags = SessionFlags(weights, tiles, imports, cache, draft, placement)
    where = flags.start_backend(backend)
    session = flags.open(TextSession, model, where)
    text = as_typed(prompt)  # as in the training text
    given = [{"role": "user", "content": text}] if chat else text
    if json:
        result = session.complete(given, **options)
        outcome = {"text": result.text, "tokens": len(result.ids), "reason": result.reason}
        run = {"seed": result.seed, "seconds": time.perf_counter() - started, "backend": where.name}
        run |= {"weights": session.weights, "implementation": session.implementation}
        show_json({"prompt": prompt} | outcome | run | {"telemetry": asdict(session.counts)})
        return
    stream = session.stream(given, **options)
    for piece in stream:
        show(piece, end="")
    show("")
    if stream.result.reason == "length" and any(value is not None for value in constraint.values()):
        raise InputError("The text ran out of tokens before it was valid. Raise --max-tokens.")
