"""Budgets on real models' programs, as compiled for an H100. None of them is run."""

from collections import Counter
from dataclasses import replace

import jax
import optax
import pytest

from nnjax.bench._models import LLAMA_1B
from nnjax.losses import next_token_loss
from nnjax.planning import plan_step
from nnjax.recipes.recipe import PRESETS
from tests.helpers import needs_plugin
from tests.planning.programs import LLAMA_7B, converted_entries, decode_step, shaped

pytestmark = [needs_plugin, pytest.mark.offline]


def written(report):
    """But for the workspace of a vendor's product, which is its last result."""
    return [
        shape
        for kernel, _ in report._launches
        for shape in kernel.results[
            : 1 if kernel.opcode == "custom-call" and kernel.multiplies else None
        ]
    ]


@pytest.mark.parametrize(
    ("weights", "gpu", "bytes_each"),
    [("f32", "h100", 4), ("bf16", "h100", 2), ("int8", "h100", 1), ("int8", "t4", 1)],
)
def test_a_1b_decode_step_reads_each_weight_once_and_copies_none(weights, gpu, bytes_each):
    report, params = decode_step(weights, gpu)
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(params))
    assert size == pytest.approx(1.236e9 * bytes_each, rel=0.01)
    assert report.temporary_bytes < 64e6
    assert max(shape.size for shape in written(report)) < 2048 * 2048  # the smallest matrix
    cache = 16 * 2 * 2048 * 8 * 64 * (2 if weights != "f32" and gpu == "h100" else 4)
    assert 0 < report.moved_bytes - size - cache < 120e6  # scores and logits, in any format


def test_an_int4_decode_step_widens_no_matrix():
    report, params = decode_step("int4")
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(params))
    assert size == pytest.approx(0.973e9 * 4.5 / 8 + 0.263e9, rel=0.01)
    assert max(shape.size for shape in written(report)) < 2048 * 2048 / 2
    cache = 16 * 2 * 2048 * 8 * 64 * 2
    assert 0 < report.moved_bytes - size - cache < 175e6  # with each product's partial sums


@pytest.mark.parametrize("devices", [1, 4])
def test_a_servers_step_copies_no_cache_and_sorts_no_vocabulary(devices):
    report, _ = decode_step("bf16", rows=8, capacity=4096, devices=devices)
    assert report.temporary_bytes < 64e6
    parts = [part for kernel, _ in report._launches for part in kernel.parts]
    sorts = [part for part in parts if part.opcode == "sort" or "Sort" in part.target]
    assert 0 < max(part.results[0].dims[-1] for part in sorts) <= 4096


def test_a_split_decode_step_exchanges_only_a_tokens_vectors():
    report, _ = decode_step("int8", devices=4)
    assert report.temporary_bytes < 64e6
    assert report.argument_bytes < 0.27 * (1.236e9 + 67e6)
    found = Counter((each.kind, array.size) for each in report.collectives for array in each.arrays)
    assert found.pop(("all-reduce", 2048)) == 2 * 16
    assert found.pop(("all-reduce", 3072)) == 16  # queries, keys and values
    assert found.pop(("all-gather", 128256 // 4)) == 1
    assert all(kind == "all-reduce" and size <= 2 * 2048 for kind, size in found)  # the embedding


def step_of(model, batch, **options):
    """The report, and how often it rounds each weight."""
    params, loss_fn = jax.eval_shape(model.init, jax.random.key(0)), next_token_loss(model)
    report = plan_step(loss_fn, params, optax.adamw(1e-3), batch, gpu="h100", **options)
    leaves = jax.tree.leaves(params)
    return report, converted_entries(report, len(leaves)) / sum(leaf.size for leaf in leaves)


def stores_scores(report, rows, heads, time):
    """Whether some array has all of a layer's, in any arrangement of rows and heads."""
    return any(x.size >= rows * heads * time**2 and x.dims[-1] == time for x in written(report))


@pytest.mark.parametrize(
    ("implementation", "depth"),
    [("pallas", 12), ("auto", 2), pytest.param("auto", 12, marks=pytest.mark.acceptance)],
)
def test_gpt2s_step_stores_no_scores_and_rounds_each_weight_once(implementation, depth):
    recipe = PRESETS["gpt2"]
    model = recipe.model(recipe.vocab)
    model = replace(model, precision="bf16", implementation=implementation, depth=depth)
    report, roundings = step_of(model, shaped(512, 1025), accumulate=16, clip_norm=1.0)
    assert report.fits
    assert report.total_bytes < 25e9
    assert not stores_scores(report, 32, 12, 1024)
    assert 0.95 < roundings / 16 <= 1


def test_those_two_budgets_can_fail():
    recipe = PRESETS["gpt2"]
    model = replace(recipe.model(512), precision="bf16", depth=1, implementation="plain")
    assert stores_scores(step_of(model, shaped(32, 1025))[0], 32, 12, 1024)
    model = replace(model, depth=5, remat=True, implementation="auto")
    assert step_of(model, shaped(1, 65))[1] > 1.5


@pytest.mark.parametrize("implementation", ["auto", "pallas"])
@pytest.mark.parametrize("remat", [False, True])
def test_packed_fine_tuning_stores_no_scores_and_rounds_once_a_pass(implementation, remat):
    how = {"precision": "bf16", "implementation": implementation, "remat": remat}
    model = replace(LLAMA_1B, depth=16 if remat else 2, **how)
    ids = shaped(2, 2049)
    batch = {"tokens": ids, "segment_ids": ids, "mask": shaped(2, 2049, dtype=bool)}
    report, roundings = step_of(model, batch)
    scores = [
        x for x in written(report) if x.dims[-2:] != (8192, 2048) and x.dims[0:1] != (128256,)
    ]
    assert not any(x.size >= 2 * 32 * 2048**2 and x.dims[-1] == 2048 for x in scores)
    in_blocks = 1 - 128256 * 2048 / 1.236e9  # which `remat` passes through again
    assert roundings == pytest.approx(1 + in_blocks * remat, abs=0.01)


def test_a_7b_step_on_eight_gpus_has_only_megatrons_collectives():
    model = replace(LLAMA_7B, precision="bf16", remat=True)
    report, _ = step_of(model, shaped(4, 4097), placement="data=2,model=4", clip_norm=1.0)
    assert report.fits
    assert report.argument_bytes == pytest.approx(12 * 6.74e9 / 4, rel=0.01)
    times = Counter()
    for each in report.collectives:
        for array in each.arrays:
            times[each.kind, array.size] += each.times

    stream, qkv = 2 * 4096 * 4096, 4096 * 3 * 4096 // 4
    # Two for each block forward, one in its second pass, two backward; the embedding and the head.
    assert times.pop(("all-reduce", stream)) == 5 * 32 + 2
    # The qkv kernel is sorted into heads for both passes, and its gradient is sorted back.
    assert times.pop(("all-to-all", qkv)) == 3 * 32
    assert {kind for kind, _ in times} == {"all-reduce"}
    # The rest is each gradient once, over the data axis, and a few numbers for each token.
    rest = sum(size * count for (_, size), count in times.items())
    assert rest == pytest.approx(report.argument_bytes / 12, rel=1e-3)
