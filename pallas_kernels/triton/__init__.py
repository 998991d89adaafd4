"""Kernels for Pallas's Triton backend, which runs on NVIDIA and AMD GPUs.

Each module has a function named after it and `tilings`, the tile sizes that are worth timing.
The first tiling is the default, and is small enough for every supported GPU.
"""
