"""Models on disk."""

from nnjax.formats._checkpoint import FORMAT_VERSION, save
from nnjax.formats._huggingface import export
from nnjax.formats._load import inspect, load
from nnjax.formats._source import Loaded

__all__ = ["FORMAT_VERSION", "Loaded", "export", "inspect", "load", "save"]
