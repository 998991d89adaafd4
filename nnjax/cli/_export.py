"""`nnjax export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from nnjax.cli._output import show
from nnjax.cli._runtime import SourceArgument, start_backend


def export(
    source: SourceArgument, out: Annotated[Path, Option(metavar="DIR", help="A new folder.")]
) -> None:
    """Write a language model as a folder that Hugging Face's transformers loads."""
    from nnjax import formats

    start_backend("cpu", host_devices=1)
    loaded = formats.load(source)
    architecture = formats.export(out, loaded.model, loaded.params, tokenizer=loaded.tokenizer)
    show(f"Wrote {out} as a {architecture}, with{'' if loaded.tokenizer else 'out'} a tokenizer.")
