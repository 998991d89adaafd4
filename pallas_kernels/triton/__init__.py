"""Pallas's Triton backend, for AMD GPUs and older jax, and the two kernels that only it has."""
