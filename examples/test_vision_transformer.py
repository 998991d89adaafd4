"""A transfer budget, in a project whose conftest.py has `pytest_plugins = ["nnjax.testing"]`."""

import jax
from vision_transformer import fit, model


def test_a_step_uploads_its_batch_and_nothing_comes_back_until_the_end(backend, budget):
    params, steps = jax.jit(model.init)(jax.random.key(0)), 20
    # Images and labels go up at each step. Three numbers return after the first and the last.
    with budget(uploads=2 * steps, readbacks=2 * 3, implicit=0):
        fit(params, steps, backend=backend, log_every=steps)
