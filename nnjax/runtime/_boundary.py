"""The batch boundary: data goes in by `put`, comes out by `fetch`, and is awaited once."""

from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Sharding

from nnjax._tree import Tree, is_key, map_named, named_leaves
from nnjax.errors import InputError, NnjaxError
from nnjax.runtime.backend import Backend, select_backend
from nnjax.telemetry import Counts

_PENDING = object()


class Fetched:
    """A tree on its way to the host. `value` is there once its boundary has closed."""

    def __init__(self) -> None:
        self._value: Tree = _PENDING

    @property
    def value(self) -> Tree:
        """The tree as NumPy arrays that the caller owns. Typed keys stay keys."""
        if self._value is _PENDING:
            raise NnjaxError(
                "This value has not been fetched: read it after its `with nnjax.batch(...)` "
                "block has ended without an error."
            )
        return self._value


class Boundary:
    """One round trip to a backend. Open it with `nnjax.batch`."""

    def __init__(self, backend: Backend, counts: Counts) -> None:
        self.backend = backend
        self.counts = counts
        self._fetches: list[tuple[Fetched, Tree, bool]] = []
        self._waits: list[Tree] = []
        self._open = False

    def put(self, tree: Tree, *, split: bool = False, sharded: bool = False) -> Tree:
        """Place a tree on the backend, by default whole on each device.

        `split` is for a batch: the devices share its rows, and each process gives only its own.
        `sharded` is for parameters, as in `Backend.sharded`; each process gives them whole.
        """
        self._require_open()
        if split and sharded:
            raise InputError("A tree is either split by rows or sharded; ask for only one.")
        return map_named(lambda name, leaf: self._put(name, leaf, split, sharded), tree)

    def fetch(self, tree: Tree, *, copy: bool = True) -> Fetched:
        """Ask for a tree. Nothing waits, and nothing is read, until the boundary closes.

        What is spread over several processes comes back whole, and all of them must ask for it.
        Without `copy` the arrays are JAX's own read-only ones, so the host holds the tree once.
        Let those go before their source is donated.
        """
        self._require_open()
        handle = Fetched()
        self._fetches.append((handle, tree, copy))
        return handle

    def wait(self, tree: Tree) -> None:
        """Make the closing synchronization cover this tree too, without reading it."""
        self._require_open()
        self._waits.append(tree)

    def __enter__(self) -> Self:
        self._open = True
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        fetches, waits = self._fetches, self._waits
        self._fetches = []
        self._waits = []
        self._open = False
        if error_type is not None:
            return
        arrays = []
        for tree in [*waits, *(tree for _, tree, _ in fetches)]:
            for name, leaf in named_leaves(tree).items():
                if isinstance(leaf, jax.Array):
                    if leaf.is_deleted():
                        raise NnjaxError(
                            f"The array {name!r} was donated after `fetch` or `wait` was given "
                            "it. Fetch the step's result instead, or close the boundary first."
                        )
                    # JAX would wait for each typed key separately.
                    arrays.append(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        if arrays:
            jax.block_until_ready(arrays)
            self.counts.syncs += 1
        for handle, tree, copy in fetches:
            handle._value = self._read(tree, copy)

    def _require_open(self) -> None:
        if not self._open:
            raise NnjaxError("This boundary is closed: use it inside `with nnjax.batch(...)`.")

    def _put(self, name: str, leaf: Any, split: bool, sharded: bool) -> jax.Array:
        is_array = isinstance(leaf, jax.Array)
        spread = self.backend.process_count > 1
        if is_array and spread and leaf.is_fully_addressable:  # it joins the job through the host
            if is_key(leaf):
                bits = self._put(name, jax.random.key_data(leaf), split, False)
                return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(leaf))
            leaf, is_array = self._read(leaf), False
        leaf = leaf if is_array else _snapshot(name, leaf)
        if split:
            sharding = self.backend.rows_of(name, leaf)
        else:
            sharding = self.backend.sharding_of(name, leaf) if sharded else self.backend.replicated
        if is_array:
            return jax.device_put(leaf, sharding)
        return self._give(leaf, sharding, own_rows=split and leaf.ndim > 0)

    def _give(
        self, array: np.ndarray, sharding: Sharding | None = None, own_rows: bool = False
    ) -> jax.Array:
        """Upload an array that nobody will write again, since a CPU may use it where it lies."""
        sharding = sharding or self.backend.replicated
        processes = self.backend.process_count
        self.counts.uploads += 1
        self.counts.upload_bytes += array.nbytes
        if processes == 1:
            return jax.device_put(array, sharding)
        # JAX's own helpers would compare the processes' copies, or count as implicit transfers.
        devices, shape = self.backend.local_devices, array.shape
        if own_rows:
            shape = (processes * len(array), *shape[1:])
            group = self.backend.model_axis
            parts = [part for part in np.split(array, len(devices) // group) for _ in range(group)]
        else:
            parts = [array[sharding.devices_indices_map(shape)[device]] for device in devices]
        shards = jax.device_put(parts, list(devices))
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    def _read(self, tree: Tree, copy: bool = True) -> Tree:
        leaves, structure = jax.tree.flatten(tree)
        arrays = {n: x for n, x in enumerate(leaves) if isinstance(x, jax.Array) and not is_key(x)}
        for n, array in arrays.items():
            if not (array.is_fully_addressable or array.is_fully_replicated):
                arrays[n] = jax.device_put(array, self.backend.replicated)
            self.counts.readbacks += 1
            self.counts.readback_bytes += array.nbytes
        # One call starts every transfer before it waits for the first.
        for n, array in jax.device_get(arrays).items():
            # On CPU that is a view, which would keep the buffer from being donated.
            leaves[n] = np.array(array) if copy else array
        return jax.tree.unflatten(structure, leaves)


def _snapshot(name: str, leaf: Any) -> np.ndarray:
    """A copy in JAX's dtype. On CPU `device_put` aliases memory that a loader may refill."""
    array = np.asarray(leaf)
    if array.dtype.kind in "OSUMm":
        raise InputError(f"The leaf {name!r} holds {array.dtype}; only numbers can be put.")
    copy = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), order="C")
    if array.dtype.kind in "iu" and copy.dtype != array.dtype and (copy != array).any():
        raise InputError(
            f"The leaf {name!r} holds {array[copy != array].flat[0]}, which does not fit in "
            f"{copy.dtype}. Use smaller integers, or enable jax_enable_x64."
        )
    return copy


def batch(
    backend: str | Backend = "auto", *, devices: int | None = None, counts: Counts | None = None
) -> Boundary:
    """Open a batch boundary: a `with` block that synchronizes once, at its end.

    Args:
        backend, devices: as in `select_backend`.
        counts: counters to add its transfers to, in place of fresh ones.

    Returns:
        A `Boundary`, whose `put` uploads and whose `fetch` reads back.

    >>> with batch("cpu") as boundary:
    ...     x = boundary.put(np.arange(4.0))
    ...     total = boundary.fetch(jax.jit(jax.numpy.sum)(x))
    >>> float(total.value), boundary.counts.syncs
    (6.0, 1)
    """
    return Boundary(select_backend(backend, devices), Counts() if counts is None else counts)
