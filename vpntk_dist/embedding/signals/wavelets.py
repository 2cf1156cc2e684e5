"""Fixed wavelet features, which need no pretrained weights."""

from torch import Tensor

from vpntk_dist.embedding.recipe import Recipe, SignalSpec
from vpntk_dist.embedding.signals import Signal
from vpntk_dist.teacher.scattering import Scattering


class Wavelets(Signal):
    costly = True

    def __init__(self, spec: SignalSpec, shapes: list[tuple[int, ...]], recipe: Recipe) -> None:
        super().__init__(spec, shapes, recipe)
        self.scattering = Scattering(recipe.channels)

    def forward(self, images: Tensor) -> Tensor:
        return self.scattering(images)


PLUGIN = Wavelets
