"""The lab's routes. They serve its own page, and are not public."""

import json
from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool

from nnjax.bench import row_format
from nnjax.errors import InputError, NnjaxError
from nnjax.lab._book import pages
from nnjax.lab._catalog import Catalog
from nnjax.lab.runs import LabRuns
from nnjax.serving.errors import ApiError, explain
from nnjax.serving.guards import Guard
from nnjax.serving.json_response import Json
from nnjax.serving.settings import Settings

HOST = "127.0.0.1"
_MOST_ORDER_BYTES = 4096
_PAGE = Path(__file__).with_name("page")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


class _Guard(Guard):
    """The page's own files are no secret. It sends the token of its link as a key."""

    ADVICE = "Open the address that it printed."
    WRONG_KEY = "The lab needs its token. Open the whole link that `nnjax lab` printed."

    def _needs_key(self, path: str) -> bool:
        return path.startswith("/api/")


def create_app(runs: LabRuns, token: str) -> FastAPI:
    """The caller closes `runs` when the server has ended."""
    app = FastAPI(openapi_url=None)
    catalog = Catalog()
    files = {path.name: path for path in _PAGE.iterdir() if path.suffix in _TYPES}
    for kind in (ApiError, NnjaxError):
        app.add_exception_handler(kind, lambda _, error: explain(error).response())

    @app.middleware("http")
    async def headers(request: Request, rest: Callable[[Request], Awaitable[Response]]) -> Response:
        response = await rest(request)
        response.headers.update(_HEADERS)
        return response

    app.add_middleware(_Guard, settings=Settings(names=(), host=HOST, api_key=token))

    @app.get("/api/catalog")
    def offer() -> Response:
        return Json(catalog.to_json())

    @app.get("/api/backends")
    def backends() -> Response:
        return Json(catalog.backends())

    @app.get("/api/lessons/{name}")
    def lesson(name: str) -> Response:
        return Json(pages(catalog.lesson(name)))

    @app.get("/api/runs")
    def every_run() -> Response:
        return Json([run.summary() for run in runs.all()])

    @app.post("/api/runs")
    async def start(request: Request) -> Response:
        try:
            asked = json.loads(await _body(request, _MOST_ORDER_BYTES, "A request", "4 kB"))
        except (ValueError, RecursionError):
            raise InputError("The body is not JSON. Send one object.") from None
        run = await run_in_threadpool(lambda: runs.start(*catalog.accept(asked)))
        return Json(run.summary(), 201)

    @app.get("/api/runs/{id}")
    def events(id: str, after: int = 0) -> Response:
        run = runs.get(id)
        summary = run.summary()  # first: once it says that the run is over, no event is to come
        return Json(summary | {"events": run.events[max(after, 0) :]})

    @app.post("/api/runs/{id}/cancel")
    def cancel(id: str) -> Response:
        run = runs.get(id)
        run.cancel()
        return Json(run.summary())

    @app.post("/api/results")
    async def add_results(request: Request, name: str = "The file") -> Response:
        name = name[:100]
        most = f"{row_format.MOST_BYTES // 2**20} MiB"
        content = await _body(request, row_format.MOST_BYTES, name, most)
        rows = await run_in_threadpool(row_format.parse, content, name)
        run = runs.add({"kind": "file", "name": name}, map(row_format.Row.to_json, rows))
        return Json(run.summary(), 201)

    @app.get("/")
    @app.get("/{name}")
    def page(name: str = "index.html") -> Response:
        if name not in files:
            raise ApiError(404, "There is no such file.")
        return Response(files[name].read_bytes(), media_type=_TYPES[files[name].suffix])

    return app


async def _body(request: Request, limit: int, what: str, in_words: str) -> bytes:
    content = bytearray()
    async for piece in request.stream():
        content += piece
        if len(content) > limit:
            raise ApiError(413, f"{what} may have at most {in_words}. Send less.")
    return bytes(content)
