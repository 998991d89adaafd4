"""What goes wrong only beside a GPU, a TPU or another process, with those stood in for."""

import json
import os
import socket
import tracemalloc
from contextlib import ExitStack
from dataclasses import dataclass, replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnjax
from nnjax.data import ByteTokenizer
from nnjax.decoding import programs
from nnjax.decoding.runner import runner_for
from nnjax.errors import OutOfMemoryError
from nnjax.ops.narrow import narrowed
from nnjax.runtime import Backend
from nnjax.runtime.memory import require_room
from nnjax.testing._plugin import full_precision
from pallas_kernels import target
from tests.helpers import (
    H100,
    LLAMA,
    ROOT,
    needs_telemetry,
    pretend_nvidia_smi,
    random_params,
    random_tokens,
    run_python,
    start_python,
)

TARGETS = []


@dataclass(frozen=True)
class Witness:
    mixes_time = False

    def init(self, key):
        return {}

    def apply(self, params, x):
        TARGETS.append(target.current_target().platform)
        return x


def test_the_cpu_gets_its_own_choices_beside_a_gpu(monkeypatch):
    gpu = SimpleNamespace(platform="gpu", device_kind=H100)
    proxy = SimpleNamespace(**{**vars(jax), "local_devices": lambda backend: [gpu]})
    monkeypatch.setattr(target, "jax", proxy)
    assert target.current_target().platform == "cuda"

    model = replace(LLAMA, vocab=256).with_blocks(Witness())
    loss_fn, params = nnjax.losses.next_token_loss(model), random_params(model)
    batches, on_cpu = [random_tokens(2, 5)], {"backend": "cpu"}
    session = nnjax.TextSession((model, params, ByteTokenizer()), "cpu")
    for call in (
        lambda: nnjax.fit(loss_fn, params, optax.sgd(1), batches, steps=1, **on_cpu),
        lambda: nnjax.fit(loss_fn, params, optax.sgd(1), batches, steps=1, devices=2, **on_cpu),
        lambda: nnjax.training.evaluate(loss_fn, params, batches, **on_cpu),
        lambda: session.generate("a", max_tokens=2),
        lambda: session.beam_search("a", max_tokens=2),
        lambda: session.perplexity("abc"),
    ):
        TARGETS.clear()
        call()
        assert set(TARGETS) == {"cpu"}


def test_the_memory_error_tells_jaxs_share_from_the_card(monkeypatch):
    client = SimpleNamespace(process_index=lambda: 0)
    card = SimpleNamespace(
        process_index=0, client=client, memory_stats=lambda: {"bytes_limit": 60e9}
    )
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(OutOfMemoryError, match=r"has 80\.0 GB, and JAX takes 75%: 60\.0 GB\. XLA_"):
        require_room(70e9, Backend("cuda", (card,)))
    with pytest.raises(OutOfMemoryError, match=r"60\.0 GB\. Raise"):
        require_room(90e9, Backend("cuda", (card,)))


def test_a_tests_full_precision_reaches_the_processes_that_it_starts():
    before = jax.config.values["jax_default_matmul_precision"]
    with full_precision():
        script = "import jax; print(jax.config.jax_default_matmul_precision)"
        assert run_python("-c", script).stdout == "highest\n"
        assert jax.config.values["jax_default_matmul_precision"] == "highest"
    assert jax.config.values["jax_default_matmul_precision"] == before


def test_a_save_fetches_in_one_call_and_makes_no_second_copy(tmp_path, monkeypatch):
    state, calls, device_get = [jnp.full(2**21, 1.0 + n) for n in range(4)], [], jax.device_get
    params = random_params(LLAMA)
    monkeypatch.setattr(jax, "device_get", lambda tree: calls.append(tree) or device_get(tree))
    nnjax.save(tmp_path, LLAMA, params, state=state)
    tracemalloc.start()
    with nnjax.batch("cpu") as boundary:
        fetched = boundary.fetch(state, copy=False)
    nnjax.save(tmp_path, LLAMA, params, state=fetched.value)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**21  # a CPU's arrays are on the host already
    on_device = [sum(isinstance(x, jax.Array) for x in jax.tree.leaves(tree)) for tree in calls]
    assert [count for count in on_device if count] == [4, 4]


