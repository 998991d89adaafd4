import gc
import json
import signal
import sys
from pathlib import Path

import jax
import pytest

from nnjax.cli import main
from tests.helpers import TEXT


class Command:
    """The command line, run in this process, in a folder that holds text.txt."""

    def __init__(self, capsys, monkeypatch):
        self.capsys, self.monkeypatch = capsys, monkeypatch

    def __call__(self, *arguments, status=0):
        self.monkeypatch.setattr(sys, "argv", ["nnjax", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        captured = self.capsys.readouterr()
        assert (exit.value.code or 0) == status, captured
        return captured

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json").out)

    def error(self, *arguments, status=1):
        """The last line of a refusal."""
        output, errors = self(*arguments, status=status)
        assert output == ""
        assert errors.count("error: ") == 1
        return errors[errors.index("error: ") :].rstrip()


@pytest.fixture
def cli(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    jax.devices()  # started now, JAX keeps its devices whatever a command asks for
    platforms, thresholds = jax.config.values["jax_platforms"], gc.get_threshold()
    handler = signal.getsignal(signal.SIGTERM)
    yield Command(capsys, monkeypatch)
    jax.config.update("jax_platforms", platforms)
    gc.set_threshold(*thresholds)
    signal.signal(signal.SIGTERM, handler)
