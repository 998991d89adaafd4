"""The backends' names, and how to get each. Saying so needs no JAX."""

from nnjax._extras import install

BACKENDS = ("cpu", "cuda", "rocm", "metal")
_NEEDS = {
    "cuda": ("an NVIDIA GPU, its driver and JAX's plugin", "cuda"),
    "rocm": ("an AMD GPU, ROCm 7 and JAX's plugin", "rocm"),
    "metal": ("Apple silicon and jax-mps (or jax-metal, from the `metal` extra)", "mps"),
}


def how_to_get(backend: str) -> str:
    """The remedy for a backend that is not there."""
    if backend not in _NEEDS:
        return "Add cpu to JAX_PLATFORMS, or unset it."
    what, extra = _NEEDS[backend]
    return f"It needs {what}. {install(extra)}"
