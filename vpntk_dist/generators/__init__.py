"""Frozen public generators, chosen by name."""

from .base import DifferentiableGenerator, Generator
from .labels import map_labels
from .loading import images_shown, load_generator, paths_read

__all__ = ["DifferentiableGenerator", "Generator", "images_shown", "load_generator", "map_labels", "paths_read"]
