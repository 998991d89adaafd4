import functools

import jax
import pytest

from nnjax.native._build import INSTRUCTION_SETS, supported_instruction_sets
from nnjax.native.inference import InferenceKernels
from nnjax.native.training import TrainingKernels
from tests.helpers import need_compiler
from tests.native.training_checks import using


@functools.cache
def load(instruction_set, library=InferenceKernels):
    need_compiler()
    if instruction_set not in supported_instruction_sets():
        pytest.skip(f"This processor cannot run {instruction_set}")
    return library(instruction_set)


@pytest.fixture(params=INSTRUCTION_SETS)
def each_build(request):
    return load(request.param)


@pytest.fixture
def kernels():
    return load(supported_instruction_sets()[0])


@pytest.fixture(params=INSTRUCTION_SETS)
def each_training_build(request):
    return load(request.param, TrainingKernels)


@pytest.fixture
def training_kernels():
    return load(supported_instruction_sets()[0], TrainingKernels)


@pytest.fixture
def at_any_size(training_kernels):
    with using(training_kernels):
        yield


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield
