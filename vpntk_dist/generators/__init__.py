"""Frozen public generators, chosen by name, and the banks of images that are drawn from them."""

from .bank import nearness
from .base import DifferentiableGenerator, Generator, map_labels
from .loading import images_shown, load_generator, own_weights, paths_read

__all__ = [
    "DifferentiableGenerator",
    "Generator",
    "images_shown",
    "load_generator",
    "map_labels",
    "nearness",
    "own_weights",
    "paths_read",
]
