"""A warm jit call stays in C++, where nothing can be hooked. These keep it out, or hear of it."""

import itertools
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import jax
from jax._src.interpreters import pxla
from jax._src.lib import _jax

from nnjax.telemetry.hooks._patching import Hooks
from nnjax.telemetry.sources import stack

Report = Callable[[Sequence[Any]], None]  # of a run's results

# This setting is part of the fast path's cache key but not of tracing's: a new value hides the
# warm entries, without tracing or compiling anything again, and the old value brings them back.
_dispatch_key = _jax.config.Config("nnjax_dispatch_key", 0, include_in_jit_key=True)
_unused_keys = itertools.count(1)


def hide_warm_calls() -> None:
    """The next call of every jitted function goes through Python. Only while hooks are in."""
    _dispatch_key.set_global(next(_unused_keys))


@jax.tree_util.register_pytree_node_class
class _Reporting:
    """A pytree around a program's results. The fast path runs Python to rebuild it, and only so."""

    def __init__(self, structure: Any, report: Report) -> None:
        self.structure, self.report = structure, report

    def tree_flatten(self) -> tuple[list[int], Any]:
        return [0] * self.structure.num_leaves, self

    @staticmethod
    def tree_unflatten(node: "_Reporting", results: Sequence[Any]) -> Any:
        node.report(results)
        return node.structure.unflatten(results)


class FastPath(Hooks):
    """A call returns to the fast path only if its run left a `report` for the runs to come."""

    def install(self) -> None:
        self.leave_the_fast_path()

    def leave_the_fast_path(self) -> None:
        # A call that another thread began under the old key must still store its fast path.
        begun = set(map(_dispatching, sys._current_frames().values())) - {None}

        @self.around(pxla, "MeshExecutableFastpathData")
        def store(original: Any, executable: Any, structure: Any, *others: Any) -> Any:
            report = getattr(self.thread, "report", None)
            self.thread.report = None
            if begun and _dispatching(sys._getframe()) in begun:
                return original(executable, structure, *others)
            if report is None:
                return None
            return original(executable, jax.tree.structure(_Reporting(structure, report)), *others)

        # A call that outlasts the hooks stores its entry under a key that is never used again.
        hide_warm_calls()
        self.undo.callback(_dispatch_key.set_global, 0)


def _dispatching(frame: FrameType) -> FrameType | None:
    """The innermost jit call that has left the fast path."""
    return next((f for f in stack(frame) if f.f_code.co_name.endswith("cache_miss")), None)
