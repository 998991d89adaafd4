"""The docstrings of Python's standard library, read from its source without importing it."""

import ast
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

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
    """The docstrings of the standard library's functions and classes. No text repeats.

    They are the Python Software Foundation's, and differ a little between its versions.

    Args:
        seed: chooses the fifth that is held out.
        with_topic: keep only the modules of one of `TOPICS`, and add its index as `topic`.

    Returns:
        The training set and the held-out one, each with a `name` and a `text` for each row.

    >>> train, held_out = docstrings(with_topic=True)
    >>> list(train)
    ['name', 'text', 'topic']
    """
    rows = {}
    for module in sorted(_TOPIC_OF if with_topic else sys.stdlib_module_names - _LEFT_OUT):
        for name, text in _texts(module):
            rows[text.lower()] = name, text, _TOPIC_OF.get(module)
    if len(rows) < 1000:
        raise NnjaxError(
            f"Found only {len(rows)} docstrings. Use a Python that ships its library's .py files."
        )
    names, texts, topics = np.array(list(rows.values()), object).T
    columns = {"name": names, "text": texts}
    if with_topic:
        columns["topic"] = topics.astype(np.int32)
    return hold_out(columns, seed, 0.2)


def call_graph() -> tuple[Columns, NDArray[np.int32]]:
    """Which functions and classes of Python's standard library call which.

    An edge joins two if the code of one calls the other's name, and nothing else in `TOPICS`'
    modules is documented under that name. Those with no edge are left out.

    Returns:
        The `name`, `text` and `topic` of each node, and the edges [m, 2].

    >>> nodes, edges = call_graph()
    >>> list(nodes), edges.shape[1]
    (['name', 'text', 'topic'], 2)
    """
    found = [(each, _TOPIC_OF[module]) for module in sorted(_TOPIC_OF) for each in _read(module)]
    named = Counter(each.name for each, _ in found)
    numbers = {each.name: n for n, (each, _) in enumerate(found) if named[each.name] == 1}
    pairs = {
        (min(n, numbers[name]), max(n, numbers[name]))
        for n, (each, _) in enumerate(found)
        for name in _mentions(each.node) & numbers.keys() - {each.name}
    }
    kept, edges = np.unique(sorted(pairs), return_inverse=True)
    rows = [(each.name, each.text, topic) for each, topic in found]
    names, texts, topics = np.array(rows, object)[kept].T
    nodes = {"name": names, "text": texts, "topic": topics.astype(np.int32)}
    return nodes, edges.reshape(-1, 2).astype(np.int32)


class _Documented(NamedTuple):
    name: str
    text: str
    node: ast.AST


def _mentions(node: ast.AST) -> set[str]:
    """The functions and methods that it calls."""
    called = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return {getattr(each, "id", None) or getattr(each, "attr", "") for each in called}


def _read(module: str) -> Iterator[_Documented]:
    home = Path(sysconfig.get_path("stdlib"))
    for path in [*home.glob(f"{module}.py"), *sorted((home / module).rglob("*.py"))]:
        if not _LEFT_OUT & set(path.relative_to(home).parts):
            yield from _documented(ast.parse(path.read_bytes()).body)


@cache
def _texts(module: str) -> list[tuple[str, str]]:
    return [(name, text) for name, text, _ in _read(module)]


def _documented(body: list[ast.stmt]) -> Iterator[_Documented]:
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            words = (ast.get_docstring(node) or "").partition(">>>")[0].split()
            if len(words) >= 5:
                yield _Documented(node.name, " ".join(words), node)
            yield from _documented(node.body)
