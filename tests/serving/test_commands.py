"""`nnjax serve` and `nnjax chat` as processes."""

import io
import json
import signal
import socket
import subprocess
import sys

import pytest

import nnjax
from nnjax.cli import _serve
from nnjax.cli._app import app
from nnjax.errors import InputError, NnjaxError
from tests.helpers import run_nnjax, start_python
from tests.serving.servers import serving

pytest.importorskip("fastapi")


def test_sigterm_finishes_the_running_requests_and_takes_no_more(parrot):
    with serving(parrot, "--slots=1") as server:
        request = {"prompt": "a", "max_tokens": 700}
        connections = [server.open("POST", "/v1/completions", request) for _ in range(2)]
        server.wait_for(running=1, waiting=1)
        server.process.terminate()
        for connection in connections:
            answer = json.load(connection.getresponse())
            assert answer["choices"][0]["text"] == "<b>\x1b[2J" * 100
            connection.close()
        assert server.process.wait(60) == 0
        assert "warning" not in server.process.stderr.read()


def test_a_busy_port_is_one_line_before_any_model_is_opened():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        done = run_nnjax("serve", "--model=none", "--host=127.0.0.1", "--port", port, status=1)
    assert done.stderr == f"error: Port {port} on 127.0.0.1 is in use. Choose another --port.\n"


@pytest.mark.parametrize(("key", "warned"), [(None, True), ("sesame", False)])
def test_listening_wider_without_a_key_is_warned_of(monkeypatch, capsys, key, warned):
    from nnjax.serving import _guards

    monkeypatch.setattr(_guards, "is_loopback", lambda host: False)  # the socket stays on loopback
    with pytest.raises(NnjaxError, match="backend"):
        _serve.serve("none", host="127.0.0.1", port=0, api_key=key, backend="no such backend")
    assert ("Set --api-key" in capsys.readouterr().err) == warned


def test_a_wide_server_answers_to_addresses_and_its_own_name_only():
    from nnjax.serving._guards import Guard
    from nnjax.serving._settings import Settings

    guard = Guard(None, Settings(names=["m"], host="192.0.2.1"))  # which opens no socket
    for host, refused in (("192.0.2.7:80", False), (socket.gethostname(), False), ("a.test", True)):
        scope = {"path": "/health", "headers": [(b"host", host.encode())]}
        assert bool(guard._refusal(scope)) == refused


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("serve --slots 0", "--slots must be"),
        ("serve --port 70000", "--port must be"),
        ("serve --api-key é", "must be ASCII"),
        ("chat --web --seed 1", "--seed does nothing"),
        ("chat --port 1", "--port needs --web"),
        ("chat --temperature -1", "temperature must be"),
    ],
)
def test_a_wrong_flag_is_refused_before_any_model_is_opened(flags, cause):
    with pytest.raises(InputError, match=cause):
        app([*flags.split(), "--model", "none"], standalone_mode=False)


def test_a_chat_remembers_what_fits_and_prints_no_control_code(parrot, monkeypatch, capsys):
    heard, stream = [], nnjax.TextSession.stream

    def listen(session, turns, **options):
        heard.append(turns)
        return stream(session, turns, **options)

    lines = ["one", "", "two", "x" * 99, "three", "/reset", "four", "/exit", "five"]
    monkeypatch.setattr(nnjax.TextSession, "stream", listen)
    monkeypatch.setattr("nnjax.cli._chat.keep_compiled_programs", lambda: None)
    monkeypatch.setattr(sys, "stdin", io.StringIO("\r\n".join(lines)))
    app(["chat", f"--model={parrot}", "--system=Be", "--max-tokens=7"], standalone_mode=False)
    output, notes = capsys.readouterr()
    said = [[turn["content"] for turn in turns] for turns in heard[1:]]
    reply = "<b>\x1b[2J"
    assert said == [
        ["Be", "one"],
        ["Be", "one", reply, "two"],
        ["Be", "two", reply, "three"],
        ["Be", "four"],
    ]
    assert output == "<b>\\x1b[2J\n" * 4
    assert "the model reads 96" in notes
    assert notes.count("no longer fit") == 1


def test_ctrl_c_stops_an_answer_and_not_the_chat(parrot):
    command = "-m", "nnjax", "chat", "--model", parrot, "--max-tokens", 10**9
    with start_python(*command, stdin=subprocess.PIPE) as chat:
        try:
            for _ in range(2):
                print("hello", file=chat.stdin, flush=True)
                assert chat.stdout.read(3) == "<b>"
                chat.send_signal(signal.SIGINT)
                chat.stdout.readline()
                assert "(Stopped.)\n" in iter(chat.stderr.readline, "")
            assert (chat.communicate(timeout=60)[1], chat.returncode) == ("", 0)
        finally:
            chat.kill()
