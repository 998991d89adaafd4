"""The lessons: their index and runner, and the data and pictures that they share."""

from nnjax.course._datasets import digits, pronunciations, python_reference, spirals
from nnjax.course._docstrings import TOPICS, docstrings
from nnjax.course._evidence import claim, table, watch
from nnjax.course._figures import figure
from nnjax.course._index import Lesson, copy_notebooks, lessons
from nnjax.course._plots import plot_bars, plot_boundary, plot_curves, plot_images, plot_matrix
from nnjax.course._run import run, seed

__all__ = [
    "TOPICS",
    "Lesson",
    "claim",
    "copy_notebooks",
    "digits",
    "docstrings",
    "figure",
    "lessons",
    "plot_bars",
    "plot_boundary",
    "plot_curves",
    "plot_images",
    "plot_matrix",
    "pronunciations",
    "python_reference",
    "run",
    "seed",
    "spirals",
    "table",
    "watch",
]
