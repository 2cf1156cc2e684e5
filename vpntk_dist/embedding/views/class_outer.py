"""The second moment of an image's coordinates within its class."""

from vpntk_dist.embedding.views.class_mean import ClassCoordinates
from vpntk_dist.embedding.views.outer import Outer


class ClassOuter(ClassCoordinates, Outer):
    pass


PLUGIN = ClassOuter
