"""Who may ask: the Host header, the web origin and the API key. And a count of what was asked."""

import hmac
import ipaddress
import re
import socket
import time
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nnjax.serving._metrics import Metrics
from nnjax.serving.errors import ApiError
from nnjax.serving.settings import Settings


def address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    return found.is_loopback if (found := address(host)) else host.lower() == "localhost"


class Guard:
    """Any web page can make a browser call this machine, by its own name if it controls the DNS."""

    ADVICE = "To allow it, use {}."
    WRONG_KEY = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings
        self._wide = not is_loopback(settings.host)
        names = [settings.host, *settings.hosts]
        if self._wide:
            names.append(socket.gethostname())
        self._names = {name.lower() for name in names}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        settings = self._settings
        host = headers.get("host", "").lower()
        origin = headers.get("origin")
        name = re.sub(r":\d+$", "", host).strip("[]")
        if not (is_loopback(name) or {name, "*"} & self._names or (self._wide and address(name))):
            return self._forbid("This Host is not the server's.", "--allow-host")
        allowed = {f"http://{host}", f"https://{host}", *settings.origins}
        if origin is not None and not {origin.lower(), "*"} & allowed:
            return self._forbid("This web origin is refused.", "--allow-origin")
        if settings.api_key and self._needs_key(scope["path"]):
            scheme, _, key = headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(key.strip().encode(), settings.api_key.encode())
            if not (right and scheme.lower() == "bearer"):
                return ApiError(401, self.WRONG_KEY, code="invalid_api_key")
        return None

    def _needs_key(self, path: str) -> bool:
        return path not in ("/", "/health")

    def _forbid(self, cause: str, flag: str) -> ApiError:
        return ApiError(403, f"{cause} {self.ADVICE.format(flag)}")


class RequestMetrics:
    """Counts and times requests. Only known routes become labels, so their number is bounded."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: Collection[str]) -> None:
        self._app = app
        self._metrics = metrics
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), 500

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            route = scope["path"] if scope.get("path") in self._routes else "other"
            self._metrics.requests.labels(route, status).inc()
            self._metrics.latency.labels(route).observe(time.perf_counter() - started)
