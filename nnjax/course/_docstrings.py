"""The docstrings of Python's standard library, read from its source without importing it."""

import ast
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from nnjax.course._datasets import Columns, hold_out
from nnjax.errors import NnjaxError

_MODULES = {
    "debugging": "bdb dis doctest inspect pdb profile pstats trace traceback unittest",
    "files": "_pyio fileinput glob gzip lzma os pathlib posixpath shutil tarfile tempfile zipfile",
    "mail": "email imaplib mailbox poplib smtplib",
    "network": "asyncio ftplib http ipaddress selectors socket socketserver ssl urllib wsgiref",
    "numbers": "_pydecimal fractions numbers random statistics",
}
TOPICS = tuple(_MODULES)
_TOPIC_OF = {name: n for n, names in enumerate(_MODULES.values()) for name in names.split()}
_LEFT_OUT = {"distutils", "encodings", "idlelib", "lib2to3", "pydoc_data", "test", "tests"}


def docstrings(seed: int = 0, *, with_topic: bool = False) -> tuple[Columns, Columns]:
    """The `name` and `text` of functions and classes; a fifth are held out, and no text repeats.

    `with_topic` keeps only the modules of one of `TOPICS`, and adds its index as `topic`. The
    docstrings are the Python Software Foundation's, and differ a little between its versions.
    """
    rows = {}
    for module in sorted(_TOPIC_OF if with_topic else sys.stdlib_module_names - _LEFT_OUT):
        for name, text in _read(module):
            rows[text.lower()] = name, text, _TOPIC_OF.get(module)
    if len(rows) < 1000:
        raise NnjaxError(
            f"Found only {len(rows)} docstrings. Use a Python that ships its library's .py files."
        )
    names, texts, topics = np.array(list(rows.values()), object).T
    columns = {"name": names, "text": texts}
    return hold_out(columns | ({"topic": topics.astype(np.int32)} if with_topic else {}), seed, 0.2)


@cache
def _read(module: str) -> list[tuple[str, str]]:
    home, found = Path(sysconfig.get_path("stdlib")), list[tuple[str, str]]()
    for path in [*home.glob(f"{module}.py"), *sorted((home / module).rglob("*.py"))]:
        if not _LEFT_OUT & set(path.relative_to(home).parts):
            found += _documented(ast.parse(path.read_bytes()).body)
    return found


def _documented(body: list[ast.stmt]) -> Iterator[tuple[str, str]]:
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            words = (ast.get_docstring(node) or "").partition(">>>")[0].split()
            if len(words) >= 5:
                yield node.name, " ".join(words)
            yield from _documented(node.body)
