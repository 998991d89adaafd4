"""`nnjax export`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from nnjax._paths import local_path
from nnjax.cli._output import show
from nnjax.cli._parts import ImportOption, imported_parts
from nnjax.cli._runtime import SourceArgument, start_backend
from nnjax.errors import InputError


def export(
    source: SourceArgument,
    out: Annotated[Path, Option(metavar="PATH", help="A new or empty folder, or NAME.gguf.")],
    dtype: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="float32, bfloat16 or float16; for GGUF also q8_0 or q4_0.  "
            "[default: the source's, and float16 for GGUF]",
        ),
    ] = None,
    adapter: Annotated[
        bool, Option("--adapter", help="Write a LoRA run's adapter alone, as PEFT does.")
    ] = False,
    imports: ImportOption = None,
) -> None:
    """Write a model as a folder for transformers or PEFT, or as a GGUF file for llama.cpp."""
    from nnjax import formats
    from nnjax.formats.source import say_if_rounded_twice
    from nnjax.models import LoRA

    out = local_path(out)
    if adapter and dtype:
        raise InputError("An adapter is written in float32. Drop --dtype.")
    start_backend("cpu", host_devices=1)
    loaded = formats.load(source, parts=imported_parts(imports))
    model = loaded.model
    params = loaded.params
    known = loaded.metadata
    options: dict[str, Any] = {"tokenizer": loaded.tokenizer, "family": known.get("family")}
    if adapter:
        base = known.get("source") or known.get("training", {}).get("source")
        if isinstance(model, LoRA) and (not base or formats.loading.is_checkpoint(base)):
            raise InputError(
                f"{source} does not name a base model that PEFT could open. Export it whole, or "
                "call formats.export_adapter with its base."
            )
        formats.export_adapter(out, model, params, base=base, **options)
        show(f"Wrote {out} as a PEFT adapter of {base}.")
        return

    is_gguf = out.suffix.lower() == ".gguf"
    dtype = dtype or ("float16" if is_gguf else known.get("dtype", "float32"))
    kind = formats.export(
        out, model, params, dtype=dtype, generation=known.get("generation"), **options
    )
    if dtype.lower().startswith("q"):
        say_if_rounded_twice(known, dtype.upper())
    tokenizer = "with a tokenizer" if loaded.tokenizer else "without a tokenizer"
    show(f"Wrote {out} as a {kind} in {dtype}, {tokenizer}.")
