"""Turning a language model's logits into text."""

from nnjax.decoding._generate import generate, stream, stream_text
from nnjax.decoding._sampling import Sampling, sample

__all__ = ["Sampling", "generate", "sample", "stream", "stream_text"]
