"""`nnjax lab`."""

import os
import signal
from contextlib import closing
from typing import Annotated

from typer import Option

from nnjax._extras import require
from nnjax.cli._output import note, open_browser, show


def lab(
    port: Annotated[int, Option(metavar="P", help="0 takes any free port.")] = 8765,
    browser: Annotated[bool, Option(help="Open the page in your browser.")] = True,
) -> None:
    """Open a local page where lessons run live, and benchmarks are drawn."""
    for package in ("fastapi", "uvicorn", "prometheus_client", "matplotlib"):
        require(package, "lab", "The lab")
    from nnjax.lab._app import HOST, create_app
    from nnjax.lab._runs import Runs
    from nnjax.serving import _server

    def ready(url: str) -> None:
        show(f"The lab is at {url}")
        note("Ctrl-C ends it, and any run that is still going.")
        if browser:
            open_browser(url)

    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with _server.claim(HOST, port) as listener, closing(Runs()) as runs:
        _server.run(create_app(runs), listener, ready)
