"""Where data went: light counts that `fit` always keeps, and a full record of any JAX code."""

from nnjax.telemetry._budget import budget
from nnjax.telemetry._diagnosis import Diagnosis
from nnjax.telemetry._events import Event
from nnjax.telemetry._findings import Finding
from nnjax.telemetry._magic import load_ipython_extension as load_ipython_extension
from nnjax.telemetry._programs import Program
from nnjax.telemetry._recording import Live, Recording, Runs
from nnjax.telemetry._self_test import self_test
from nnjax.telemetry.counts import Counts
from nnjax.telemetry.scopes import check, live_buffers, record
from nnjax.telemetry.sources import Source

__all__ = [
    "Counts",
    "Diagnosis",
    "Event",
    "Finding",
    "Live",
    "Program",
    "Recording",
    "Runs",
    "Source",
    "budget",
    "check",
    "live_buffers",
    "record",
    "self_test",
]
