"""Settings for the tests and the docstring examples."""

import os
from importlib.util import find_spec
from pathlib import Path

import jax
from hypothesis import HealthCheck, settings

pytest_plugins = ["nnjax.testing"]
collect_ignore = [] if find_spec("fastapi") else ["nnjax/serving"]

# Test workers and the commands that they start share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # tests count compilations
os.environ["NNJAX_KERNEL_TIMINGS"] = str(Path(__file__).with_name("no-timings.json"))  # not yours
jax.config.update("jax_enable_compilation_cache", False)
jax.config.update("jax_num_cpu_devices", 2)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
