"""`nnjax serve`."""

import os
import secrets
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from nnjax._extras import require
from nnjax.cli._output import note, show
from nnjax.cli._parts import ImportOption
from nnjax.cli._runtime import BackendOption, ModelOption
from nnjax.cli._session import (
    CacheOption,
    DraftOption,
    PlacementOption,
    SessionFlags,
    TilesOption,
    WeightsOption,
)
from nnjax.errors import InputError

if TYPE_CHECKING:
    from nnjax.serving.settings import Settings

Names = list[str] | None


def serve(
    model: ModelOption,
    host: Annotated[str, Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="P", help="0 takes any free port.")] = 8000,
    name: Annotated[
        str | None, Option(metavar="TEXT", help="The model's id.  [default: from SOURCE]")
    ] = None,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="NNJAX_API_KEY", help="Clients must send it.")
    ] = None,
    no_api_key: Annotated[
        bool, Option("--no-api-key", help="Let anyone ask, even beyond loopback.")
    ] = False,
    allow_host: Annotated[
        Names, Option(metavar="NAME", help="Another name of this server. May be repeated.")
    ] = None,
    allow_origin: Annotated[
        Names, Option(metavar="URL", help="A web origin that may call it. May be repeated.")
    ] = None,
    slots: Annotated[int, Option(metavar="N", help="Texts that are generated at once.")] = 8,
    queue: Annotated[int, Option(metavar="N", help="More may wait; the rest get 429.")] = 128,
    context: Annotated[
        int | None, Option(metavar="N", help="Tokens a slot.  [default: the model's, up to 4096]")
    ] = None,
    max_tokens: Annotated[
        int, Option(metavar="N", help="The longest answer that may be asked for.")
    ] = 16_384,
    weights: WeightsOption = "auto",
    cache: CacheOption = "auto",
    draft: DraftOption = None,
    placement: PlacementOption = None,
    tiles: TilesOption = None,
    imports: ImportOption = None,
    backend: BackendOption = "auto",
) -> None:
    """Serve a model over HTTP, with OpenAI's protocol."""
    from nnjax.serving.settings import Settings

    if api_key and no_api_key:
        raise InputError("--no-api-key is given with --api-key or NNJAX_API_KEY. Drop one.")
    settings = Settings(
        names=[name] if name else names_for(model),
        host=host,
        api_key=api_key,
        hosts=allow_host or (),
        origins=[origin.lower().rstrip("/") for origin in allow_origin or ()],
        slots=slots,
        queue=queue,
        context=context,
        max_tokens=max_tokens,
    )
    flags = SessionFlags(weights, tiles, imports, cache, draft, placement)
    run_server(model, settings, port, flags, backend, keyless=no_api_key)


def names_for(source: str) -> list[str]:
    """A path is listed by its last part, and also answers to itself as it was typed."""
    return [Path(os.path.abspath(source)).name, source] if os.path.exists(source) else [source]


def run_server(
    source: str,
    settings: "Settings",
    port: int,
    flags: SessionFlags,
    backend: str,
    chat: Callable[[str], object] | None = None,
    *,
    keyless: bool = False,
) -> None:
    """With `chat`, the model must be a language model, and `chat` is given the page's URL."""
    for package in ("fastapi", "uvicorn", "prometheus_client"):
        require(package, "serve", "The server")
    from nnjax.inference import TextSession
    from nnjax.inference.any_session import open_any
    from nnjax.serving import http_server
    from nnjax.serving.app import create_app
    from nnjax.serving.guards import is_loopback

    def ready(url: str) -> None:
        show(f"Serving {settings.names[0]} on {where.name} at {url}")
        if chat:
            chat(url)

    with http_server.claim(settings.host, port) as listener:
        exposed = not (settings.api_key or is_loopback(listener.getsockname()[0]))
        if exposed and keyless:
            note(f"warning: anyone who can reach {settings.host} can use this server.")
        elif exposed:
            settings = replace(settings, api_key=f"nnjax-{secrets.token_hex(24)}")
            note(f"API key: {settings.api_key}")
            note("Others can reach this address, so clients must send it. --api-key sets your own.")
        where = flags.start_backend(backend)
        kind: Any = TextSession if chat else open_any
        session = flags.open(kind, source, where)
        note("Compiling, so that no request has to.")
        http_server.run(create_app(session, settings), listener, ready)
