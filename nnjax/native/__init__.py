"""The optional CPU kernels: C++ that is built on first use, and called through `jax.ffi`.

There are two libraries, so that neither the sessions nor training wait for the other's build.
Nothing here is public; both are reached through `ops`.
"""
