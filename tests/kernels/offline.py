"""Compiling for an NVIDIA GPU on a machine with none. test_compile.py gives it a process.

`python -m tests.kernels.offline PROGRAM [GPU]` prints a JSON line for each program, and
ptxas's report on standard error.
"""

import json
import sys
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from nnjax import ops
from nnjax.bench._workloads import workloads
from nnjax.decoding import Sampling, sample
from nnjax.losses import next_token_loss
from nnjax.models import Decoder
from nnjax.ops.catalog import OPERATIONS, variants
from nnjax.ops.choice import inherit
from nnjax.planning import absent_gpus, compile_for, plan_step
from nnjax.recipes.recipe import PRESETS
from pallas_kernels.target import current_target

GPU = sys.argv[2] if __name__ == "__main__" and sys.argv[2:] else "h100"
GPT2 = Decoder.gpt2(vocab=50257, width=768, depth=12, heads=12, context=1024)
LLAMA = Decoder.llama(
    vocab=128256, width=4096, depth=8, heads=32, kv_heads=8, hidden=14336, context=8192
)


def build(label, function, shared, batch, gpus=1):
    backend = absent_gpus(GPU, gpus)
    shardings = backend.replicated, backend.split
    show(label, compile_for(backend, function, shared, batch, shardings=shardings))


def show(label, report):
    gathers = [each for each in report.collectives if each.kind == "all-gather"]
    found = {
        "label": label,
        "bytes": report.total_bytes,
        "gathered": sorted({array.dims for each in gathers for array in each.arrays}),
        "collectives": sorted({each.kind for each in report.collectives}),
    }
    print("\n" + json.dumps(found), flush=True)


def shapes(model, dtype):
    params = jax.eval_shape(lambda: model.init(jax.random.key(0)))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype), params)


def train(model, implementation, dtype, gpus=1):
    loss = next_token_loss(replace(model, implementation=implementation))
    windows = jax.ShapeDtypeStruct((2, model.context + 1), jnp.int32)
    build("train", jax.grad(loss, has_aux=True), shapes(model, dtype), windows, gpus)


def sharded_step(**shape):
    """On eight GPUs, with two rows for each."""
    how = {"precision": "bf16", "implementation": "pallas", "remat": True}
    model = Decoder.llama(vocab=32000, context=4096, **shape, **how)
    loss_fn, optimizer = next_token_loss(model, chunk=1024), PRESETS["gpt2"].make_optimizer()
    batch = jax.ShapeDtypeStruct((16, 4097), jnp.int32)
    options = {"gpu": GPU, "devices": 8, "placement": "fsdp", "clip_norm": 1.0}
    show("step", plan_step(loss_fn, shapes(model, jnp.float32), optimizer, batch, **options))


def decoding(implementation):
    model = replace(LLAMA, implementation=implementation)
    cache = jax.eval_shape(lambda: model.init_cache(8, jnp.bfloat16))

    def step(state, tokens):
        logits, cache = model.apply(state[0], tokens, cache=state[1])
        return sample(
            logits, jax.random.key(0), Sampling(top_k=9), implementation=inherit(implementation)
        ), cache

    build(
        "decode",
        step,
        (shapes(model, jnp.bfloat16), cache),
        jax.ShapeDtypeStruct((8, 1), jnp.int32),
    )


def widest(implementation):
    def gradients(_, batch):
        *inputs, ids = batch
        attend = partial(ops.attention, causal=True, implementation=implementation, segment_ids=ids)
        out, pull_back = jax.vjp(attend, *inputs)
        return pull_back(out)

    q, k = (jax.ShapeDtypeStruct((2, 1000, heads, 256), jnp.float16) for heads in (8, 2))
    ids = jax.ShapeDtypeStruct((2, 1000), jnp.int32)
    build("attention", gradients, (), (q, k, k, ids))

    def decode(_, batch):
        return ops.decode_attention(*batch, jnp.full(2, 9), implementation=implementation)

    q, k = (jax.ShapeDtypeStruct((2, *shape, 256), jnp.float16) for shape in ((1, 8), (1024, 2)))
    build("decode", decode, (), (q, k, k))

    def norm(scale, x):
        call = partial(ops.layer_norm, implementation=implementation)
        y, pull_back = jax.vjp(lambda x, scale: call(x, scale, scale, residual=x * x), x, scale)
        return pull_back(y)

    x = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    build("norm", norm, jax.ShapeDtypeStruct(x.shape[1:], jnp.float32), x)


