"""`nnjax serve` and `nnjax chat` as processes."""

import io
import json
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from itertools import cycle

import pytest

import nnjax
from nnjax._printable import printable
from nnjax.cli._app import app
from nnjax.data import CharTokenizer
from nnjax.errors import InputError
from tests.helpers import LLAMA, lively_params, run_nnjax, start_python
from tests.serving.servers import refusal, serving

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


@pytest.mark.parametrize("flags", [(), ("--api-key=sesame",), ("--no-api-key",)])
def test_listening_wider_takes_a_key_unless_told_not_to(parrot, monkeypatch, capsys, flags):
    from nnjax.serving import guards, http_server

    keys = []
    monkeypatch.setattr(guards, "is_loopback", lambda host: False)  # the socket stays on loopback
    monkeypatch.setattr(
        "nnjax.serving.app.create_app", lambda session, settings: keys.append(settings.api_key)
    )
    monkeypatch.setattr(http_server, "run", lambda *_: None)
    monkeypatch.setattr("nnjax.cli._session.keep_compiled_programs", lambda: None)
    app(
        ["serve", f"--model={parrot}", "--host=127.0.0.1", "--port=0", *flags],
        standalone_mode=False,
    )
    printed = re.findall(r"API key: (\S{32,})", capsys.readouterr().err)
    expected = {(): printed, ("--api-key=sesame",): ["sesame"], ("--no-api-key",): [None]}
    assert (keys, bool(printed)) == (expected[flags], not flags)


def test_a_client_that_never_reads_is_held_back_dropped_and_delays_no_exit(parrot):
    body = {"prompt": "a", "n": 64, "logprobs": 20, "max_tokens": 16_000}
    with serving(parrot) as server:
        assert "Stream it" in refusal(server.ask("POST", "/v1/completions", body), 400)["message"]
        with closing(server.open("POST", "/v1/completions", body | {"stream": True})):
            drawn, before = server.wait_for(running=8), None
            while drawn != before:
                time.sleep(1)
                drawn, before = server.metrics(), drawn
                drawn = {name: drawn[name] for name in drawn if name.startswith("tokens")}
                # Of a million, it may draw what the sockets' buffers hold.
                assert drawn.get('tokens_total{kind="completion"}', 0) < 50_000
            server.process.terminate()
            assert server.process.wait(50) == 0  # before the limit on a shutdown
        assert "Traceback" not in server.process.stderr.read()


def test_a_prefix_is_reused_only_by_who_knows_the_whole_exchange_or_has_its_key(parrot):
    with serving(parrot) as server:

        def reused(*texts, **more):
            roles = cycle(["user", "assistant"])
            messages = [{"role": next(roles), "content": text} for text in texts]
            before = server.metrics().get('tokens_total{kind="reused"}', 0)
            body = {"messages": messages, "max_tokens": 3} | more
            assert server.ask("POST", "/v1/chat/completions", body).status == 200
            return server.metrics()['tokens_total{kind="reused"}'] - before

        secret = "My PIN is 1234"
        assert [reused(secret), reused(secret[:-1]), reused(secret), reused(secret, "no", "b")] == [
            0
        ] * 4
        # The template puts a space before the reply, so its tokens are not those that were drawn.
        assert reused(secret, "<b>", "b") == len(f"User: {secret}\nAssistant:")
        assert reused("Mine is 5678", prompt_cache_key="k") == 0
        assert reused("Mine is 5679", prompt_cache_key="other") == 0
        assert reused("Mine is 5670", prompt_cache_key="k") == len("User: Mine is 567")


