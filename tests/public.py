"""Everything that a program may rely on, a line each. `python -m tests.public` writes it down."""

import dataclasses
import importlib
import inspect
from functools import cached_property
from pathlib import Path

import pytest  # noqa: F401 - without it, nnjax.testing offers no fixtures
import typer

import nnjax
from nnjax.cli._app import app
from nnjax.telemetry.hlo import Hlo

PINNED = Path(__file__).with_name("public.txt")
# nnjax makes these and programs only read them, so they may gain fields.
_RESULTS = {
    *("Backend", "Boundary", "Completion", "Event", "Fetched", "Lesson", "Live", "Program"),
    *("Recording", "Report", "Run", "Runs", "Source", "Tokenizer"),
}
_FIXTURES = ("nnjax.testing.backend", "nnjax.testing.budget")


def lines():
    modules = [name for name in nnjax.__all__ if inspect.ismodule(getattr(nnjax, name))]
    for module in ["nnjax", *(f"nnjax.{name}" for name in modules)]:
        home = importlib.import_module(module)
        for name in home.__all__:
            yield from _describe(f"{module}.{name}", getattr(home, name), module == "nnjax")
    yield from _commands("nnjax", typer.main.get_command(app))


def _describe(name, thing, brief):
    if brief or name in _FIXTURES or not callable(thing):
        yield name
    elif not inspect.isclass(thing):
        yield name + _signature(thing)
    elif issubclass(thing, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in thing.__bases__)}"
    else:
        result = thing.__name__ in _RESULTS
        yield name if result else name + _signature(thing)
        fields = (
            [f.name for f in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        )
        yield from (f"{name}.{field}" for field in fields if result)
        members = vars(Hlo) | vars(thing) if issubclass(thing, Hlo) else vars(thing)
        for member, value in members.items():
            if not member.startswith(("_", "tree_")) and member not in fields:
                method = not isinstance(value, property | cached_property) and callable(
                    getattr(thing, member)
                )
                yield f"{name}.{member}" + (_signature(getattr(thing, member)) if method else "")


def _signature(function):
    def plain(parameter):
        default = parameter.default
        unprintable = callable(default) and default is not parameter.empty
        return parameter.replace(
            annotation=parameter.empty, default=... if unprintable else default
        )

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([plain(each) for each in parameters if each.name != "self"]))


def _commands(name, command):
    for parameter in command.params:
        default = "" if parameter.default in (None, False) else f" = {parameter.default}"
        yield f"$ {name} {' | '.join(parameter.opts + parameter.secondary_opts)}{default}"
    for child, each in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {child}", each)


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in lines()), encoding="utf-8")
