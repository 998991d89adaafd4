"""The walks over tiles, against the mask written out in full."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels.visibility import HIDDEN, Visibility, plan


def visits(walk):
    """The clean tiles and the masked ones."""
    first, end, clean, steps = walk
    tiles = [tile if tile < end else tile - steps for tile in range(first, first + steps)]
    return tiles[:clean], tiles[clean:]


def planned(seen, keys, tile, by_key=False):
    with jax.disable_jit():
        return np.asarray(plan(seen, 1, keys, tile, by_key=by_key).walks)[0].tolist()


@settings(max_examples=150)
@given(st.integers(1, 20), st.integers(1, 20), st.integers(0, 999), st.booleans(), st.booleans())
def test_no_visible_pair_is_missed_and_no_hidden_one_goes_unmasked(
    queries, keys, seed, with_ids, by_key
):
    rng = np.random.default_rng(seed)
    last = np.minimum(np.sort(rng.integers(-1, 2 * keys, queries)), keys - 1)
    ids = [np.sort(rng.integers(2, size=size)) for size in (queries, keys)] if with_ids else []
    visible = np.arange(keys) <= last[:, None]
    if with_ids:
        ids[1] = np.where(rng.random(keys) < 0.1, HIDDEN, ids[1])
        visible &= ids[0][:, None] == ids[1]
    seen = Visibility(*(np.int32(x)[None] for x in (last, *ids)))
    visible = np.pad(visible, ((0, 0), (0, -keys % (4 if by_key else 2))))  # no key past the end
    visible = visible.T if by_key else visible

    for row, walk in enumerate(planned(seen, keys, (4, 2), by_key)):
        clean, masked = visits(walk)
        tiles = [visible[4 * row : 4 * row + 4, i : i + 2] for i in range(0, visible.shape[1], 2)]
        assert len({*clean, *masked}) == len(clean + masked)
        assert {*clean, *masked} <= set(range(len(tiles)))
        assert {i for i, tile in enumerate(tiles) if tile.any()} <= {*clean, *masked}
        assert all(tiles[i].all() for i in clean)


def test_causal_walks_skip_the_future_and_mask_only_the_diagonal():
    causal = Visibility(np.arange(12, dtype=np.int32)[None])
    assert [*map(visits, planned(causal, 12, (4, 4)))] == [([], [0]), ([0], [1]), ([0, 1], [2])]
    by_key = planned(causal, 12, (4, 4), by_key=True)
    assert [*map(visits, by_key)] == [([1, 2], [0]), ([2], [1]), ([], [2])]


def test_packed_walks_stay_inside_their_sequence():
    ids = np.repeat(np.int32([7, 3, 9]), 4)[None]
    walks = planned(Visibility(np.full((1, 12), 11, np.int32), ids, ids), 12, (4, 2))
    assert [*map(visits, walks)] == [([0, 1], []), ([2, 3], []), ([4, 5], [])]
