"""The backends' names, and how to get each. Saying so needs no JAX."""

BACKENDS = ("cpu", "cuda", "rocm", "metal")
REMEDIES = {
    "cpu": "Add cpu to JAX_PLATFORMS, or unset it.",
    "cuda": 'It needs an NVIDIA GPU, its driver and, in the nnjax checkout: pip install ".[cuda]"',
    "rocm": 'It needs an AMD GPU, ROCm 7 and, in the nnjax checkout: pip install ".[rocm]"',
    "metal": "It needs Apple silicon and, in the nnjax checkout: "
    'pip install ".[mps]" (or ".[metal]" for jax-metal)',
}
