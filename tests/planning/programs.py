"""Real models' programs, as sessions and `fit` build them, compiled for GPUs that are not here."""

import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from nnjax._tree import map_named, parameter_shapes
from nnjax.bench._models import LLAMA_1B
from nnjax.decoding import programs
from nnjax.decoding.runner import runner_for
from nnjax.inference._packer import Options, Packer
from nnjax.inference._text import _CACHE_DTYPES, _every_call
from nnjax.layers import leaf_splits
from nnjax.models import Decoder
from nnjax.ops.narrow import narrowed
from nnjax.planning import absent_gpus, compile_for
from nnjax.runtime.placement import Placement

LLAMA_7B = Decoder.llama(vocab=32000, width=4096, depth=32, heads=32, hidden=11008, context=4096)
_VIEWS = ("bitcast", "copy", "dynamic-slice", "fusion-done", "pad", "slice", "transpose")


def shaped(*shape, dtype=jnp.int32):
    return jax.ShapeDtypeStruct(shape, dtype)


def decode_step(weights, gpu="h100", rows=1, capacity=2048, devices=1):
    """The engine's, at 1B's shapes, and the shapes of the weights that it is given."""
    model = LLAMA_1B
    backend = Placement(model=devices).on(absent_gpus(gpu, devices), None, leaf_splits(model))
    packer = Packer(model, backend, Options(weights), partial(_every_call, runner_for(model)))

    def stored(name, leaf):
        leaf = shaped(*leaf.shape[name.startswith("blocks/") :], dtype=leaf.dtype)
        if name in packer.packs:
            is_table = packer.packs[name] == "table"
            leaf = jax.eval_shape(lambda x: narrowed(x, weights, is_table, packer.precision), leaf)
        return leaf, jax.tree.map(partial(backend.sharding_of, name), leaf)

    def listed(which):
        tree = map_named(lambda *leaf: stored(*leaf)[which], parameter_shapes(model))
        return tree | {"blocks": [tree["blocks"]] * model.depth}

    params, whole = listed(0), backend.replicated
    runner = replace(runner_for(packer.model), cache_dtype=_CACHE_DTYPES[packer.precision])
    sizes = programs.Sizes(rows, capacity, model.context, model.vocab, 300, 20)
    state, report = jax.eval_shape(partial(programs.start, runner, sizes), params)

    def of_state(leaf):
        return (
            backend._sharding(jax.P(None, None, None, "model"))
            if devices > 1 and leaf.ndim == 5
            else whole
        )

    masks = (shaped(rows, *one, model.vocab // 32, dtype=jnp.uint32) for one in ([1], []))
    rest = report, shaped(rows), shaped(), *masks
    shardings = listed(1), jax.tree.map(of_state, state), *[whole] * len(rest)
    donating = jax.jit(partial(programs.decode, runner, sizes), donate_argnums=1)
    return compile_for(backend, donating, params, state, *rest, shardings=shardings), params


def converted_entries(report, weights):
    """How many entries of the first `weights` arguments are rounded from f32, in all the loops."""
    total = 0

    def follow(computation, arguments, times):
        """Each value is whether it is part of a weight as it is stored, or a list for a tuple."""
        nonlocal total
        values = {}
        for each in computation.instructions:
            operands, opcode = [values[operand] for operand in each.operands], each.opcode
            if opcode == "parameter":
                value = arguments(int(each.text.partition(")")[0]))
            elif opcode == "tuple":
                value = operands
            elif opcode == "get-tuple-element":
                value = operands[0] and operands[0][int(re.search(r"index=(\d+)", each.text)[1])]
            elif opcode in ("fusion", "fusion-start", "call", "while"):
                results = [
                    follow(c, operands.__getitem__, times * each.trips) for c in each.callees
                ]
                value = results[-1]
            elif opcode == "convert":
                total += (
                    times * each.results[0].size * (operands[0] and each.results[0].dtype == "bf16")
                )
                value = False
            else:
                value = opcode in _VIEWS and operands[0]
            values[each] = value
        return values[computation.root]

    follow(report._entry, lambda number: number < weights, 1)
    return total
