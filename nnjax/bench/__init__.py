"""Benchmarks, for `nnjax bench`. A speed is only ever reported beside a peer from the same run."""
