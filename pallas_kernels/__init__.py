"""GPU kernels in Pallas, a file for each kernel and backend. They import only jax and NumPy.

Programs reach them through `nnjax.ops`, which checks the arguments and chooses among them. The
names in this package follow Pallas, which is experimental, and may change in any release.
"""
