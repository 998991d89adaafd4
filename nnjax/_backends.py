"""The backends' names, and how to get each. Saying so needs no JAX."""

from nnjax._extras import install
from nnjax._gpus import nvidia_gpus

BACKENDS = ("cpu", "cuda", "rocm", "metal", "tpu")
_NEEDS = {
    "cuda": ("an NVIDIA GPU, its driver and JAX's plugin", "cuda"),
    "rocm": ("an AMD GPU, ROCm 7 and JAX's plugin", "rocm"),
    "metal": ("Apple silicon and jax-mps (or jax-metal, from the `metal` extra)", "mps"),
    "tpu": ("a Cloud TPU machine and libtpu", "tpu"),
}
_CUDA_13_CAPABILITY, _CUDA_13_DRIVER = 7.5, 580  # the oldest that it supports


def how_to_get(backend: str) -> str:
    """The remedy for a backend that is not there."""
    if backend not in _NEEDS:
        return "Add cpu to JAX_PLATFORMS, or unset it."
    if backend == "cuda" and (too_old := _too_old_for_cuda_13()):
        return (
            f"CUDA 13, which the `cuda` extra brings, does not support {too_old}. "
            f"Uninstall any jax-cuda13-plugin and jax-cuda13-pjrt. {install('cuda12')}"
        )
    what, extra = _NEEDS[backend]
    return f"It needs {what}. {install(extra)}"


def _too_old_for_cuda_13() -> str | None:
    for gpu in nvidia_gpus():
        if gpu.capability < _CUDA_13_CAPABILITY:
            return f"this {gpu.name}"
        if gpu.driver < _CUDA_13_DRIVER:
            return f"driver {gpu.driver}"
    return None
