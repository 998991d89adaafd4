"""Models on disk."""

from nnjax.formats._checkpoint import FORMAT_VERSION, Loaded, load, save

__all__ = ["FORMAT_VERSION", "Loaded", "load", "save"]
