"""The optional CPU kernels: C++ that is built on first use, and called through `jax.ffi`.

Nothing here is public. The sessions and long attention reach it through `ops`.
"""
