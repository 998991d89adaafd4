"""What `nnjax doctor` finds out. JAX runs in child processes, which a broken plugin may crash."""
