"""A server in a child process on loopback, and a plain client for it."""

import http.client
import json
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from nnjax._process import error_log, last_line, start_module
from nnjax.bench.row_format import COUNTERS
from nnjax.errors import NnjaxError

_PATIENCE_SECONDS = 600


@dataclass
class Response:
    """`arrivals` has the seconds from the request to each event that held text."""

    status: int
    tokens: int = 0
    finished: bool = False
    arrivals: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)  # log-probabilities, if they were asked for
    seconds: float = 0.0


class Client:
    def __init__(self, port: int) -> None:
        self._port = port

    def post(self, path: str, body: dict[str, Any] | bytes, leave_after: int = -1) -> Response:
        """Read the whole answer, or leave after this many pieces of a stream."""
        started = time.perf_counter()
        with closing(self._connect()) as connection:
            content = body if isinstance(body, bytes) else json.dumps(body).encode()
            connection.request("POST", path, content, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                result = Response(response.status)
                while len(result.arrivals) != leave_after and (line := response.readline()):
                    if not (text := line.removeprefix(b"data: ").strip()).startswith(b"{"):
                        continue
                    event = json.loads(text)
                    result.tokens += (event.get("usage") or {}).get("completion_tokens", 0)
                    for choice in event.get("choices", ()):
                        result.scores += (choice["logprobs"] or {}).get("token_logprobs", [])
                        result.finished |= bool(choice["finish_reason"])
                        if choice.get("text") or choice.get("delta", {}).get("content"):
                            result.arrivals.append(time.perf_counter() - started)
        result.seconds = time.perf_counter() - started
        return result

    def metrics(self) -> dict[str, float]:
        with closing(self._connect()) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        return {name: float(value) for name, value in re.findall(r"^(\w\S*) (\S+)$", text, re.M)}

    def counters(self) -> dict[str, int]:
        """Those of a row's that the server keeps."""
        found = self.metrics()
        names = {name: f"nnjax_{name}_total" for name in COUNTERS}
        return {name: int(found[metric]) for name, metric in names.items() if metric in found}

    def _connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self._port, timeout=_PATIENCE_SECONDS)


@contextmanager
def server(flags: Sequence[str]) -> Iterator[Client]:
    """`nnjax serve` with these flags, once it is ready."""
    command = "nnjax", "serve", "--host=127.0.0.1", "--port=0", *flags
    with (
        error_log() as log,
        start_module(*command, variables={"NNJAX_API_KEY": ""}, stderr=log) as process,
    ):
        try:
            assert process.stdout is not None
            if not (ready := process.stdout.readline()):
                raise NnjaxError(last_line(log).removeprefix("error: "))
            yield Client(int(ready.rpartition(b":")[2]))
        finally:
            process.kill()
