"""Which lessons there are, and where their files lie."""

import ast
import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnjax._checks import check_int, check_number
from nnjax._paths import local_path
from nnjax.course.cells import Cell, read_cells, with_solutions
from nnjax.errors import InputError

# A wheel holds the two folders inside this package; a checkout, at its root.
_HERE = Path(__file__).parent
_HOME = _HERE if (_HERE / "lessons").is_dir() else _HERE.parent.parent


@dataclass(frozen=True)
class Lesson:
    """One question, and the script that answers it."""

    number: int
    name: str
    question: str
    script: Path
    notebook: Path

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """The `default`, `low`, `high` and `about` of each `course.setting` in the script."""
        found = {}
        for call in self._calls("setting"):
            name, default = map(ast.literal_eval, call.args)
            bounds = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
            found[name] = {"default": default} | bounds
        return found

    @property
    def solutions(self) -> Path:
        """The script that solves its exercises, going on from its last cell."""
        return self.script.parent / "solutions" / self.script.name

    def _cells(self) -> list[Cell]:
        """As the notebook and the lab show them."""
        solutions = read_cells(self.solutions) if self.solutions.exists() else []
        return with_solutions(read_cells(self.script), solutions)

    def _host_devices(self) -> int:
        return max((ast.literal_eval(x.args[0]) for x in self._calls("host_devices")), default=1)

    def _calls(self, *names: str) -> list[ast.Call]:
        wanted = [f"course.{name}" for name in names]
        tree = ast.parse(self.script.read_bytes())
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
        return [call for call in calls if ast.unparse(call.func) in wanted]

    def _values(self, given: Mapping[str, float]) -> dict[str, float]:
        """Every setting's value, once those that were given have been checked."""
        known = self.settings
        for name, value in given.items():
            if name not in known:
                others = f"It has {', '.join(known)}." if known else "It has none."
                raise InputError(f"The {self.name} lesson has no setting {name!r:.40}. {others}")
            low, high = known[name]["low"], known[name]["high"]
            if isinstance(known[name]["default"], int):
                check_int(name, value, int(low), high)
            else:
                check_number(name, value, at_least=low, at_most=high)
        return {name: given.get(name, each["default"]) for name, each in known.items()}


def lessons() -> list[Lesson]:
    """List the course.

    Returns:
        Each `Lesson`, in order.

    >>> lessons()[0].name
    'jax'
    """
    found = []
    for script in sorted((_HOME / "lessons").glob("[0-9][0-9]-*.py")):
        number, name = script.stem.split("-", 1)
        title = script.read_text(encoding="utf-8").splitlines()[1].strip("# ")
        notebook = _HOME / "notebooks" / f"{script.stem}.ipynb"
        found.append(Lesson(int(number), name, title, script, notebook))
    return found


def find(name: str) -> Lesson:
    """The lesson of this name or number."""
    known = {lesson.name: lesson for lesson in lessons()}
    for lesson in known.values():
        number = str(lesson.number)
        stem = lesson.script.stem
        if name in (lesson.name, number, number.zfill(2), stem, f"{number}-{lesson.name}"):
            return lesson
    guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, known, 1))
    raise InputError(f"There is no lesson {name!r:.80}.{guess} `nnjax lesson list` shows them all.")


def copy_notebooks(folder: str | os.PathLike[str]) -> list[Path]:
    """Copy the notebooks and their index page into a folder.

    A file that is already there is left as it is, since it may hold a learner's work.

    Args:
        folder: it is made if need be.

    Returns:
        The new files.

    >>> [path.name for path in copy_notebooks("my-course")[:2]]
    ['README.md', '00-jax.ipynb']
    """
    folder = local_path(folder)
    copied = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for source in [_HOME / "notebooks/README.md", *(lesson.notebook for lesson in lessons())]:
            target = folder / source.name
            if not os.path.lexists(target):
                partial = target.with_name(f".{target.name}.partial")
                partial.write_bytes(source.read_bytes())
                copied.append(partial.replace(target))
    except OSError as error:
        raise InputError(
            f"Cannot copy the notebooks to {folder}: {error.strerror}. Name another folder."
        ) from None
    return copied