def test_a_wide_server_answers_to_addresses_and_its_own_name_only():
    from nnjax.serving.guards import Guard
    from nnjax.serving.settings import Settings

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
        ("serve --api-key a --no-api-key", "Drop one"),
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

    lines = ["one", "", "two", "x" * 99, "three", "33", "/reset", "four", "/exit", "five"]
    monkeypatch.setattr(nnjax.TextSession, "stream", listen)
    monkeypatch.setattr("nnjax.cli._session.keep_compiled_programs", lambda: None)
    monkeypatch.setattr(sys, "stdin", io.StringIO("\r\n".join(lines)))
    app(["chat", f"--model={parrot}", "--system=Be", "--max-tokens=7"], standalone_mode=False)
    output, notes = capsys.readouterr()
    said = [[turn["content"] for turn in turns] for turns in heard[1:]]
    reply = "<b>\x1b[2J"
    assert said == [
        ["Be", "one"],
        ["Be", "one", reply, "two"],
        ["Be", "one", reply, "two", reply, "x" * 99],
        ["Be", "one", reply, "two", reply, "three"],
        ["Be", "two", reply, "three", reply, "33"],
        ["Be", "four"],
    ]
    assert output == "<b>\\x1b[2J\n" * 5
    assert "the model reads 96" in notes
    assert notes.count("no longer fit") == 2
    assert notes.count("Cut short by --max-tokens") == 5


@pytest.fixture
def command(monkeypatch, capsys):
    monkeypatch.setattr("nnjax.cli._session.keep_compiled_programs", lambda: None)

    def run(*arguments, typed=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        app(list(map(str, arguments)), standalone_mode=False)
        return capsys.readouterr()

    return run


def test_a_model_that_was_not_taught_to_chat_continues_and_says_so(command, tmp_path):
    source = LLAMA, lively_params(LLAMA), CharTokenizer("abcdefghijklmnopq")
    nnjax.save(tmp_path, *source[:2], tokenizer=source[2])
    output, notes = command("chat", "--model", tmp_path, "--max-tokens=20", "--seed=1", typed="fad")
    assert (
        output
        == nnjax.TextSession(source).generate("fad", max_tokens=20, seed=1, temperature=0.8) + "\n"
    )
    assert "not taught to chat, so it continues each line" in notes


def test_chat_starts_from_the_published_sampling(command, tmp_path):
    from tests.pretrained import edit, saved

    saved(tmp_path)
    edit(tmp_path / "generation_config.json", do_sample=True, top_k=2, temperature=3, top_p=7)
    output, _ = command("chat", "--model", tmp_path, "--seed=1", "--temperature=2", typed="a")
    expected = nnjax.TextSession(tmp_path).chat("a", seed=1, top_k=2, temperature=2)
    assert output == printable(expected.lstrip()) + "\n"


def test_the_commands_take_constraints(command, parrot, tmp_path):
    generate, schema = ("generate", "--model", parrot), '{"const": {"é": 1}}'
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "schema").write_text(schema + "\r\n", encoding=encoding)
        assert command(*generate, "--schema", tmp_path / "schema").out == '{"é": 1}\n'
    assert command(*generate, "--schema", schema).out == '{"é": 1}\n'
    (tmp_path / "grammar").write_bytes(b'# a comment\r\nroot ::= "x" y\r\n\r\ny ::= "y"\r\n')
    assert command(*generate, "--grammar", tmp_path / "grammar").out == "xy\n"
    assert command("chat", "--model", parrot, "--choice=<b", "--choice=no", typed="a").out == "<b\n"
    with pytest.raises(InputError, match="Raise --max-tokens"):
        command(*generate, "--regex=a{9}", "--max-tokens=3")
    with pytest.raises(InputError, match=r"Cannot read none\.json"):
        command(*generate, "--schema=none.json")


def test_ctrl_c_stops_an_answer_and_not_the_chat(parrot):
    command = "-m", "nnjax", "chat", "--model", parrot, "--max-tokens", 10**9, "--mode=continue"
    with start_python(*command, stdin=subprocess.PIPE) as chat:
        try:
            for _ in range(100):  # some signals land inside a call to JAX
                print("hello", file=chat.stdin, flush=True)
                assert chat.stdout.read(3) == "<b>"
                chat.send_signal(signal.SIGINT)
                chat.stdout.readline()
                assert "(Stopped.)\n" in iter(chat.stderr.readline, "")
            assert (chat.communicate(timeout=60)[1], chat.returncode) == ("", 0)
        finally:
            chat.kill()
