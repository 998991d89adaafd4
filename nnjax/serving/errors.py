"""Errors in the shape of OpenAI's."""

import logging
from typing import Any

from nnjax.errors import InputError, NnjaxError
from nnjax.serving.json_response import Json

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """`param` is the request's field that is at fault."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Json:
        return Json(self.body, self.status, _HEADERS.get(self.status))


def explain(error: Exception) -> ApiError:
    """What a client is told. An error that nobody foresaw goes to the log alone."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, NnjaxError):
        return ApiError(400 if isinstance(error, InputError) else 500, str(error))
    logging.getLogger(__name__).error("A request failed", exc_info=error)
    return ApiError(500, "The server failed on this request. Its log has the cause.")


def busy() -> ApiError:
    advice = "The queue is full. Try again shortly, or start the server with a larger --queue."
    return ApiError(429, advice, code="rate_limit_exceeded")


def too_long(param: str, size: str, limit: str) -> ApiError:
    message = f"The {param} field has {size}, and the limit is {limit}. Shorten it."
    return ApiError(400, message, param, "context_length_exceeded")
