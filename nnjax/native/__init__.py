"""The optional CPU kernels: C++ that is built on first use, and called through `jax.ffi`.

Nothing here is public. The sessions reach it through `ops`, as `implementation="native:TILES"`.
"""
