"""`nnjax lesson`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from nnjax.cli._output import command, note, show, show_json
from nnjax.cli._runtime import BackendOption, JsonOption, start_backend

lesson = typer.Typer(help="The course: list its lessons, run one, or copy out its notebooks.")


@lesson.command("list")
def list_lessons(json: JsonOption = False) -> None:
    """Show each lesson's name and question."""
    from nnjax import course

    fields = ("number", "name", "question")
    rows = [{name: getattr(one, name) for name in fields} for one in course.lessons()]
    if json:
        show_json({"lessons": rows})
    else:
        show("\n".join("{number:>2}  {name:<20} {question}".format(**row) for row in rows))


@lesson.command()
def run(
    name: Annotated[str, typer.Argument(help="A lesson's name or number.")],
    backend: BackendOption = "auto",
    seed: Annotated[int, typer.Option(metavar="N", help="For the data and the weights.")] = 0,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For the figures; runs/lessons/NAME.")
    ] = None,
) -> None:
    """Run a lesson's experiment, save its figures, and fail if a claim does not hold."""
    from nnjax.course import _index, _run

    found = _index.find(name)
    note(f"Backend: {start_backend(backend, host_devices=1)}")
    _run.run(found.name, seed=seed, figures=out)
    note(f"\nEvery claim holds. The explanation is in the notebook: {command('lesson', 'copy')}")


@lesson.command()
def copy(
    folder: Annotated[Path, typer.Argument(help="Where to put them.")] = Path("nnjax-course"),
) -> None:
    """Copy the notebooks into a folder, ready for Jupyter. No file is overwritten."""
    from nnjax import course

    copied = len(course.copy_notebooks(folder))
    kept = len(course.lessons()) + 1 - copied
    show(f"Copied {copied} files to {folder}" + f"; kept {kept} that were there" * bool(kept) + ".")
    show(f"Open them with: {shlex.join(['jupyter', 'lab', str(folder.absolute())])}")
