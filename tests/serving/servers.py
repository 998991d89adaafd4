"""Real server processes, on loopback."""

import contextlib
import http.client
import json
import re
import time
from dataclasses import dataclass

import pytest

from tests.helpers import start_python


@dataclass
class Server:
    process: object
    port: int
    key: str

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def client(self):
        openai = pytest.importorskip("openai")
        direct = openai.DefaultHttpxClient(trust_env=False)  # through no proxy
        settings = {"api_key": self.key or "none", "max_retries": 0, "http_client": direct}
        return openai.OpenAI(base_url=f"{self.url}/v1", **settings)

    def open(self, method, path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        content = json.dumps(body) if isinstance(body, dict) else body
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, path, content, {"Authorization": f"Bearer {self.key}"} | named)
        return connection

    def ask(self, method, path, body=None, **headers):
        """The response, with its whole `text`."""
        with contextlib.closing(self.open(method, path, body, **headers)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def metrics(self):
        lines = re.findall(r"^nnjax_(\S+) (\S+)$", self.ask("GET", "/metrics").text, re.MULTILINE)
        return {name: float(value) for name, value in lines}

    def wait_for(self, **gauges):
        deadline = time.monotonic() + 60
        while not gauges.items() <= (found := self.metrics()).items():
            assert time.monotonic() < deadline, found
            time.sleep(0.01)
        return found


@contextlib.contextmanager
def serving(source, *flags, key="", command=("serve", "--host", "127.0.0.1"), env=None):
    for package in ("fastapi", "uvicorn", "prometheus_client"):
        pytest.importorskip(package)
    arguments = "-m", "nnjax", *command, "--port", 0, "--model", source, *flags
    with start_python(*arguments, env={"NNJAX_API_KEY": key} | (env or {})) as process:
        try:
            ready = process.stdout.readline()
            assert ready.startswith("Serving"), process.communicate()
            yield Server(process, int(ready.rpartition(":")[2]), key)
        finally:
            process.kill()


def refusal(response, status):
    """The error of a response, which has OpenAI's shape."""
    assert response.status == status, response.text
    error = json.loads(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error
