"""The exceptions nnjax raises on purpose. Each message names the cause and the remedy."""

__all__ = ["BackendError", "CheckpointError", "InputError", "NnjaxError", "NonFiniteError"]


class NnjaxError(Exception):
    """Something the caller can mend. The command line prints it without a traceback."""


class InputError(NnjaxError, ValueError):
    """An argument, a setting or a text file cannot be used."""


class BackendError(NnjaxError, RuntimeError):
    """A named backend or implementation cannot run here."""


class CheckpointError(NnjaxError, ValueError):
    """A checkpoint cannot be read or written."""


class NonFiniteError(NnjaxError, FloatingPointError):
    """Training reached a NaN or an infinity."""