@needs_telemetry
def test_training_and_decoding_lower_for_a_tpu():
    model = replace(LLAMA, precision="bf16", context=2048, remat=True)
    params, optimizer = jax.eval_shape(model.init, jax.random.key(0)), optax.adamw(1e-3)
    state = jax.eval_shape(
        lambda p: nnjax.training.init_state(p, optimizer, jax.random.key(0)), params
    )
    step = nnjax.make_step(nnjax.losses.next_token_loss(model), optimizer)
    runner, sizes = runner_for(model), programs.Sizes(2, 2048, 2048, model.vocab)

    def decode(params):
        params["head"]["kernel"] = narrowed(params["head"]["kernel"], "int8", False, "bf16")
        masks = jnp.ones((2, 1, 1), jnp.uint32), jnp.ones((2, 1), jnp.uint32)
        started = programs.start(runner, sizes, params)
        return programs.decode(runner, sizes, params, *started, jnp.arange(2), 3, *masks)

    device = jax.sharding.AbstractDevice("TPU v5 lite", 1, "tpu")
    with jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device)
    ):
        traced = step.trace(params, state, random_tokens(2, 2049)), jax.jit(decode).trace(params)
        for each in traced:
            text = each.lower(lowering_platforms=("tpu",)).as_text()
            assert "dot_general" in text
            assert "custom_call @nnjax" not in text


def in_two_processes(script, *arguments, env=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    start = (
        "import json, sys, jax, nnjax; jax.config.update('jax_num_cpu_devices', 2); "
        f"me = int(sys.argv[1]); nnjax.runtime.join('{address}', processes=2, process=me)\n"
    )
    env = {"JAX_PLATFORMS": "cpu"} | (env or {})
    with ExitStack() as stack:
        commands = (("-c", start + script, n, *arguments) for n in range(2))
        processes = [
            stack.enter_context(start_python(*each, env=env, cwd=ROOT)) for each in commands
        ]
        for process in processes:
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=180) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    return [json.loads(output.splitlines()[-1]) for output, _ in outputs]


SHARES = """
from nnjax.runtime.backend import UNUSABLE
print(json.dumps([jax.config.values["jax_cuda_visible_devices"], UNUSABLE.get("cuda")]))
"""
TOO_FEW = "2 processes on this host cannot share 1 GPU; start fewer"


@needs_telemetry
@pytest.mark.parametrize(
    ("gpus", "env", "expected"),
    [
        (4, {}, [["0,1", None], ["2,3", None]]),
        (4, {"CUDA_VISIBLE_DEVICES": "1,3"}, [["0", None], ["1", None]]),
        (4, {"JAX_LOCAL_DEVICE_IDS": "3"}, [["3", None], ["3", None]]),
        (1, {}, [["0", TOO_FEW], ["0", TOO_FEW]]),
    ],
)
def test_processes_on_one_host_share_its_gpus_out(tmp_path, monkeypatch, gpus, env, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    path = pretend_nvidia_smi(tmp_path, *[f"{H100}, 9.0, 580.65.06"] * gpus)
    assert in_two_processes(SHARES, env=env | {"PATH": path}) == expected


ALONE_AND_TOGETHER = """
import numpy as np, optax
from tests.helpers import LLAMA, assert_identical, random_params, random_tokens
params, folder = random_params(LLAMA), sys.argv[2]
loss_fn, rows = nnjax.losses.next_token_loss(LLAMA), random_tokens(2, 9)[me : me + 1]
options = {"steps": 2, "log_every": 1, "backend": "cpu", "placement": "model=2"}
run = nnjax.fit(loss_fn, params, optax.sgd(0.1), [rows] * 2, **options)
nnjax.save(folder + "/together", LLAMA, run.params)
if me == 1:  # while the other has gone on to its end
    local = nnjax.runtime.Backend("cpu", tuple(jax.local_devices()))
    nnjax.save(folder + "/alone", LLAMA, jax.device_put(params, local.sharded(params)))
    assert_identical(nnjax.load(folder + "/alone").params, params)
    nnjax.load(folder + "/together")
print(json.dumps([row["loss"] for row in run.history]))
"""


@needs_telemetry
def test_two_processes_train_on_a_mesh_and_one_saves_and_loads_alone(tmp_path):
    pytest.importorskip("orbax.checkpoint")
    first, second = in_two_processes(ALONE_AND_TOGETHER, tmp_path)
    loss_fn, batches = nnjax.losses.next_token_loss(LLAMA), [random_tokens(2, 9)] * 2
    options = {"steps": 2, "log_every": 1, "backend": "cpu"}
    one = nnjax.fit(loss_fn, random_params(LLAMA), optax.sgd(0.1), batches, **options)
    np.testing.assert_allclose(
        [first, second], [[row["loss"] for row in one.history]] * 2, atol=1e-4
    )
    assert sorted(os.listdir(tmp_path)) == ["alone", "together"]