def attention_functions(name, every_primitive=False):
    """The shipped functions, or one that applies every primitive that the kernels claim."""

    def everything(score, batch, head, q, k):
        x, n = jnp.abs(score) + 1, q - k
        odd = ((n % 2 == 1) ^ (n // 3 != 0)) | ~(n >= batch) & (n <= head)
        x = jnp.sqrt(x) + jax.lax.rsqrt(x) + jnp.log(x) + jnp.exp(-x) + jnp.exp2(-x) + x**3
        x = jnp.sin(x) + jnp.cos(x) + jax.nn.sigmoid(x) + jnp.square(jnp.minimum(x, 2))
        return jnp.where(odd, x, jnp.maximum(score, n))

    def gradients(options, table, inputs):
        def attend(table, *qkv):
            learned = {"score_fn": partial(ops.RelativeBias(8, 64), params={"bias": table})}
            return ops.attention(*qkv, **{"causal": True} | learned | options)

        out, pull_back = jax.vjp(attend, table, *inputs)
        return pull_back(out)

    q, k = (jax.ShapeDtypeStruct((2, 4096, heads, 64), jnp.bfloat16) for heads in (8, 2))
    table = jax.ShapeDtypeStruct((8, 129), jnp.float32)
    usual = [
        {"mask_fn": ops.WindowWithSinks(512), "score_fn": ops.SoftCap(30)},
        {"mask_fn": ops.Neighbourhood2D(64, 3), "score_fn": ops.ALiBi(8)},
        {"mask_fn": ops.PrefixMask(100), "score_fn": None, "causal": False},
    ]
    learned = [{}] * (name == "triton")
    for options in [{"score_fn": everything}] if every_primitive else usual + learned:
        call = partial(gradients, options | {"implementation": name})
        build(name if options else "learned", call, table, (q, k, k), 2)


def benchmark(name):
    """Every tiling that `nnjax bench kernels` would time, at one size for each kind of work."""
    seen = set()
    for workload in workloads(small=False):
        case = workload.case
        inputs = [jax.ShapeDtypeStruct(shape, workload.dtype) for shape in case.shapes]
        y = jax.eval_shape(partial(case.forward, "xla"), case.arrays, *inputs)
        work = ops.explain(partial(case.forward, "xla"), case.arrays, *inputs)[0].work
        with absent_gpus(GPU).as_target():
            is_new = name in OPERATIONS[case.op].names and work.family not in seen
            tilings = variants(name, work, current_target()) if is_new else []
        seen.add(work.family)
        for variant in tilings:

            def call(arguments, _, variant=variant, case=case):
                return case.both_ways(variant, *arguments)

            build(f"{workload} {variant}", call, (case.arrays, y, *inputs), ())


PROGRAMS = {
    "gpt2-triton-f32": partial(train, GPT2, "triton", jnp.float32),
    "gpt2-mosaic-two-gpus": partial(train, replace(GPT2, depth=2), "mosaic", jnp.bfloat16, gpus=2),
    "llama-triton": partial(train, LLAMA, "triton", jnp.bfloat16),
    "llama-mosaic": partial(train, replace(LLAMA, depth=2), "mosaic", jnp.bfloat16),
    "1b-fsdp": partial(sharded_step, width=2048, depth=22, heads=32, kv_heads=4, hidden=5632),
    "7b-fsdp": partial(sharded_step, width=4096, depth=32, heads=32, hidden=11008),
}
for backend in ("triton", "mosaic"):
    PROGRAMS |= {
        f"decode-{backend}": partial(decoding, backend),
        f"functions-{backend}": partial(attention_functions, backend),
        f"primitives-{backend}": partial(attention_functions, backend, every_primitive=True),
        f"widest-{backend}": partial(widest, backend),
        f"benchmark-{backend}": partial(benchmark, backend),
    }

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    PROGRAMS[sys.argv[1]]()
