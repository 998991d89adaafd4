"""The chat page, and the Markdown that it shows."""

import base64
import hashlib
from pathlib import Path

from fastapi import Response
from fastapi.responses import HTMLResponse
from markdown_it import MarkdownIt

_FILES = Path(__file__).with_name("page")
# HTML in an answer stays text, a link cannot run a script, and an image is never fetched.
_MARKDOWN = MarkdownIt("js-default", {"breaks": True, "maxNesting": 20}).disable("image")


def page() -> Response:
    """One document, under a policy that runs its own script and style and nothing else."""
    html = (_FILES / "index.html").read_text(encoding="utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
    for kind, name in (("script", "chat.js"), ("style", "chat.css")):
        code = (_FILES / name).read_text(encoding="utf-8")
        html = html.replace(f"<{kind}></{kind}>", f"<{kind}>{code}</{kind}>")
        digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
        policy += f"; {kind}-src 'sha256-{digest}'"
    return HTMLResponse(html, headers={"Content-Security-Policy": policy})


def render(text: str) -> str:
    return str(_MARKDOWN.render(text))
