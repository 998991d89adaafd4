"""Compiling for an NVIDIA GPU on a machine with none. test_compile.py gives it a process.

`python -m tests.kernels.offline PROGRAM [ARCHITECTURE]` prints a JSON line for each program, and
ptxas's report on standard error.
"""

import json
import logging
import re
import sys
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from nnjax import ops
from nnjax.bench._workloads import workloads
from nnjax.decoding import Sampling, sample
from nnjax.losses import next_token_loss
from nnjax.models import Decoder
from nnjax.ops.catalog import OPERATIONS, variants
from nnjax.ops.choice import inherit
from nnjax.recipes.recipe import PRESETS
from nnjax.runtime import Backend
from nnjax.training import init_state, make_step
from nnjax.training.memory import planned_bytes
from pallas_kernels.target import current_target

# A card of each architecture: its name, compute capability, and KB of shared memory for a block.
CARDS = {
    "sm_80": ("NVIDIA A100-SXM4-80GB", (8, 0), 163),
    "sm_89": ("NVIDIA GeForce RTX 4090", (8, 9), 99),
    "sm_90a": ("NVIDIA H100 80GB HBM3", (9, 0), 227),
    "sm_100a": ("NVIDIA B200", (10, 0), 227),
    "sm_120a": ("NVIDIA GeForce RTX 5090", (12, 0), 99),
}
CHIP = {  # NVIDIA's figures for the H100 SXM; `pretend_card` adds those that limit a kernel
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 64 * 1024,
    "registers_per_core_limit": 64 * 1024,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3350 * 10**9,
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
}
GPT2 = Decoder.gpt2(vocab=50257, width=768, depth=12, heads=12, context=1024)
LLAMA = Decoder.llama(
    vocab=128256, width=4096, depth=8, heads=32, kv_heads=8, hidden=14336, context=8192
)


def pretend_card(architecture):
    """Without a device, Mosaic would assume an H100 whatever the topology says."""
    from jax.experimental.mosaic.gpu import core, utils

    name, (major, minor), kilobytes = CARDS[architecture]
    features = "feature_extension: ACCELERATED_FEATURES" * architecture.endswith("a")
    CHIP["cuda_compute_capability"] = f"{{ major: {major} minor: {minor} {features} }}"
    CHIP["shared_memory_per_block_optin"] = 1024 * kilobytes
    CHIP["name"] = f'"{name}"'
    assert hasattr(core, "_SMEM_SIZE_BOUND")
    core._SMEM_SIZE_BOUND, utils._infer_arch = 1024 * kilobytes, lambda: (major, minor)


def mesh_of(count):
    fields = " ".join(f"{name}: {value}" for name, value in CHIP.items())
    config = (
        f'gpu_device_info {{ {fields} }} platform_name: "CUDA" '
        f"device_description_str: {CHIP['name']} dnn_version_info {{ major: 9 minor: 10 }}"
    )
    found = topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{count}"
    )
    return Mesh(found.devices, ("batch",))


def build(label, function, shared, batch, gpus=1):
    mesh = mesh_of(gpus)

    def place(tree, *spec):
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        compiled = jax.jit(function).lower(place(shared), place(batch, "batch")).compile()
    show(label, compiled)


def show(label, compiled):
    text = compiled.as_text()
    gathered = re.findall(r"= (.*?) all-gather(?:-start)?\(", text)
    report = {
        "label": label,
        "bytes": planned_bytes(compiled),
        "gathered": sorted(set(re.findall(r"\w+\[[\d,]*\]", " ".join(gathered)))),
        "collectives": sorted(
            set(re.findall(r" (all-[a-z]+|collective-permute|reduce-scatter)", text))
        ),
    }
    print("\n" + json.dumps(report), flush=True)


def shapes(model, dtype):
    params = jax.eval_shape(lambda: model.init(jax.random.key(0)))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype), params)


def train(model, implementation, dtype, gpus=1):
    loss = next_token_loss(replace(model, implementation=implementation))
    windows = jax.ShapeDtypeStruct((2, model.context + 1), jnp.int32)
    build("train", jax.grad(loss, has_aux=True), shapes(model, dtype), windows, gpus)


def whole_step(model, rows, accumulate=1, gpus=1, chunk=None):
    """As `nnjax train` runs it, with AdamW."""
    mesh, recipe = mesh_of(gpus), PRESETS["gpt2"]
    backend, optimizer = Backend("cuda", tuple(mesh.devices)), recipe.make_optimizer()
    params = shapes(model, jnp.float32)
    state = jax.eval_shape(lambda p: init_state(p, optimizer, jax.random.key(0)), params)
    whole = NamedSharding(mesh, PartitionSpec())
    layout = jax.tree.map(lambda _: whole, (params, state))
    layout = backend.sharded((params, state)) if gpus > 1 else layout
    options = {"accumulate": accumulate, "clip_norm": 1.0, "donate": True, "sharding": layout}
    step = make_step(next_token_loss(model, chunk=chunk), optimizer, **options)
    placed = jax.tree.map(
        lambda x, where: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where),
        (params, state),
        layout,
    )
    split = NamedSharding(mesh, PartitionSpec("batch"))
    batch = jax.ShapeDtypeStruct((rows * accumulate, model.context + 1), jnp.int32, sharding=split)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        show("step", step.lower(*placed, batch).compile())


def gpt2_step(implementation):
    recipe = PRESETS["gpt2"]
    model = replace(recipe.model(recipe.vocab), precision="bf16", implementation=implementation)
    whole_step(model, recipe.batch, recipe.accumulate)


def sharded_step(**shape):
    """On eight GPUs, with two rows for each."""
    how = {"precision": "bf16", "implementation": "pallas", "remat": True}
    whole_step(Decoder.llama(vocab=32000, context=4096, **shape, **how), 16, gpus=8, chunk=1024)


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
        with jax.sharding.use_abstract_mesh(mesh_of(1).abstract_mesh):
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
    "gpt2-step": partial(gpt2_step, "pallas"),
    "gpt2-step-xla": partial(gpt2_step, "xla"),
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
    logging.disable()  # the plugin reports that it found no GPU
    jax.config.update("jax_platforms", "cpu")
    pretend_card(sys.argv[2] if sys.argv[2:] else "sm_90a")
    PROGRAMS[sys.argv[1]]()
