import gc
import weakref

import jax

from nnjax import formats
from nnjax.models import MLP
from tests.helpers import normal, random_params


def test_a_save_lets_go_of_its_arrays_without_the_collector(tmp_path):
    model = MLP((3, 4, 2))
    params = jax.tree.map(lambda leaf: normal(*leaf.shape).copy(), random_params(model))
    watched = [weakref.ref(leaf) for leaf in jax.tree.leaves(params)]
    gc.disable()
    try:
        formats.save(tmp_path / "model", model, params)
        del params
        assert [each() for each in watched] == [None] * len(watched)
    finally:
        gc.enable()
