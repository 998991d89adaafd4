import functools

import jax
import pytest

from nnjax.native._build import INSTRUCTION_SETS, supported_instruction_sets
from nnjax.native.inference import InferenceKernels
from nnjax.native.training import TrainingKernels
from tests.helpers import need_compiler
from tests.native.training_checks import using


@functools.cache
def load(form, library=InferenceKernels):
    need_compiler()
    if form not in supported_instruction_sets():
        pytest.skip(f"This processor cannot run the {form} form")
    return library(form)


@pytest.fixture(params=INSTRUCTION_SETS)
def each_form(request):
    return load(request.param)


@pytest.fixture
def kernels():
    return load(supported_instruction_sets()[0])


@pytest.fixture(params=INSTRUCTION_SETS)
def each_training_form(request):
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
