"""Frozen public generators, chosen by name."""

from .base import DifferentiableGenerator, Generator
from .labels import map_labels
from .loading import load_generator, paths_read

__all__ = ["DifferentiableGenerator", "Generator", "load_generator", "map_labels", "paths_read"]
