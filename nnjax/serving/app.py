"""The application: the routes of one session, behind the guards."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from nnjax.errors import NnjaxError
from nnjax.inference import DenseSession, EmbeddingSession, TextSession
from nnjax.serving._metrics import Metrics
from nnjax.serving._page import page
from nnjax.serving._requests import check_model
from nnjax.serving._text_routes import TextRoutes
from nnjax.serving._vector_routes import DenseRoutes, EmbeddingRoutes
from nnjax.serving.errors import ApiError, explain
from nnjax.serving.guards import Guard, RequestMetrics
from nnjax.serving.json_response import Json
from nnjax.serving.settings import Settings

_ROUTES: dict[type, Any] = {
    TextSession: TextRoutes,
    EmbeddingSession: EmbeddingRoutes,
    DenseSession: DenseRoutes,
}


def create_app(
    session: TextSession | EmbeddingSession | DenseSession, settings: Settings
) -> FastAPI:
    """Everything is compiled by the time that this returns."""
    metrics = Metrics(session.counts)
    routes = _ROUTES[type(session)](session, settings, metrics)
    name = settings.names[0]
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "nnjax"}
    chat_page = page()

    async def health(request: Request) -> Response:
        if not routes.worker.is_alive():
            raise ApiError(503, "The model has stopped. The server's log has the cause.")
        return Json({"status": "ok", "backend": session.backend.name} | routes.facts)

    async def models(request: Request) -> Response:
        return Json({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        check_model(request.path_params["name"], settings)
        return Json(card)

    async def report(request: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def chat(request: Request) -> Response:
        return chat_page

    async def refuse(request: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):
            return explain(error).response()
        advice = f"{error.detail}. This model takes POST at {', '.join(routes.posts)}."
        return Json(ApiError(error.status_code, advice).body, error.status_code, error.headers)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        try:
            yield
        finally:
            routes.worker.close()

    handlers: Any = dict.fromkeys((ApiError, NnjaxError, HTTPException, Exception), refuse)
    app = FastAPI(openapi_url=None, lifespan=lifespan, exception_handlers=handlers)
    gets = {"/health": health, "/metrics": report, "/v1/models": models}
    gets["/v1/models/{name:path}"] = model
    if isinstance(routes, TextRoutes):
        gets["/"] = chat
    for method, table in (("GET", gets), ("POST", routes.posts)):
        for path, endpoint in table.items():
            app.add_route(path, endpoint, [method])
    app.add_middleware(Guard, settings)
    if settings.origins:  # outside the guard, since a browser's preflight carries no key
        app.add_middleware(CORSMiddleware, settings.origins, ["GET", "POST"], ["*"])
    app.add_middleware(RequestMetrics, metrics, {*gets, *routes.posts})
    return app
