"""Leaves that are split over devices go through Orbax, so that no host ever holds them whole."""

import importlib.util
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from nnjax._extras import require
from nnjax._tree import Tree, is_key
from nnjax.errors import CheckpointError
from nnjax.formats._trees import Outline
from nnjax.runtime import Backend


def orbax() -> Any:
    return require("orbax.checkpoint", "cluster", "A sharded checkpoint")


def is_split(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not is_key(leaf) and not leaf.is_fully_replicated


def within_a_process(tree: Tree) -> tuple[Tree, bool]:
    """The tree with what is split between processes on the host, and whether this one leads."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]

    def gathered(leaf: Any) -> Any:
        if not is_split(leaf) or leaf.is_fully_addressable:
            return leaf
        return multihost_utils.process_allgather(leaf, tiled=True)

    leads = all(leaf.is_fully_addressable for leaf in arrays) or jax.process_index() == 0
    return jax.tree.map(gathered, tree), leads


class Shards:
    """The split leaves of one save. If the trees span processes, each runs the save in step."""

    def __init__(self, trees: Tree) -> None:
        arrays = [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.Array)]
        self._joint = not all(leaf.is_fully_addressable for leaf in arrays)
        # Orbax waits for every process of a job. One that holds a whole leaf can fetch it instead.
        self._takes_local = jax.process_count() == 1 and bool(importlib.util.find_spec("orbax"))
        self.leads = not self._joint or jax.process_index() == 0  # writes the other files
        self.leaves: dict[str, jax.Array] = {}

    def take(self, leaf: Any) -> Outline | None:
        """The leaf's entry in the manifest, if it is stored here."""
        if not self._takes(leaf):
            return None
        key = f"leaf{len(self.leaves)}"
        self.leaves[key] = leaf
        layout = {"dtype": leaf.dtype.name, "shape": list(leaf.shape)}
        return {"shards": key, "sum32": _checksum(leaf)} | layout

    def fetch_others(self, tree: Tree) -> Tree:
        """The tree with the arrays that are not stored here on the host, all fetched at once."""
        leaves, structure = jax.tree.flatten(tree)
        others = {
            n: leaf
            for n, leaf in enumerate(leaves)
            if isinstance(leaf, jax.Array) and not (is_key(leaf) or self._takes(leaf))
        }
        for n, array in jax.device_get(others).items():
            leaves[n] = array
        return jax.tree.unflatten(structure, leaves)

    def _takes(self, leaf: Any) -> bool:
        return is_split(leaf) and (self._takes_local or not leaf.is_fully_addressable)

    def name(self) -> str:
        """A new folder's, the same in every process."""
        random = np.frombuffer(secrets.token_bytes(6), np.uint8)
        agreed = multihost_utils.broadcast_one_to_all(random) if self._joint else random
        return f"shards-{bytes(agreed.tolist()).hex()}"

    def write(self, path: Path) -> None:
        ocp = orbax()
        self.meet()  # the leader has claimed the folder
        try:
            ocp.Checkpointer(ocp.PyTreeCheckpointHandler()).save(path.absolute(), self.leaves)
        except ValueError as error:  # how TensorStore reports a full disk
            raise OSError(_first_line(error)) from None

    def meet(self) -> None:
        """Wait for the other processes."""
        if self._joint:
            multihost_utils.sync_global_devices("nnjax.save")


def reader(path: Path, outlines: Any, onto: Backend | None) -> Callable[[Outline], Any]:
    """Read the outlines' split leaves, to the host or sharded anew, and give a checked look-up."""
    ocp = orbax()

    def how(entry: Outline) -> Any:
        if onto is None:
            return ocp.RestoreArgs(restore_type=np.ndarray)
        like = jax.ShapeDtypeStruct(tuple(entry["shape"]), entry["dtype"])
        return ocp.ArrayRestoreArgs(sharding=onto.sharding_of(entry["leaf"], like))

    def is_entry(node: Any) -> bool:
        return isinstance(node, dict) and isinstance(node.get("shards"), str)

    entries = filter(is_entry, jax.tree.leaves(outlines, is_leaf=is_entry))
    wanted = {entry["shards"]: how(entry) for entry in entries}
    path.stat()
    try:
        # The handler alone: a Checkpointer would wait for processes that may not be reading.
        leaves = ocp.PyTreeCheckpointHandler().restore(
            path.absolute(), args=ocp.args.PyTreeRestore(restore_args=wanted)
        )
    except jax.errors.JaxRuntimeError:
        raise
    except Exception as error:  # Orbax raises nothing narrower
        raise CheckpointError(
            f"{path} is damaged ({_first_line(error)}). Restore it from a copy."
        ) from None

    def look_up(entry: Outline) -> Any:
        leaf = leaves[entry["shards"]]
        found = leaf.dtype.name, list(leaf.shape), _checksum(leaf)
        if found != (entry["dtype"], entry["shape"], entry["sum32"]):
            raise CheckpointError(
                f"{path}: the leaf {entry['leaf']!r} has changed since it was saved. "
                "Restore it from a copy."
            )
        return leaf

    return look_up


def _checksum(leaf: Any) -> int:
    """The sum of the entries' bits, which unlike a CRC is the same however the leaf is split."""
    bits = f"uint{8 * min(leaf.dtype.itemsize, 4)}"
    if isinstance(leaf, np.ndarray):
        return int(np.ascontiguousarray(leaf).view(bits).sum(dtype=np.uint32))
    return int(jax.device_get(_sum_of_bits(leaf, bits)))


_sum_of_bits = jax.jit(lambda x, bits: jnp.sum(x.view(bits), dtype=jnp.uint32), static_argnums=1)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:160]
