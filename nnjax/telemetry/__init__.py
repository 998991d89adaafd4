"""Counts of what crosses between the host and a backend."""

from nnjax.telemetry._counts import Counts

__all__ = ["Counts"]
